"""Where a part of the decoder finds its tensors, under their Hugging Face names.

A part's constructor is the one statement of what it holds. In a program it runs on a `Scope` of real tensors, and at
start-up on a `Survey`, which notes each shape.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
from flax import nnx

from tinsmith.backends.jax.mesh import Axes, Grid
from tinsmith.backends.jax.model.config import Architecture
from tinsmith.core.model_metadata import LoRATarget
from tinsmith.core.weights import LayerGroup

# Beside the tensors of a bank of adapters, [rows, 2]: where the ranks of each row's own adapter start and stop.
OWN_RANKS = "own_ranks"


@dataclass(frozen=True)
class Blueprint:
    """All that a program depends on besides its arguments. Pass it as a static one."""

    model: Architecture
    grid: Grid
    dtype: str


class Slot(NamedTuple):
    """A tensor as the devices hold it. Experts' gate and up halves have an axis of their own, to be cut alike."""

    shape: tuple[int, ...]  # a LoRA factor has 0 for its rank
    axes: Axes
    precise: bool = False  # fp32, whatever the model's dtype
    trained: bool = True

    @property
    def saved_shape(self) -> tuple[int, ...]:
        return (
            (self.shape[0], 2 * self.shape[2], self.shape[3])
            if len(self.shape) == 4
            else self.shape
        )


class Scope:
    def __init__(self, plan: Blueprint, tensors: Mapping[str, jax.Array]) -> None:
        self.plan = plan
        self.own_ranks = tensors.get(OWN_RANKS)
        self._tensors = tensors
        self._path = ""

    def __getitem__(self, name: str) -> Self:
        inner = copy.copy(self)
        inner._path = f"{self._path}{name}."
        return inner

    def has(self, name: str) -> bool:
        return self._path + name in self._tensors

    def take(self, name: str, slot: Slot) -> nnx.Param[jax.Array]:
        """In the dtype that it is used in, and gathered from the replicas."""
        tensor = self._tensors[self._path + name].astype(
            "float32" if slot.precise else self.plan.dtype
        )
        return nnx.Param(self.plan.grid.cut(tensor, *slot.axes))

    def factors(self, group: LayerGroup, matrix: Slot) -> list[nnx.Param[jax.Array]]:
        """LoRA's A and B for the matrix that has this scope's name, if the tenant adapts it."""
        return [
            self.take(name, slot) for name, slot in factor_slots(matrix).items() if self.has(name)
        ]


class Survey(Scope):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan, {})
        self.slots: dict[str, Slot] = {}  # of the base model
        self.tenant_slots: dict[str, Slot] = {}  # that only a tenant has
        self.targets: list[LoRATarget] = []

    def take(self, name: str, slot: Slot) -> nnx.Param[jax.Array]:
        self.slots[self._path + name] = slot
        return nnx.Param(jax.ShapeDtypeStruct(slot.shape, self.plan.dtype))  # type: ignore[arg-type]

    def factors(self, group: LayerGroup, matrix: Slot) -> list[nnx.Param[jax.Array]]:
        *stack, outputs, inputs = matrix.saved_shape
        self.targets.append(LoRATarget(self._path[:-1], group, inputs, outputs, tuple(stack)))
        self.tenant_slots.update(
            {self._path + name: slot for name, slot in factor_slots(matrix).items()}
        )
        return []


def held_shape(slot: Slot, saved: tuple[int, ...]) -> tuple[int, ...]:
    """Of a tensor that is saved with this shape."""
    return tuple(
        size or math.prod(saved) // math.prod(filter(None, slot.shape)) for size in slot.shape
    )


def factor_slots(matrix: Slot) -> dict[str, Slot]:
    stack = 1 if len(matrix.shape) > 2 else 0
    return {
        "lora_A.weight": Slot(
            (*matrix.shape[:stack], 0, matrix.shape[-1]),
            (*matrix.axes[:stack], None, matrix.axes[-1]),
        ),
        "lora_B.weight": Slot((*matrix.shape[:-1], 0), (*matrix.axes[:-1], None)),
    }
