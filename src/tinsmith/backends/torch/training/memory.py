"""Fits training into a device's memory, by choosing micro-batch sizes and checkpointing."""

import bisect
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tinsmith.backends.common.memory_budget import MemoryBudget
from tinsmith.backends.torch.device import free_pinnable_memory
from tinsmith.backends.torch.memory_pool import MemoryPool
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.chunks import CHUNK_TOKENS

# The fraction of the available memory that training counts on. Other programs share a CPU's.
_USABLE_FRACTION = {"cpu": 0.7, "cuda": 0.9}
# The allowance for `LMHead`'s tiles of logits: at most this, or so many copies of all the logits.
_HEAD_TILE_BYTES = {"cpu": 0, "cuda": 5 * 2**28}
_HEAD_LOGIT_COPIES = 1.55
_HEAD_HIDDEN_COPIES = 6  # The head holds hidden states in the model's dtype, and fp32 gradients.
# A 4-bit weight is dequantised only while the layer holds at most this fraction of its peak.
_PEAK_BESIDE_DEQUANTIZED = 0.65
_BUDGET_STEP = 2048  # Token budgets come in steps, so small changes of free memory change no pack.
_MAX_PACK_TOKENS = 2**17
_USABLE_HOST_FRACTION = 0.8  # Of the host's free memory, for offloaded inputs.


class ActivationSizes(NamedTuple):
    """The bytes that one token keeps for the backward pass."""

    num_layers: int
    layer_bytes: float  # In each layer that is not recomputed.
    input_bytes: float  # In each layer that is recomputed.
    logit_bytes: float
    # The backward pass holds one layer's activations and gradients: the MLP's, and the others.
    mlp_peak_bytes: float
    other_peak_bytes: float
    chunks_mlp: bool = False  # Whether a long micro-batch goes through the MLP in chunks.
    # The largest 4-bit weight, which is dequantised while it is used. This is not for each token.
    dequantized_bytes: float = 0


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
    host_sharers: int = 1  # The number on this machine, which may all offload at once.

    @property
    def on_cpu(self) -> bool:
        return self.pool.device.type == "cpu"

    def free(self) -> float:
        return self.pool.total() / self.sharers

    def needed(self, tokens: int, checkpointing: Checkpointing) -> float:
        """Returns the peak bytes of a micro-batch of this many tokens."""
        sizes = self.sizes
        num_recomputed = math.ceil(checkpointing.fraction * sizes.num_layers)
        saved_inputs = 0 if checkpointing.offload else num_recomputed * sizes.input_bytes
        saved_per_token = (sizes.num_layers - num_recomputed) * sizes.layer_bytes + saved_inputs
        return tokens * saved_per_token + max(self._layer_peak(tokens), self._head_peak(tokens))

    def offloaded(self, tokens: int) -> float:
        """Returns the bytes of the layers' inputs, which offloading moves to the host."""
        return tokens * self.sizes.num_layers * self.sizes.input_bytes

    def can_offload(self, tokens: int) -> bool:
        """Returns whether the host has the memory. Without it, the system would end the process."""
        free_bytes = free_pinnable_memory(self.host_sharers)
        return self.offloaded(tokens) <= _USABLE_HOST_FRACTION * free_bytes

    def within_host(self, tokens: int, checkpointing: Checkpointing) -> Checkpointing:
        """Returns the same level, less any offloading for which the host lacks the memory."""
        offload = checkpointing.offload and self.can_offload(tokens)
        return checkpointing._replace(offload=offload)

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

    def _layer_peak(self, tokens: int) -> float:
        """Returns the bytes that the backward pass works in, within a layer."""
        sizes = self.sizes
        mlp_tokens = min(tokens, CHUNK_TOKENS) if sizes.chunks_mlp else tokens
        activation_bytes = mlp_tokens * sizes.mlp_peak_bytes + tokens * sizes.other_peak_bytes
        while_dequantized = _PEAK_BESIDE_DEQUANTIZED * activation_bytes + sizes.dequantized_bytes
        return max(activation_bytes, while_dequantized)

    def _head_peak(self, tokens: int) -> float:
        """Returns the bytes that the head works in."""
        all_logit_bytes = _HEAD_LOGIT_COPIES * tokens * self.sizes.logit_bytes
        tile_bytes = min(all_logit_bytes, _HEAD_TILE_BYTES[self.pool.device.type])
        return tile_bytes + tokens * _HEAD_HIDDEN_COPIES * self.sizes.input_bytes

    def _usable_part(self, available: float, reserved: float) -> float:
        return _USABLE_FRACTION[self.pool.device.type] * (available / self.sharers - reserved)
