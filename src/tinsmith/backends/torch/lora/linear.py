"""Frozen linear layers with LoRA: the one place where an adapter's factors are applied, and get their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends.torch.lora.adapter import ALL_ROWS, Adapter, LoRAFactors, Routing, WeightCopy
from tinsmith.backends.torch.matmul import (
    add_linear,
    add_outer,
    can_pack,
    linear,
    onednn_linear,
    pack,
)

# LoRA's gradients go straight into the request's buffer, so autograd needs some other leaf to make it visit a layer.
ANCHOR = torch.zeros((), requires_grad=True)


class LoRALinear:
    """One linear layer, or several that read the same input and have their outputs side by side.

    `weight` is [outputs, inputs]. `names` are the layers' Hugging Face names, and `widths` their numbers of outputs.
    """

    def __init__(
        self,
        names: Sequence[str],
        weight: Tensor,
        bias: Tensor | None,
        widths: Sequence[int] | None = None,
    ) -> None:
        self.names = tuple(names)
        self.weight = weight
        self.bias = bias
        self.widths = list(widths or [len(weight)])
        self.can_pack = can_pack(weight)
        self._packed: Tensor | None = None
        self._packed_a: Tensor | None = None
        self._packed_scale = 1.0

    def __call__(self, x: Tensor, routing: Routing) -> Sequence[Tensor]:
        """Returns each layer's output for [rows, inputs]. With gradients on, all rows must have one adapter."""
        if torch.is_grad_enabled():
            ((_, adapter),) = routing.routes
            loras = self.loras(adapter)
            outputs: Sequence[Tensor] = _LoRAFunction.apply(
                x, ANCHOR if any(loras) else None, self, loras
            )
            return outputs
        if self._packed is None or routing.copy is WeightCopy.ORIGINAL:
            return self.add_adapters(x, self.split(linear(x, self.weight, self.bias)), routing)
        if routing.copy is WeightCopy.PACKED:
            return self.add_adapters(
                x, self.split(onednn_linear(x, self._packed, self.bias)), routing
            )
        if self._packed_a is not None:
            low = onednn_linear(x, self._packed_a, None)
            x = torch.cat([x, low if self._packed_scale == 1 else low.mul_(self._packed_scale)], 1)
        return self.split(onednn_linear(x, self._packed, self.bias))

    def loras(self, adapter: Adapter | None) -> list[LoRAFactors | None]:
        return [adapter.lora.get(name) if adapter else None for name in self.names]

    def split(self, y: Tensor) -> Sequence[Tensor]:
        return y.split_with_sizes(self.widths, 1) if len(self.widths) > 1 else (y,)

    def add_adapters(
        self, x: Tensor, outputs: Sequence[Tensor], routing: Routing
    ) -> Sequence[Tensor]:
        """Adds each row's adapter to the base model's outputs, in place."""
        if routing.slots:
            routing.slots.add_linear(self.names, x, outputs)
            return outputs
        for rows, adapter in routing.routes:
            if rows == ALL_ROWS:
                add_lora(x, outputs, self.loras(adapter))
            else:
                add_lora(x[rows], [output[rows] for output in outputs], self.loras(adapter))
        return outputs

    def pack(self, adapter: Adapter | None) -> None:
        """Keeps a copy of the weight that is laid out for a few rows on a CPU, with the adapter in it.

        In fp32 the adapter is merged. Merging into bf16 would round a small update away, so there B becomes further
        columns, which multiply A's output.
        """
        self._packed = self._packed_a = None  # first, so that their memory serves again
        loras = self.loras(adapter)
        present = [lora for lora in loras if lora]
        weight = self.weight
        if present and weight.dtype == torch.float32:
            weight = merged(weight.clone(), self.widths, loras)
        elif present:
            blocks = [
                lora.b if lora else weight.new_empty(n, 0)
                for lora, n in zip(loras, self.widths, strict=True)
            ]
            weight = torch.cat([weight, torch.block_diag(*blocks)], 1)
            self._packed_a = pack(torch.cat([lora.a for lora in present]))
            self._packed_scale = present[0].scale
        self._packed = pack(weight)


