"""Megatron's layers in terms of Hugging Face's: their names, and the order of the rows in a fused one."""

from collections import UserDict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Within a layer. Those that a model or a stage lacks are never asked for.
_IN_LAYER = {
    "input_layernorm": ("input_layernorm",),
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.q_layernorm": ("self_attn.q_norm",),
    "self_attention.k_layernorm": ("self_attn.k_norm",),
    "self_attention.linear_proj": ("self_attn.o_proj",),
    "pre_mlp_layernorm": ("post_attention_layernorm",),
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2": ("mlp.down_proj",),
    "mlp.router": ("mlp.gate",),
    "mlp.experts.stack": ("mlp.experts",),
}
_OUTSIDE = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
}


class Fusion(NamedTuple):
    """The Hugging Face modules that make one of Megatron's. Each is cut into `groups`, and they take turns."""

    modules: tuple[str, ...]
    groups: int = 1

    def join(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """`axis` is that of the outputs: the first of a weight, or the last of what a layer gives."""
        if len(parts) == 1:
            return parts[0]
        grouped = [part.unflatten(axis, (self.groups, -1)) for part in parts]
        return torch.cat(grouped, axis + 1).flatten(axis, axis + 1)

    def views(self, weight: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Each module's part of a fused weight, as [groups, its rows in each, ...]."""
        return torch.split(
            weight.unflatten(0, (self.groups, -1)), [width // self.groups for width in widths], 1
        )


class Unfused(UserDict[str, Tensor]):
    """It is given such views, and gives them out in their own shapes. That may copy one, so it waits to be asked."""

    def __getitem__(self, name: str) -> Tensor:
        return self.data[name].flatten(0, 1)


def fusion_of(path: str, layers: range, key_heads: int) -> Fusion:
    """`path` is a module's name in a stage that has these `layers`, and `key_heads` of each."""
    if path in _OUTSIDE:
        return Fusion((_OUTSIDE[path],))
    _, _, index, inner = path.split(".", 3)
    modules = tuple(f"model.layers.{layers[int(index)]}.{name}" for name in _IN_LAYER[inner])
    # Megatron puts each key head and value head straight after the query heads that read them.
    return Fusion(modules, key_heads if inner.endswith("linear_qkv") else 1)
