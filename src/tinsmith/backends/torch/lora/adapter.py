"""What a forward pass needs of a model's trained weights, and which rows of a batch get which weights."""

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from tinsmith.backends.torch.lora.slots import SlotBatch

ALL_ROWS = slice(None)


class LoRAFactors(NamedTuple):
    """One layer's factors. Given gradients, the backward pass adds to them. Experts are a further, first axis."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    a_gradient: Tensor | None = None
    b_gradient: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Adapter:
    """A trained model has either LoRA factors for some layers, or its own value of every parameter."""

    lora: Mapping[str, LoRAFactors] = field(default_factory=dict)
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    value_head: tuple[Tensor, Tensor] | None = None  # weight and bias, in fp32


class WeightCopy(enum.Enum):
    """Which copy of the linear layers' weights a step multiplies by. Only a CPU has packed ones."""

    ORIGINAL = enum.auto()
    PACKED = enum.auto()
    PACKED_WITH_ADAPTER = enum.auto()  # which already holds the adapter of every row


@dataclass(frozen=True)
class Routing:
    """The adapters of a batch's rows. Rows that no route covers get the base model."""

    routes: Sequence[tuple[slice, Adapter]] = ()
    slots: "SlotBatch | None" = None  # the same adapters, for applying them all at once
    copy: WeightCopy = WeightCopy.ORIGINAL
    fused: bool = True  # whether the model's fused modules are used, if it has any

    @functools.cached_property
    def parameters(self) -> Mapping[str, Tensor]:
        """Those of a full fine-tune, which shares a batch with no other model. Otherwise it is empty."""
        return self.routes[0][1].parameters if self.routes else {}