def routed_linear(
    layer: LoRALinear,
    own_forward: Callable[[Tensor], Tensor],
    current: Callable[[], Routing],
    x: Tensor,
) -> Tensor:
    """Stands for a module's `forward`. It asks for the routing, since `transformers` passes only the input."""
    routing = current()
    if routing.parameters:
        return own_forward(x)
    if x.ndim == 2:
        return layer(x, routing)[0]
    (y,) = layer(x.reshape(-1, x.shape[-1]), routing)
    return y.view(*x.shape[:-1], y.shape[-1])


def merged(weight: Tensor, widths: list[int], loras: Sequence[LoRAFactors | None]) -> Tensor:
    """Adds the layers' updates to an fp32 weight, in place."""
    for part, lora in zip(weight.split(widths), loras, strict=True):
        if lora:
            add_linear(part, lora.b, lora.a.T, lora.scale)
    return weight


def add_lora(
    x: Tensor, outputs: Sequence[Tensor], loras: Sequence[LoRAFactors | None]
) -> Tensor | None:
    """Adds `scale * x @ A.T @ B.T` to each layer's output. Returns all the `x @ A.T`, side by side."""
    adapted = [(output, lora) for output, lora in zip(outputs, loras, strict=True) if lora]
    if not adapted:
        return None
    low = linear(x, _joined([lora.a for _, lora in adapted], 0))
    for (output, lora), own_low in zip(adapted, _parts(low, len(adapted)), strict=True):
        add_linear(output, own_low, lora.b, lora.scale)
    return low


def lora_backward(
    grads: Sequence[Tensor],
    x: Tensor,
    low: Tensor,
    loras: Sequence[LoRAFactors | None],
    grad_x: Tensor | None,
) -> None:
    """The backward pass of `add_lora`. It adds to the factors' gradients, and to `grad_x` if there is one."""
    adapted = [(grad, lora) for grad, lora in zip(grads, loras, strict=True) if lora]
    grad_lows = []
    wide_x = x if x.is_cuda else x.float()  # once, and not in each `add_outer`
    for (grad, lora), own_low in zip(adapted, _parts(low, len(adapted)), strict=True):
        assert lora.a_gradient is not None
        assert lora.b_gradient is not None
        grad_lows.append(linear(grad, lora.b.T))
        add_outer(lora.a_gradient, grad_lows[-1], wide_x, lora.scale)
        add_outer(lora.b_gradient, grad, own_low, lora.scale)
    if grad_x is not None:
        add_linear(
            grad_x,
            _joined(grad_lows, 1),
            _joined([lora.a for _, lora in adapted], 0).T,
            adapted[0][1].scale,
        )


def lora_factor(x: Tensor, factor: Tensor, gradient: Tensor | None) -> Tensor:
    """Returns `x @ factor.T` under autograd, for a caller that must do something between A and B."""
    y: Tensor = _FactorFunction.apply(x.flatten(0, -2), ANCHOR, factor, gradient)
    return y.view(*x.shape[:-1], -1)


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]


def _parts(low: Tensor, count: int) -> Sequence[Tensor]:
    return low.chunk(count, 1) if count > 1 else (low,)


class _LoRAFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor | None, layer: LoRALinear, loras: list[LoRAFactors | None]
    ) -> Any:
        outputs = layer.split(linear(x, layer.weight, layer.bias))
        low = add_lora(x, outputs, loras)
        ctx.layer = layer
        ctx.loras = loras
        ctx.save_for_backward(None if low is None else x, low)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None, None, None]:
        x, low = ctx.saved_tensors
        grad_x = None
        if ctx.needs_input_grad[0]:
            for grad, weight in zip(
                grads, ctx.layer.weight.T.split_with_sizes(ctx.layer.widths, 1), strict=True
            ):
                grad_x = (
                    linear(grad, weight) if grad_x is None else add_linear(grad_x, grad, weight)
                )
        if low is not None:
            lora_backward(grads, x, low, ctx.loras, grad_x)
        return grad_x, None, None, None


class _FactorFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, factor: Tensor, gradient: Tensor | None) -> Tensor:
        ctx.factor = factor
        ctx.gradient = gradient
        ctx.save_for_backward(x)
        return linear(x, factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        add_outer(ctx.gradient, grad, *ctx.saved_tensors)
        return linear(grad, ctx.factor.T), None, None, None
