"""The room for training on one of PyTorch's devices."""

from dataclasses import dataclass

import torch

from tinsmith.backends.room import TrainingRoom
from tinsmith.backends.torch.device import free_memory


@dataclass(frozen=True)
class Room(TrainingRoom):
    device: torch.device
    token_bytes: float
    sharers: int = 1  # the workers that draw on the same memory

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def free(self) -> float:
        return free_memory(self.device) / self.sharers
