"""LoRA training of Llama's layout on the CPU, with each layer's backward pass written out.

Autograd makes some sixty steps of a layer, each with a new tensor. Here there is one on each side of attention.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tinsmith.backends.torch.adapter import Adapter, Lora
from tinsmith.backends.torch.attention import Attention, Options, attend
from tinsmith.backends.torch.frozen import Frozen
from tinsmith.backends.torch.lora import ANCHOR, adapted, adapted_backward
from tinsmith.backends.torch.model import BaseModel
from tinsmith.core.training import Array

# Others may pass the check and yet differ, as one does that clips only large activations.
_DECODERS = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")
_EXACT = 1e-3  # of the size of the output


class _Half(NamedTuple):
    """A layer's weights before its attention, or after."""

    linears: list[Frozen]
    gains: list[Tensor]  # of the norm of the residual stream, and then of any norms of the query and key heads
    eps: float


class LlamaLayers:
    def __init__(self, model: BaseModel, options: dict[nn.Module, Options]) -> None:
        self._model, self._options, self._layers = model, options, []
        frozen, eps = {model.modules[each.name]: each for each in model.linears}, model.config.rms_norm_eps
        for layer in model.decoder.layers:
            heads, mlp = layer.self_attn, layer.mlp
            norms = [layer.input_layernorm, *((heads.q_norm, heads.k_norm) if hasattr(heads, "q_norm") else ())]
            before = [frozen[each] for each in (heads.q_proj, heads.k_proj, heads.v_proj)]
            after = [frozen[each] for each in (heads.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
            gains = [norm.weight for norm in norms], [layer.post_attention_layernorm.weight]
            self._layers.append((heads, _Half(before, gains[0], eps), _Half(after, gains[1], eps)))

    def __call__(self, tokens: Array, positions: Array, attention: Attention, adapter: Adapter) -> Tensor:
        """As `BaseModel.packed_hidden`."""
        model = self._model
        x: Tensor = model.decoder.embed_tokens(model.tensor(tokens))
        cos, sin = (each[0, :, None] for each in model.decoder.rotary_emb(x, model.tensor(positions)))
        angles = cos, sin.chunk(2, 2)[0]

        def run(module: nn.Module, before: _Half, after: _Half, x: Tensor) -> Any:
            q, k, v = _Before.apply(x, *_adapting(before, adapter), *angles)
            return _After.apply(x, attention(module, q, k, v, self._options[module]), *_adapting(after, adapter))

        for layer in self._layers:
            x = model.run_layer(functools.partial(run, *layer), x)
        return model.decoder.norm(x)  # type: ignore[no-any-return]


@torch.no_grad()
def llama_layers(model: BaseModel) -> LlamaLayers | None:
    """None unless they give the model's own results, at positions near and far."""
    is_llama = type(model.decoder).__name__ in _DECODERS and model.config.hidden_act == "silu"
    if not (is_llama and model.is_packed and model.device.type == "cpu" and model.dtype == torch.float32):
        return None
    asked = {}

    def attention(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        asked[layer] = options
        return attend(q[None], k[None], v[None], None, options)[0]

    tokens = np.random.default_rng(0).integers(model.info.vocab_size, size=8)
    positions = np.geomspace(1, model.info.context_length, len(tokens)).astype(np.int64)[None] - 1
    expected, layers = model.packed_hidden(tokens, positions, attention, ()), LlamaLayers(model, asked)
    error = layers(tokens, positions, attention, Adapter()) - expected
    return layers if error.norm() <= _EXACT * expected.norm() else None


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
