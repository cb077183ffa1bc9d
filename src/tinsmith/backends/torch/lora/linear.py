"""Frozen linear layers with LoRA, forward and backward.

Throughout, `low_rank` is `x @ A.T`, the activation between LoRA's two factors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tinsmith.backends.torch.internals import onednn_linear
from tinsmith.backends.torch.lora.adapter import ALL_ROWS, Adapter, LoRAFactors, Routing, WeightCopy
from tinsmith.backends.torch.matmul import add_linear, add_outer, can_pack, linear, pack
from tinsmith.backends.torch.quantization.weight import BaseWeight, QuantizedWeight, dense

# LoRA's gradients are written straight into a buffer, so its factors are not autograd leaves. A
# layer takes this leaf as a dummy input, which makes autograd call its backward pass all the same.
AUTOGRAD_ANCHOR = torch.zeros((), requires_grad=True)


class LoRALinear:
    """One linear layer, or several that read the same input and share one stacked weight."""

    def __init__(
        self,
        names: Sequence[str],
        weight: BaseWeight,
        bias: Tensor | None,
        output_sizes: Sequence[int] | None = None,
    ) -> None:
        """`weight` is [outputs, inputs]. `names` are the layers' Hugging Face names."""
        self.names = tuple(names)
        self.weight = weight
        self.bias = bias
        self.output_sizes = list(output_sizes or [len(weight)])
        self.can_pack = isinstance(weight, Tensor) and can_pack(weight)
        self.use_kernel = False  # Whether bitsandbytes' fused product has passed its check.
        self._packed: Tensor | None = None
        self._packed_a: Tensor | None = None
        self._packed_scale = 1.0

    def __call__(self, x: Tensor, routing: Routing) -> Sequence[Tensor]:
        """Returns each layer's output for `x`, which is [rows, inputs].

        With gradients enabled, all rows must use the same adapter.
        """
        if torch.is_grad_enabled():
            [(_, adapter)] = routing.routes
            loras = self.factors_in(adapter)
            anchor = AUTOGRAD_ANCHOR if any(loras) else None
            outputs: Sequence[Tensor] = _LoRALinearFunction.apply(x, anchor, self, loras)
            return outputs
        if self._packed is None or routing.copy is WeightCopy.ORIGINAL:
            return self.add_adapters(x, self.base_outputs(x), routing)
        if routing.copy is WeightCopy.PACKED:
            outputs = self.split(onednn_linear(x, self._packed, self.bias))
            return self.add_adapters(x, outputs, routing)
        if self._packed_a is not None:
            low_rank = onednn_linear(x, self._packed_a, None)
            if self._packed_scale != 1:
                low_rank.mul_(self._packed_scale)
            x = torch.cat([x, low_rank], 1)
        return self.split(onednn_linear(x, self._packed, self.bias))

    def base_outputs(self, x: Tensor) -> Sequence[Tensor]:
        """Returns each layer's output with no adapter, outside autograd."""
        if isinstance(self.weight, QuantizedWeight):
            return self.split(self.weight.linear(x, self.bias, use_kernel=self.use_kernel))
        return self.split(linear(x, self.weight, self.bias))

    def factors_in(self, adapter: Adapter | None) -> list[LoRAFactors | None]:
        """Returns the adapter's factors for each layer, with None where it has none."""
        return [adapter.lora.get(name) if adapter else None for name in self.names]

    def split(self, y: Tensor) -> Sequence[Tensor]:
        """Splits the stacked weight's output into a view for each layer."""
        return y.split_with_sizes(self.output_sizes, 1) if len(self.output_sizes) > 1 else (y,)

    @property
    def weight_parts(self) -> Sequence[BaseWeight]:
        """A view of the stacked weight for each layer."""
        return self.weight.split(self.output_sizes) if len(self.names) > 1 else (self.weight,)

    def add_adapters(
        self, x: Tensor, outputs: Sequence[Tensor], routing: Routing
    ) -> Sequence[Tensor]:
        """Adds each row's LoRA update to the base model's outputs, in place, and returns them."""
        if routing.slots:
            routing.slots.add_lora(self.names, x, outputs)
            return outputs
        for rows, adapter in routing.routes:
            if rows == ALL_ROWS:
                _add_lora(x, outputs, self.factors_in(adapter))
            else:
                _add_lora(x[rows], [output[rows] for output in outputs], self.factors_in(adapter))
        return outputs

    def pack(self, adapter: Adapter | None) -> None:
        """Keeps a copy of the weight in the layout that decodes fastest on a CPU.

        The copy includes `adapter`. In fp32 the adapter is merged in. Merging into bf16 would round
        a small update away, so there B becomes further columns, which multiply A's output.
        """
        # The old copies are freed first, so that the new ones can use their memory.
        self._packed = None
        self._packed_a = None
        loras = self.factors_in(adapter)
        present = [lora for lora in loras if lora]
        weight = dense(self.weight)
        if present and weight.dtype == torch.float32:
            weight = merge_lora_(weight.clone(), self.output_sizes, loras)
        elif present:
            b_blocks = [
                lora.b if lora else weight.new_empty(size, 0)
                for lora, size in zip(loras, self.output_sizes, strict=True)
            ]
            weight = torch.cat([weight, torch.block_diag(*b_blocks)], 1)
            self._packed_a = pack(torch.cat([lora.a for lora in present]))
            self._packed_scale = present[0].scale
        self._packed = pack(weight)


