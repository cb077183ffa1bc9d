"""The module that replaces each of the model's linear layers, with LoRA's backward pass written out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.frozen import Frozen, Routing
from tinsmith.backends.torch.matmul import accumulate, linear

# LoRA gradients go straight into the request's buffer, so autograd needs some other leaf to make it visit a layer.
ANCHOR = torch.zeros((), requires_grad=True)


class LoraLinear(nn.Module):
    """It asks for the routing, because `transformers` calls a linear layer with its input alone."""

    def __init__(self, frozen: Frozen, routing: Callable[[], Routing]) -> None:
        super().__init__()
        self.weight = frozen.weight  # some models look at its dtype
        self._frozen = frozen
        self._routing = routing

    def forward(self, x: Tensor) -> Tensor:
        rows, routing = x.reshape(-1, x.shape[-1]), self._routing()
        if torch.is_grad_enabled():
            ((_, adapter),) = routing.routes
            y = _Trained.apply(rows, ANCHOR if self._frozen.name in adapter.factors else None, self._frozen, adapter)
        else:
            y = self._frozen(rows, routing)
        output: Tensor = y.view(*x.shape[:-1], -1)
        return output


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, layer: Frozen, adapter: Adapter) -> Tensor:
        ctx.layer, ctx.adapter = layer, adapter
        y = linear(x, layer.weight, layer.bias)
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
