"""Fits training into a device's memory, by choosing micro-batch sizes and checkpointing."""

import bisect
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tinsmith.backends.common.memory_budget import MemoryBudget
from tinsmith.backends.torch.memory_pool import MemoryPool
from tinsmith.backends.torch.training.checkpointing import Checkpointing

# The fraction of the available memory that training counts on. Other programs share a CPU's.
_USABLE_FRACTION = {"cpu": 0.7, "cuda": 0.9}
_HEAD_TILE_BYTES = {"cpu": 0, "cuda": 2**31}  # The allowance for `LMHead`'s tiles of logits.
_HEAD_HIDDEN_COPIES = 8  # The head holds hidden states in the model's dtype, and fp32 gradients.
_BUDGET_STEP = 2048  # Token budgets come in steps, so small changes of free memory change no pack.
_MAX_PACK_TOKENS = 2**17
_BACKWARD_LAYERS = 1.6  # The backward pass holds one layer's activations, and their gradients.


class ActivationSizes(NamedTuple):
    """The bytes that one token keeps for the backward pass."""

    num_layers: int
    layer_bytes: float  # In each layer that is not recomputed.
    input_bytes: float  # In each layer that is recomputed.


class PackSizes(NamedTuple):
    """The arguments of `plan_packs`, in tokens."""

    budget: int  # The usual limit of a pack.
    stretch: int  # The limit of a pack that grows so as not to repeat a long prefix.


@dataclass(frozen=True)
class DeviceMemory(MemoryBudget):
    """Estimates what a micro-batch needs, and what the device's memory pool can give it.

    A *choice* is a level of checkpointing, and `reserved` is bytes that are promised elsewhere.
    """

    pool: MemoryPool
    sizes: ActivationSizes
    sharers: int = 1  # The number of workers that use the same memory.

    @property
    def on_cpu(self) -> bool:
        return self.pool.device.type == "cpu"

    def free(self) -> float:
        return self.pool.total() / self.sharers

    def needed(self, tokens: int, checkpointing: Checkpointing) -> float:
        """Returns the peak bytes of a micro-batch of this many tokens."""
        num_layers, layer_bytes, input_bytes = self.sizes
        num_recomputed = math.ceil(checkpointing.fraction * num_layers)
        saved_inputs = 0 if checkpointing.offload else num_recomputed * input_bytes
        saved_per_token = (num_layers - num_recomputed) * layer_bytes + saved_inputs
        tile_bytes = _HEAD_TILE_BYTES[self.pool.device.type]
        head_bytes = tile_bytes + tokens * _HEAD_HIDDEN_COPIES * input_bytes
        backward_bytes = tokens * _BACKWARD_LAYERS * layer_bytes
        return tokens * saved_per_token + max(backward_bytes, head_bytes)

    def choices(self, setting: bool | Literal["auto"]) -> list[Checkpointing]:
        """Returns the levels that `gradient_checkpointing` allows, from fastest to smallest."""
        num_layers = self.sizes.num_layers
        if setting == "auto":
            recomputed_counts = list(range(num_layers + 1))
        else:
            recomputed_counts = [num_layers if setting else 0]
        choices = [Checkpointing(count / num_layers) for count in recomputed_counts]
        if setting is not False and not self.on_cpu:
            choices.append(Checkpointing(1.0, offload=True))
        return choices

    def spare(self, reserved: float) -> float:
        """Returns the bytes that a micro-batch can use, beside `reserved` and running samples."""
        return self._usable_part(self.pool.total() - self.pool.sampler_demand(), reserved)

    def with_margin(self, needed: float) -> float:
        """Returns the bytes that must be free for a micro-batch to count on `needed` of them."""
        return needed / _USABLE_FRACTION[self.pool.device.type]

    def fastest_within(self, tokens: int, choices: list[Checkpointing], spare: float) -> int:
        """Returns the index of the first choice that fits in `spare` bytes, or else of the last."""
        for index, choice in enumerate(choices):
            if self.needed(tokens, choice) <= spare:
                return index
        return len(choices) - 1

    def pack_sizes(self, choices: list[Checkpointing], reserved: float) -> PackSizes:
        """Returns a budget that fits the fastest choice, and a stretch that fits the smallest.

        Packing changes rounding, so these must not depend on what the sampler is doing right now.
        """
        spare = self._usable_part(self.pool.total() - self.pool.sampler_floor(), reserved)

        def max_tokens(choice: Checkpointing) -> int:
            sizes = range(1, _MAX_PACK_TOKENS + 1)
            return bisect.bisect(sizes, spare, key=lambda tokens: self.needed(tokens, choice))

        default = self.default_micro_batch_tokens
        step = min(_BUDGET_STEP, default // 8)
        fitting_tokens = max_tokens(choices[0]) // step * step
        budget = min(max(fitting_tokens, step), default)
        stretch = max_tokens(choices[-1]) // _BUDGET_STEP * _BUDGET_STEP
        return PackSizes(budget, stretch)

    def _usable_part(self, available: float, reserved: float) -> float:
        return _USABLE_FRACTION[self.pool.device.type] * (available / self.sharers - reserved)
