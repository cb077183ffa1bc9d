"""The sampler's own forward pass for Llama's layout, with a third of the operations that `transformers` makes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.attention import Attention
from tinsmith.backends.torch.frozen import Frozen
from tinsmith.backends.torch.llama_layout import Layer, LlamaLayout
from tinsmith.backends.torch.matmul import linear, onednn_linear, suits_onednn
from tinsmith.backends.torch.model import BaseModel
from tinsmith.core.errors import UserError


class Projection:
    """Linear layers that read the same input, with their outputs side by side."""

    def __init__(self, parts: Sequence[Frozen]) -> None:
        self.parts = parts
        self.widths = [len(part.weight) for part in parts]
        self._bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])  # type: ignore[misc]
        self._packed: Tensor | None = None

    def pack(self, adapter: Adapter | None) -> None:
        """As `Frozen.pack`, but all of them become one matrix."""
        weight = torch.cat([part.weight for part in self.parts])
        for part, own in zip(self.parts, weight.split(self.widths), strict=True):
            if adapter and (lora := adapter.lora.get(part.name)):
                own.addmm_(lora.b, lora.a, alpha=lora.scale)
        self._packed = None  # so that its memory serves again
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)

    def __call__(self, x: Tensor, *, packed: bool = False) -> Tensor:
        if packed:
            assert self._packed is not None
            return onednn_linear(x, self._packed, self._bias)
        outputs = [linear(x, part.weight, part.bias) for part in self.parts]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


class _Fused(NamedTuple):
    layer: Layer
    head_gains: Tensor | None  # a row for each query head and then each key head
    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection


class FusedDecoder:
    def __init__(self, model: BaseModel) -> None:
        """Raises `UserError` unless it gives the model's own results."""
        self._layout, config = LlamaLayout(model), model.config
        if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
            raise UserError(f"its rope_type is {rope}")  # which reads each step's positions back from the device
        self._heads = config.num_attention_heads, config.num_key_value_heads
        self._layers = [self._fuse(layer) for layer in self._layout.layers]
        self._layout.check(functools.partial(self, project=Projection.__call__))
        self.projections = [
            each for layer in self._layers for each in (layer.qkv, layer.out, layer.gate_up, layer.down)
        ]
        self.can_pack = suits_onednn(self._layout.layers[0].down.weight)

    def __call__(
        self, tokens: Tensor, positions: Tensor, attention: Attention, project: Callable[[Projection, Tensor], Tensor]
    ) -> Tensor:
        """As `BaseModel.packed_hidden`. It reads nothing back from the device."""
        x, cos, sin = self._layout.embed(tokens, positions)
        width, (query_heads, key_heads) = cos.shape[2], self._heads
        sin = torch.cat([-sin[..., : width // 2], sin[..., width // 2 :]], 2)
        for layer, head_gains, qkv, out, gate_up, down in self._layers:
            heads = project(qkv, self._norm(x, layer.attention_gain)).view(len(x), -1, width)
            qk, v = heads.split_with_sizes([query_heads + key_heads, key_heads], 1)
            if head_gains is not None:
                qk = functional.rms_norm(qk, [width], eps=self._layout.eps).mul_(head_gains)
            q, k = (qk * cos).addcmul_(qk.roll(width // 2, 2), sin).split_with_sizes(self._heads, 1)
            x += project(out, attention(layer.attention, q, k, v, layer.options).flatten(1))
            gate, up = project(gate_up, self._norm(x, layer.mlp_gain)).chunk(2, 1)
            x += project(down, layer.activation(gate).mul_(up))
        return self._norm(x, self._layout.final_gain)

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return torch.rms_norm(x, x.shape[1:], gain, self._layout.eps)

    def _fuse(self, layer: Layer) -> _Fused:
        gains = [gain.expand(heads, -1) for gain, heads in zip(layer.head_gains, self._heads, strict=False)]
        groups = layer.qkv, [layer.out], layer.gate_up, [layer.down]
        return _Fused(layer, torch.cat(gains) if gains else None, *map(Projection, groups))
