"""The linear layer that replaces the model's own: a frozen weight, plus the adapter of each row's tenant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.matmul import Frozen, accumulate, linear

# Rows that no route covers get the base model.
Routes: TypeAlias = Sequence[tuple[slice, Adapter]]
ALL_ROWS = slice(None)

# LoRA gradients go straight into the request's buffer, so autograd needs some other leaf to make it visit a layer.
ANCHOR = torch.zeros((), requires_grad=True)


@dataclass
class Routing:
    """Shared by all of a model's layers, because `transformers` calls a linear layer with its input alone."""

    routes: Routes = ()


def add_lora(y: Tensor, x: Tensor, name: str, routes: Routes) -> Tensor:
    for rows, adapter in routes:
        if factors := adapter.factors.get(name):
            own_x, own_y = (x, y) if rows == ALL_ROWS else (x[rows], y[rows])
            own_y.addmm_(functional.linear(own_x, factors.a), factors.b.T, alpha=adapter.scale)
    return y


class LoraLinear(nn.Module):
    def __init__(self, name: str, frozen: Frozen, routing: Routing) -> None:
        super().__init__()
        self.name = name
        self.frozen = frozen
        self.weight = frozen.weight  # some models look at its dtype
        self._routing = routing

    def forward(self, x: Tensor) -> Tensor:
        rows, routes = x.reshape(-1, x.shape[-1]), self._routing.routes
        if torch.is_grad_enabled():
            ((_, adapter),) = routes
            y = _Trained.apply(rows, ANCHOR if self.name in adapter.factors else None, self, adapter)
        else:
            y = add_lora(self.frozen(rows), rows, self.name, routes)
        output: Tensor = y.view(*x.shape[:-1], -1)
        return output


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, layer: LoraLinear, adapter: Adapter) -> Tensor:
        ctx.layer, ctx.adapter = layer, adapter
        y = layer.frozen(x)
        if factors := adapter.factors.get(layer.name):
            low = x @ factors.a.T
            y.addmm_(low, factors.b.T, alpha=adapter.scale)
            ctx.save_for_backward(x, low)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None]:
        layer, adapter = ctx.layer, ctx.adapter
        dx = linear(dy, layer.weight.T) if ctx.needs_input_grad[0] else None
        if factors := adapter.factors.get(layer.name):
            x, low = ctx.saved_tensors
            gradient, dlow = adapter.gradients[layer.name], dy @ factors.b
            accumulate(gradient.a, dlow.T, x, adapter.scale)
            accumulate(gradient.b, dy.T, low, adapter.scale)
            if dx is not None:
                dx.addmm_(dlow, factors.a, alpha=adapter.scale)
        return dx, None, None, None