def routed_linear(
    layer: LoRALinear,
    original_forward: Callable[[Tensor], Tensor],
    get_routing: Callable[[], Routing],
    x: Tensor,
) -> Tensor:
    """Replaces a linear module's `forward`, to which `transformers` passes only `x`."""
    routing = get_routing()
    if routing.parameters:
        return original_forward(x)
    if x.ndim == 2:
        return layer(x, routing)[0]
    [y] = layer(x.reshape(-1, x.shape[-1]), routing)
    return y.view(*x.shape[:-1], y.shape[-1])


def merge_lora_(
    weight: Tensor, output_sizes: list[int], loras: Sequence[LoRAFactors | None]
) -> Tensor:
    """Adds each layer's `scale * B @ A` to its rows of a stacked fp32 weight, in place."""
    for layer_weight, lora in zip(weight.split(output_sizes), loras, strict=True):
        if lora:
            add_linear(layer_weight, lora.b, lora.a.T, lora.scale)
    return weight


def lora_factor(x: Tensor, factor: Tensor, gradient: Tensor | None) -> Tensor:
    """Returns `x @ factor.T` under autograd, for a caller that must communicate between A and B.

    The backward pass adds the factor's gradient to `gradient`.
    """
    y: Tensor = _FactorFunction.apply(x.flatten(0, -2), AUTOGRAD_ANCHOR, factor, gradient)
    return y.view(*x.shape[:-1], -1)


def _add_lora(
    x: Tensor, outputs: Sequence[Tensor], loras: Sequence[LoRAFactors | None]
) -> Tensor | None:
    """Adds `scale * x @ A.T @ B.T` to each layer's output, in place.

    Returns the layers' `low_rank` side by side, or None if no layer has factors.
    """
    adapted = [(output, lora) for output, lora in zip(outputs, loras, strict=True) if lora]
    if not adapted:
        return None
    all_low_rank = linear(x, _cat([lora.a for _, lora in adapted], 0))
    for (output, lora), low_rank in zip(adapted, _chunk(all_low_rank, len(adapted)), strict=True):
        add_linear(output, low_rank, lora.b, lora.scale)
    return all_low_rank


def _add_lora_backward(
    grads: Sequence[Tensor],
    x: Tensor,
    all_low_rank: Tensor,
    loras: Sequence[LoRAFactors | None],
    grad_x: Tensor | None,
) -> None:
    """Adds the gradients of `_add_lora` to those of the factors, and to `grad_x` if it is given."""
    adapted = [(grad, lora) for grad, lora in zip(grads, loras, strict=True) if lora]
    if not x.is_cuda:
        x = x.float()  # Otherwise each `add_outer` would convert it again.
    low_rank_grads = []
    for (grad, lora), low_rank in zip(adapted, _chunk(all_low_rank, len(adapted)), strict=True):
        assert lora.a_gradient is not None
        assert lora.b_gradient is not None
        grad_low_rank = linear(grad, lora.b.T)
        add_outer(lora.a_gradient, grad_low_rank, x, lora.scale)
        add_outer(lora.b_gradient, grad, low_rank, lora.scale)
        low_rank_grads.append(grad_low_rank)
    if grad_x is not None:
        factors = [lora for _, lora in adapted]
        all_a = _cat([lora.a for lora in factors], 0)
        add_linear(grad_x, _cat(low_rank_grads, 1), all_a.T, factors[0].scale)


def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    """Concatenates tensors, with no copy if there is only one."""
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _chunk(all_low_rank: Tensor, count: int) -> Sequence[Tensor]:
    return all_low_rank.chunk(count, 1) if count > 1 else (all_low_rank,)


class _LoRALinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        _anchor: Tensor | None,
        layer: LoRALinear,
        loras: list[LoRAFactors | None],
    ) -> Any:
        outputs = layer.base_outputs(x)
        all_low_rank = _add_lora(x, outputs, loras)
        ctx.layer = layer
        ctx.loras = loras
        # The weight is frozen, so only LoRA's gradient needs the input.
        ctx.save_for_backward(None if all_low_rank is None else x, all_low_rank)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None, None, None]:
        x, all_low_rank = ctx.saved_tensors
        grad_x = None
        if ctx.needs_input_grad[0]:
            weights = ctx.layer.weight_parts
            grad_x = linear(grads[0], dense(weights[0]).T)
            for grad, weight in zip(grads[1:], weights[1:], strict=True):
                add_linear(grad_x, grad, dense(weight).T)
        if all_low_rank is not None:
            _add_lora_backward(grads, x, all_low_rank, ctx.loras, grad_x)
        return grad_x, None, None, None


class _FactorFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _anchor: Tensor, factor: Tensor, gradient: Tensor | None
    ) -> Tensor:
        ctx.factor = factor
        ctx.gradient = gradient
        ctx.save_for_backward(x)
        return linear(x, factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        [x] = ctx.saved_tensors
        add_outer(ctx.gradient, grad, x)
        return linear(grad, ctx.factor.T), None, None, None
