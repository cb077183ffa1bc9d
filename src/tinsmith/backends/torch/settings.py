"""The PyTorch backend's keys of `--backend-config`."""

from dataclasses import dataclass

import torch

from tinsmith.backends.settings import Settings
from tinsmith.core.errors import UserError


@dataclass(frozen=True)
class TorchSettings(Settings):
    cuda_graphs: bool = False

    _NOT_COUNTS = ("cuda_graphs",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.cuda_graphs, bool):
            raise UserError(f"cuda_graphs must be true or false, not {self.cuda_graphs!r}")
        if self.cuda_graphs and not torch.cuda.is_available():
            raise UserError("cuda_graphs needs a CUDA device, and PyTorch sees none")
