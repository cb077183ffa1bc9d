"""What a forward pass needs of a model's trained weights, and which rows get which weights."""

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
    """One layer's LoRA, which adds `scale * x @ a.T @ b.T` to the layer's output.

    The backward pass adds to `a_gradient` and `b_gradient` directly. For a stack of experts, each
    tensor has a further, first axis.
    """

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    a_gradient: Tensor | None = None
    b_gradient: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Adapter:
    """A trained model's weights on the device: LoRA factors, or a value for every parameter."""

    lora: Mapping[str, LoRAFactors] = field(default_factory=dict)  # By the layer's name.
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    value_head: tuple[Tensor, Tensor] | None = None  # The weight and the bias, in fp32.


class WeightCopy(enum.Enum):
    """Which copy of the linear layers' weights a step uses. Only a CPU has packed copies."""

    ORIGINAL = enum.auto()
    PACKED = enum.auto()
    PACKED_WITH_ADAPTER = enum.auto()  # The copy includes the one adapter that all rows use.


@dataclass(frozen=True)
class Routing:
    """Which adapter each row of a batch uses. Rows that no route covers use the base model."""

    routes: Sequence[tuple[slice, Adapter]] = ()
    slots: "SlotBatch | None" = None  # The same adapters, stacked so as to apply them all at once.
    copy: WeightCopy = WeightCopy.ORIGINAL
    fused: bool = True  # Whether the model's fused modules are used, if it has any.

    @functools.cached_property
    def is_uniform(self) -> bool:
        """Whether the routing holds for any rows, because all of them have the same weights."""
        return self.slots is None and all(rows == ALL_ROWS for rows, _ in self.routes)

    @functools.cached_property
    def parameters(self) -> Mapping[str, Tensor]:
        """The parameters of a full fine-tune, which has its batch to itself. Otherwise empty."""
        if not self.routes:
            return {}
        _, adapter = self.routes[0]
        return adapter.parameters
