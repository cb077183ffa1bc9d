"""Maps Megatron's modules to Hugging Face's: their names, and the order of rows in a fused one."""

from collections import UserDict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The modules inside a decoder layer. Those that a model lacks are never looked up.
_HF_NAMES_IN_LAYER = {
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
_HF_NAMES_OUTSIDE_LAYERS = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
}


class FusedLayer(NamedTuple):
    """The Hugging Face modules that make up one Megatron module, which is often just one.

    Each module's outputs are cut into `num_groups` groups, and the groups are interleaved.
    """

    hf_modules: tuple[str, ...]
    num_groups: int = 1

    def fuse(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        """Interleaves one tensor for each module along `axis`, the axis of the outputs.

        That is the first axis of a weight, or the last of an activation.
        """
        if len(tensors) == 1:
            return tensors[0]
        grouped = [tensor.unflatten(axis, (self.num_groups, -1)) for tensor in tensors]
        return torch.cat(grouped, axis + 1).flatten(axis, axis + 1)

    def grouped_views(self, weight: Tensor, output_sizes: Sequence[int]) -> Sequence[Tensor]:
        """Returns each module's view of a fused weight, as [num_groups, rows_per_group, ...]."""
        rows_per_group = [size // self.num_groups for size in output_sizes]
        return torch.split(weight.unflatten(0, (self.num_groups, -1)), rows_per_group, 1)


class UnfusedWeights(UserDict[str, Tensor]):
    """Stores `grouped_views`, and returns each in its Hugging Face shape.

    That reshaping may copy the tensor, so it is done only when the tensor is read.
    """

    def __getitem__(self, name: str) -> Tensor:
        return self.data[name].flatten(0, 1)


def fused_layer_at(module_name: str, layer_indices: range, num_kv_heads: int) -> FusedLayer:
    """Describes the Megatron module of this name, in a pipeline stage that has those layers.

    `num_kv_heads` counts only this worker's.
    """
    if module_name in _HF_NAMES_OUTSIDE_LAYERS:
        return FusedLayer((_HF_NAMES_OUTSIDE_LAYERS[module_name],))
    local_index, name_in_layer = module_name.removeprefix("decoder.layers.").split(".", 1)
    prefix = f"model.layers.{layer_indices[int(local_index)]}"
    hf_modules = tuple(f"{prefix}.{name}" for name in _HF_NAMES_IN_LAYER[name_in_layer])
    # Megatron puts each key head and value head straight after the query heads that read them.
    num_groups = num_kv_heads if name_in_layer.endswith("linear_qkv") else 1
    return FusedLayer(hf_modules, num_groups)
