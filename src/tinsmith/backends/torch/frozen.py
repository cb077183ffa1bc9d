"""A frozen linear layer, and how a batch's rows are routed to their tenants' adapters."""

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.matmul import linear, onednn_linear, suits_onednn

ALL_ROWS = slice(None)


class Source(enum.Enum):
    """What a step multiplies by."""

    ORIGINAL = enum.auto()
    COPY = enum.auto()
    MERGED_COPY = enum.auto()  # which already holds the adapter of every row


@dataclass(frozen=True)
class Routing:
    """Rows that no route covers get the base model."""

    routes: Sequence[tuple[slice, Adapter]] = ()
    source: Source = Source.ORIGINAL

    @functools.cached_property
    def parameters(self) -> Mapping[str, Tensor]:
        """Those of a fully fine-tuned tenant, which shares a batch with no other. Otherwise it is empty."""
        return self.routes[0][1].parameters if self.routes else {}


class Frozen:
    """A linear layer's weight [outputs, inputs] and bias, under its Hugging Face name."""

    def __init__(self, name: str, weight: Tensor, bias: Tensor | None) -> None:
        self.name, self.weight, self.bias = name, weight, bias
        self.can_pack = suits_onednn(weight)
        self._packed: Tensor | None = None

    def pack(self, adapter: Adapter | None) -> None:
        """Keeps a copy in oneDNN's own layout, with the adapter merged in."""
        if self.can_pack:
            weight = self.weight
            if adapter and (lora := adapter.lora.get(self.name)):
                weight = weight.addmm(lora.b, lora.a, alpha=lora.scale)
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        """The layer's output with each row's adapter, outside autograd."""
        if self._packed is None or routing.source is Source.ORIGINAL:
            y = linear(x, self.weight, self.bias)
        else:
            y = onednn_linear(x, self._packed, self.bias)
            if routing.source is Source.MERGED_COPY:
                return y
        for rows, adapter in routing.routes:
            if lora := adapter.lora.get(self.name):
                own_x, own_y = (x, y) if rows == ALL_ROWS else (x[rows], y[rows])
                own_y.addmm_(functional.linear(own_x, lora.a), lora.b.T, alpha=lora.scale)
        return y
