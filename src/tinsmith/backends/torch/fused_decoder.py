"""The sampler's own forward pass for Llama's layout, with a third of the operations that `transformers` makes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.attention import Attention, Options
from tinsmith.backends.torch.frozen import Frozen
from tinsmith.backends.torch.matmul import linear, onednn_linear, suits_onednn
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.probes import DecoderProbe
from tinsmith.core.errors import UserError

# Others may pass the check and yet differ, as one does that clips only large activations.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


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


class _Layer(NamedTuple):
    module: Any
    options: Options
    head_gains: Tensor | None  # of the norms of the query heads and then the key heads
    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection


class FusedDecoder:
    def __init__(self, model: BaseModel) -> None:
        """Raises `UserError` unless it gives the model's own results."""
        config = model.config
        if config.model_type not in _FAMILIES:
            raise UserError(f"it is a {config.model_type} model, and not one of {', '.join(_FAMILIES)}")
        if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
            raise UserError(f"its rope_type is {rope}")  # which reads each step's positions back from the device
        self._decoder, self._eps = model.decoder, config.rms_norm_eps
        self._heads = config.num_attention_heads, config.num_key_value_heads
        probe, frozen = DecoderProbe(model), {model.modules[each.name]: each for each in model.linears}
        try:
            self._layers = [self._layer(module, frozen, probe.options) for module in model.decoder.layers]
            probe.check(functools.partial(self, project=Projection.__call__))
        except (AttributeError, KeyError, TypeError, RuntimeError) as error:
            raise UserError(f"its layers are not laid out as Llama's ({error})") from error
        self.projections = [
            each for layer in self._layers for each in (layer.qkv, layer.out, layer.gate_up, layer.down)
        ]
        self.can_pack = suits_onednn(self._layers[0].down.parts[0].weight)

    def __call__(
        self, tokens: Tensor, positions: Tensor, attention: Attention, project: Callable[[Projection, Tensor], Tensor]
    ) -> Tensor:
        """As `BaseModel.packed_hidden`. It reads nothing back from the device."""
        x: Tensor = self._decoder.embed_tokens(tokens)
        cos, sin = (each[0, :, None] for each in self._decoder.rotary_emb(x, positions[None]))
        width, (query_heads, key_heads) = cos.shape[2], self._heads
        sin = torch.cat([-sin[..., : width // 2], sin[..., width // 2 :]], 2)
        for module, options, head_gains, qkv, out, gate_up, down in self._layers:
            heads = project(qkv, self._norm(x, module.input_layernorm)).view(len(x), -1, width)
            qk, v = heads.split_with_sizes([query_heads + key_heads, key_heads], 1)
            if head_gains is not None:
                qk = functional.rms_norm(qk, [width], eps=self._eps).mul_(head_gains)
            q, k = (qk * cos).addcmul_(qk.roll(width // 2, 2), sin).split_with_sizes(self._heads, 1)
            x += project(out, attention(module.self_attn, q, k, v, options).flatten(1))
            gate, up = project(gate_up, self._norm(x, module.post_attention_layernorm)).chunk(2, 1)
            x += project(down, module.mlp.act_fn(gate).mul_(up))
        return self._norm(x, self._decoder.norm)

    def _norm(self, x: Tensor, norm: Any) -> Tensor:
        return torch.rms_norm(x, x.shape[1:], norm.weight, self._eps)

    def _layer(self, module: Any, frozen: Mapping[nn.Module, Frozen], options: Mapping[nn.Module, Options]) -> _Layer:
        attention, mlp, gains = module.self_attn, module.mlp, None
        if hasattr(attention, "q_norm"):
            norms = zip((attention.q_norm, attention.k_norm), self._heads, strict=True)
            gains = torch.cat([norm.weight.expand(heads, -1) for norm, heads in norms])
        groups = (
            (attention.q_proj, attention.k_proj, attention.v_proj),
            (attention.o_proj,),
            (mlp.gate_proj, mlp.up_proj),
            (mlp.down_proj,),
        )
        return _Layer(module, options[attention], gains, *(Projection([frozen[each] for each in g]) for g in groups))
