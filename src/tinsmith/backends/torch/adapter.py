"""What a forward pass needs of a tenant, on the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class Lora(NamedTuple):
    """One layer's factors. Given gradients, the backward pass adds to them. Experts are a further, first axis."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    a_gradient: Tensor | None = None
    b_gradient: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Adapter:
    """A tenant has either LoRA factors for some layers, or its own value of every parameter."""

    lora: Mapping[str, Lora] = field(default_factory=dict)
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    value_head: tuple[Tensor, Tensor] | None = None  # weight and bias, in fp32
