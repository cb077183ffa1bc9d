"""What each of the model's linear layers runs, with LoRA's backward pass written out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.adapter import Lora
from tinsmith.backends.torch.frozen import Frozen, Routing
from tinsmith.backends.torch.matmul import accumulate, add_linear, linear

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
        y: Tensor = _Adapted.apply(rows, ANCHOR if lora else None, layer, lora)
    else:
        y = layer(rows, routing)
    return y.view(*x.shape[:-1], y.shape[-1])


def adapted(x: Tensor, layer: Frozen, lora: Lora | None) -> tuple[Tensor, Tensor | None]:
    """The layer's output and LoRA's middle, outside autograd."""
    y = linear(x, layer.weight, layer.bias)
    if lora is None:
        return y, None
    low = functional.linear(x, lora.a)
    return y.addmm_(low, lora.b.T, alpha=lora.scale), low


def adapted_backward(
    dy: Tensor, x: Tensor, low: Tensor, layer: Frozen, lora: Lora | None, dx: Tensor | None = None, wanted: bool = True
) -> Tensor | None:
    """Adds to the factors' gradients. The input's, if it is `wanted`, is added to any `dx`."""
    if wanted:
        dx = linear(dy, layer.weight.T) if dx is None else add_linear(dx, dy, layer.weight.T)
    if lora:
        assert lora.a_gradient is not None
        assert lora.b_gradient is not None
        dlow = dy.mm(lora.b)
        accumulate(lora.a_gradient, dlow.T, x, lora.scale)
        accumulate(lora.b_gradient, dy.T, low, lora.scale)
        if dx is not None:
            dx.addmm_(dlow, lora.a, alpha=lora.scale)
    return dx


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, layer: Frozen, lora: Lora | None) -> Tensor:
        ctx.layer, ctx.lora = layer, lora
        y, low = adapted(x, layer, lora)
        ctx.save_for_backward(x if lora else None, low)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None]:
        x, low = ctx.saved_tensors
        return adapted_backward(dy, x, low, ctx.layer, ctx.lora, wanted=ctx.needs_input_grad[0]), None, None, None
