"""What each of the model's linear layers runs, with LoRA's backward pass written out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends.torch.adapter import Lora
from tinsmith.backends.torch.frozen import Frozen, Routing
from tinsmith.backends.torch.matmul import accumulate, linear

# LoRA gradients go straight into the request's buffer, so autograd needs some other leaf to make it visit a layer.
ANCHOR = torch.zeros((), requires_grad=True)


def routed_linear(
    layer: Frozen, own_forward: Callable[[Tensor], Tensor], current: Callable[[], Routing], x: Tensor
) -> Tensor:
    """It asks for the routing, because `transformers` calls a linear layer with its input alone."""
    routing = current()
    if routing.parameters:
        return own_forward(x)
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        ((_, adapter),) = routing.routes
        lora = adapter.lora.get(layer.name)
        y: Tensor = _Adapted.apply(rows, ANCHOR if lora else None, layer.weight, layer.bias, lora)
    else:
        y = layer(rows, routing)
    return y.view(*x.shape[:-1], y.shape[-1])


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor | None, weight: Tensor, bias: Tensor | None, lora: Lora | None
    ) -> Tensor:
        ctx.weight, ctx.lora = weight, lora
        y = linear(x, weight, bias)
        if lora:
            low = x @ lora.a.T
            y.addmm_(low, lora.b.T, alpha=lora.scale)
            ctx.save_for_backward(x, low)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None, None]:
        dx = linear(dy, ctx.weight.T) if ctx.needs_input_grad[0] else None
        if lora := ctx.lora:
            x, low = ctx.saved_tensors
            dlow = dy @ lora.b
            accumulate(lora.a_gradient, dlow.T, x, lora.scale)
            accumulate(lora.b_gradient, dy.T, low, lora.scale)
            if dx is not None:
                dx.addmm_(dlow, lora.a, alpha=lora.scale)
        return dx, None, None, None, None
