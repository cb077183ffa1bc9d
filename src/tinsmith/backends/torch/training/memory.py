"""Fits training into a device's memory: how large a micro-batch is, and how much of it is computed twice."""

import bisect
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tinsmith.backends.common.memory_budget import MemoryBudget
from tinsmith.backends.torch.memory_pool import MemoryPool
from tinsmith.backends.torch.training.checkpointing import Checkpointing

_PASS_SHARE = {
    "cpu": 0.7,
    "cuda": 0.9,
}  # of the memory that a pass could have. A CPU's is shared with other programs.
_HEAD_BYTES = {"cpu": 0, "cuda": 2**31}  # for the output head's tiles
_HEAD_COPIES = 8  # of the hidden states, in the model's dtype and as gradients in fp32
_BUDGET_STEP = 2048  # tokens. Budgets come in steps, so that a little more or less free memory changes no pack.
_LONGEST_PACK = 2**17
_WORKING_LAYERS = 1.6  # the backward pass holds one layer's activations, and their gradients


class ActivationSizes(NamedTuple):
    """What one token keeps for the backward pass, in bytes."""

    layers: int
    layer_bytes: float  # in a layer
    input_bytes: float  # in a layer that is computed again


class PackSizes(NamedTuple):
    """The arguments of `plan_packs`."""

    budget: int
    stretch: int


@dataclass(frozen=True)
class DeviceMemory(MemoryBudget):
    pool: MemoryPool
    sizes: ActivationSizes
    sharers: int = 1  # the workers that draw on the same memory

    @property
    def on_cpu(self) -> bool:
        return self.pool.device.type == "cpu"

    def free(self) -> float:
        return self.pool.total() / self.sharers

    def needed(self, tokens: int, checkpointing: Checkpointing) -> float:
        """Returns the most bytes that a micro-batch holds at once."""
        layers, layer_bytes, input_bytes = self.sizes
        recomputed = math.ceil(checkpointing.share * layers)
        kept = (layers - recomputed) * layer_bytes + (
            0 if checkpointing.offload else recomputed * input_bytes
        )
        head_bytes = _HEAD_BYTES[self.pool.device.type] + tokens * _HEAD_COPIES * input_bytes
        return tokens * kept + max(tokens * _WORKING_LAYERS * layer_bytes, head_bytes)

    def choices(self, setting: bool | Literal["auto"]) -> list[Checkpointing]:
        """Returns what `gradient_checkpointing` allows, from the fastest to the smallest."""
        layers = self.sizes.layers
        counts = range(layers + 1) if setting == "auto" else [layers * setting]
        choices = [Checkpointing(count / layers) for count in counts]
        return (
            choices
            if self.on_cpu or setting is False
            else [*choices, Checkpointing(1.0, offload=True)]
        )

    def spare(self, reserved: float) -> float:
        """Returns the bytes that a micro-batch can count on, beside `reserved` ones and the running samples."""
        return self._spare(self.pool.total() - self.pool.sampler_demand(), reserved)

    def with_margin(self, needed: float) -> float:
        """Returns the memory that must be free, for a micro-batch to count on `needed` bytes."""
        return needed / _PASS_SHARE[self.pool.device.type]

    def fastest_within(self, tokens: int, choices: list[Checkpointing], spare: float) -> int:
        """Returns the index of the first choice that needs no more than `spare` bytes, or of the last."""
        fitting = (
            index for index, choice in enumerate(choices) if self.needed(tokens, choice) <= spare
        )
        return next(fitting, len(choices) - 1)

    def pack_sizes(self, choices: list[Checkpointing], reserved: float) -> PackSizes:
        """Packs should need no checkpointing, but may grow to need it all rather than repeat a long prefix.

        Packing changes rounding, so it does not depend on what the sampler happens to be doing.
        """
        spare = self._spare(self.pool.total() - self.pool.sampler_floor(), reserved)

        def most_tokens(choice: Checkpointing) -> int:
            return bisect.bisect(
                range(1, _LONGEST_PACK + 1), spare, key=lambda tokens: self.needed(tokens, choice)
            )

        usual, fitting = self.default_micro_batch_tokens, most_tokens(choices[0])
        step = min(_BUDGET_STEP, usual // 8)
        budget = min(max(fitting // step * step, step), usual)
        return PackSizes(budget, most_tokens(choices[-1]) // _BUDGET_STEP * _BUDGET_STEP)

    def _spare(self, available: float, reserved: float) -> float:
        return _PASS_SHARE[self.pool.device.type] * (available / self.sharers - reserved)
