"""LoRA training of Llama's layout on the CPU, with each layer's backward pass written out.

Autograd makes some sixty steps of a layer, each with a new tensor. Here there is one on each side of attention.
"""

import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.adapter import Adapter, Lora
from tinsmith.backends.torch.attention import Attention
from tinsmith.backends.torch.frozen import Frozen
from tinsmith.backends.torch.llama_layout import Layer, LlamaLayout
from tinsmith.backends.torch.lora import ANCHOR, adapted, adapted_backward
from tinsmith.backends.torch.model import BaseModel
from tinsmith.core.errors import UserError

logger = logging.getLogger(__name__)


class _Half(NamedTuple):
    """A layer's weights before its attention, or after."""

    linears: list[Frozen]
    gains: list[Tensor]  # of the norm of the residual stream, and then of any norms of the query and key heads
    eps: float


class LlamaLayers:
    def __init__(self, model: BaseModel) -> None:
        """Raises `UserError` unless they give the model's own results."""
        self._model, self._layout = model, LlamaLayout(model)
        if model.config.hidden_act != "silu":
            raise UserError(f"its activation is {model.config.hidden_act}")
        self._layout.check(functools.partial(self, adapter=Adapter()))

    def __call__(self, tokens: Tensor, positions: Tensor, attention: Attention, adapter: Adapter) -> Tensor:
        """As `BaseModel.packed_hidden`."""
        x, cos, sin = self._layout.embed(tokens, positions)
        angles, eps = (cos, sin.chunk(2, 2)[0]), self._layout.eps

        def run(layer: Layer, x: Tensor) -> Any:
            before = _Half(layer.qkv, [layer.attention_gain, *layer.head_gains], eps)
            after = _Half([layer.out, *layer.gate_up, layer.down], [layer.mlp_gain], eps)
            q, k, v = _Before.apply(x, *_adapting(before, adapter), *angles)
            return _After.apply(x, attention(layer.attention, q, k, v, layer.options), *_adapting(after, adapter))

        for layer in self._layout.layers:
            x = self._model.run_layer(functools.partial(run, layer), x)
        return self._model.decoder.norm(x)  # type: ignore[no-any-return]


def llama_layers(model: BaseModel) -> LlamaLayers | None:
    """None for a model that does not suit."""
    if not (model.is_packed and model.device.type == "cpu" and model.dtype == torch.float32):
        return None
    try:
        return LlamaLayers(model)
    except UserError as reason:
        logger.info("%s trains through its own layers and not fused ones, because %s.", model.info.name, reason)
        return None


def _adapting(half: _Half, adapter: Adapter) -> tuple[Tensor | None, _Half, list[Lora | None]]:
    loras = [adapter.lora.get(each.name) for each in half.linears]
    return ANCHOR if any(loras) else None, half, loras


def _norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The RMS norm, and what it scaled each row by."""
    scale = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return (x * scale).mul_(gain), scale


def _norm_backward(dy: Tensor, x: Tensor, scale: Tensor, gain: Tensor) -> Tensor:
    # A layer norm's fused kernel, told that the mean is zero. The term that it takes off for the mean is put back.
    dx: Tensor = torch.ops.aten.native_layer_norm_backward.default(
        dy, x, gain.shape, torch.zeros_like(scale), scale, gain, None, [True, False, False]
    )[0]
    return dx.add_((dy @ gain)[..., None].mul_(scale), alpha=1 / len(gain))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    y = x * cos
    (x_low, x_high), (y_low, y_high) = x.chunk(2, 2), y.chunk(2, 2)
    y_low.addcmul_(x_high, sin, value=-direction)
    y_high.addcmul_(x_low, sin, value=direction)
    return y


class _Before(torch.autograd.Function):
    """From the residual stream to queries, keys and values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        _anchor, ctx.half, ctx.loras, cos, sin = inputs
        linears, (gain, *head_gains), eps = ctx.half
        normed, scale = _norm(x, gain, eps)
        outputs, lows = zip(*(adapted(normed, *each) for each in zip(linears, ctx.loras, strict=True)), strict=True)
        heads, before_norms = [each.view(len(x), -1, cos.shape[2]) for each in outputs], []
        for index, own in enumerate(head_gains):
            before_norms.append(heads[index])
            heads[index], own_scale = _norm(heads[index], own, eps)
            before_norms.append(own_scale)
        ctx.save_for_backward(x, scale, normed, cos, sin, *lows, *before_norms)
        return _rotated(heads[0], cos, sin, 1), _rotated(heads[1], cos, sin, 1), heads[2]

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, normed, cos, sin, *saved = ctx.saved_tensors
        linears, (gain, *head_gains), _ = ctx.half
        lows, before_norms = saved[:3], saved[3:]
        slopes = [_rotated(dq, cos, sin, -1), _rotated(dk, cos, sin, -1), dv]
        for index, own in enumerate(head_gains):
            slopes[index] = _norm_backward(slopes[index], before_norms[2 * index], before_norms[2 * index + 1], own)
        dx = None
        for slope, low, layer, lora in zip(slopes, lows, linears, ctx.loras, strict=True):
            dx = adapted_backward(slope.flatten(1), normed, low, layer, lora, dx, wanted=ctx.needs_input_grad[0])
        return None if dx is None else _norm_backward(dx, x, scale, gain), *[None] * 5


class _After(torch.autograd.Function):
    """From attention's output to the next layer's residual stream."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, attended: Tensor, *inputs: Any) -> Tensor:
        _anchor, half, loras = inputs
        out, gate, up, down = ctx.linears = list(zip(half.linears, loras, strict=True))
        ctx.gain, ctx.shape, attended = half.gains[0], attended.shape, attended.flatten(1)
        x, out_low = adapted(attended, *out)
        normed, scale = _norm(x.add_(residual), ctx.gain, half.eps)
        (gates, gate_low), (ups, up_low) = adapted(normed, *gate), adapted(normed, *up)
        units = functional.silu(gates).mul_(ups)
        y, down_low = adapted(units, *down)
        ctx.save_for_backward(attended, x, scale, normed, gates, ups, units, out_low, gate_low, up_low, down_low)
        return y.add_(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """It overwrites what was saved, so it can run only once."""
        attended, x, scale, normed, gates, ups, units, out_low, gate_low, up_low, down_low = ctx.saved_tensors
        linears: list[tuple[Frozen, Lora | None]] = ctx.linears
        out, gate, up, down = linears
        dunits: Any = adapted_backward(dy, units, down_low, *down)
        dgates = torch.ops.aten.silu_backward.grad_input(ups.mul_(dunits), gates, grad_input=ups)
        dups = functional.silu(gates, inplace=True).mul_(dunits)
        dnormed: Any = adapted_backward(dups, normed, up_low, *up, adapted_backward(dgates, normed, gate_low, *gate))
        dx = _norm_backward(dnormed, x, scale, ctx.gain).add_(dy)
        dattended = adapted_backward(dx, attended, out_low, *out, wanted=ctx.needs_input_grad[1])
        return dx, None if dattended is None else dattended.view(ctx.shape), None, None, None
