"""How much of a device's memory training may use, and the size of micro-batch that follows from it."""

from dataclasses import dataclass

import torch

from tinsmith.backends.torch.device import free_memory

_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_USABLE_SHARE = 0.7  # of the free memory


@dataclass(frozen=True)
class Room:
    device: torch.device
    token_bytes: float  # what a token keeps for the backward pass
    sharers: int = 1  # the workers that draw on the same memory

    def usable(self) -> float:
        return _USABLE_SHARE * free_memory(self.device) / self.sharers

    def fits(self, tokens: int) -> bool:
        return tokens * self.token_bytes <= self.usable()

    def micro_batch_tokens(self) -> int:
        # A smaller pack is cheaper than computing each layer twice, down to where the device is no longer kept busy.
        usual = _MICRO_BATCH_TOKENS[self.device.type]
        budget = usual
        while budget > usual // 8 and not self.fits(budget):
            budget //= 2
        return budget
