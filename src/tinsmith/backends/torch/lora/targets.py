"""Finds the layers of a `transformers` model that LoRA can adapt, and the group of each."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tinsmith.backends.torch.quantization.modules import get_weight, quantized_weights
from tinsmith.core.model_metadata import LoRATarget
from tinsmith.core.weights import LayerGroup

_ATTENTION_NAMES = {
    *("self_attn", "attn", "attention", "self_attention", "multi_head_attention"),
    *("linear_attn", "mamba", "mixer", "conv", "temporal_block", "mlstm_layer"),
}
_MLP_NAMES = {
    "mlp",
    "mlps",
    "mlp_block",
    "feed_forward",
    "ffn",
    "fc1",
    "fc2",
    "block_sparse_moe",
    "shared_mlp",
}
_MLP_CLASS_SUFFIXES = ("MLP", "MoE")


def is_expert_stack(module: nn.Module) -> bool:
    """Returns whether a module follows the experts interface of `transformers`.

    That interface says how the experts' stacked weights are laid out.
    """
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


def expert_matrices(experts: Any) -> dict[str, Any]:
    """Returns the weights of the up and then the down projection, as [experts, outputs, inputs].

    Each is a tensor, or in a 4-bit model a `QuantizedWeight`.
    """
    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    matrices = {}
    for name in (up_name, "down_proj"):
        weight = get_weight(experts, name)
        matrices[name] = weight.mT if experts.is_transposed else weight
    return matrices


def is_linear(module: nn.Module) -> bool:
    """Returns whether a module is a plain `nn.Linear` or `Conv1D`, with a weight in either form."""
    return type(module) in (nn.Linear, Conv1D) or "weight" in quantized_weights(module)


def linear_matrix(module: Any) -> Any:
    """Returns the weight of an `nn.Linear` or a `Conv1D`, as [outputs, inputs].

    It is a tensor, or in a 4-bit model a `QuantizedWeight`.
    """
    weight = get_weight(module, "weight")
    if isinstance(weight, Tensor):
        weight = weight.data
    return weight.mT if isinstance(module, Conv1D) else weight


def find_targets(modules: dict[str, nn.Module], head: nn.Module) -> list[LoRATarget]:
    """Returns the layers among `modules` that an adapter can train."""
    targets = list(_all_targets(modules, head))
    # Experts of an unknown kind would silently go untrained, so no MLP layer is offered at all.
    if any(_is_unknown_expert(name, module) for name, module in modules.items()):
        return [target for target in targets if target.group != "train_mlp"]
    return targets


def _is_unknown_expert(name: str, module: nn.Module) -> bool:
    if "experts" not in name.split(".") or type(module) is nn.Linear or is_expert_stack(module):
        return False
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def _all_targets(modules: dict[str, nn.Module], head: nn.Module) -> Iterator[LoRATarget]:
    for name, module in modules.items():
        if is_expert_stack(module):
            for projection, weight in expert_matrices(module).items():
                num_experts, outputs, inputs = weight.shape
                yield LoRATarget(
                    f"{name}.{projection}", "train_mlp", inputs, outputs, (num_experts,)
                )
        elif is_linear(module) or module is head:
            outputs, inputs = linear_matrix(module).shape
            group = "train_unembed" if module is head else _group_of(name, modules)
            if group is not None:
                yield LoRATarget(name, group, inputs, outputs)


def _group_of(name: str, modules: dict[str, nn.Module]) -> LayerGroup | None:
    """Returns a linear layer's group, or None for a router or a layer outside the blocks."""
    path = name.split(".")
    ancestors = [modules.get(".".join(path[:depth])) for depth in range(1, len(path))]
    # Nemotron-H calls every kind of block `mixer`, so only its class tells an MLP from attention.
    in_mlp_mixer = "mixer" in path and any(
        type(ancestor).__name__.endswith(_MLP_CLASS_SUFFIXES) for ancestor in ancestors
    )
    if not in_mlp_mixer and not _ATTENTION_NAMES.isdisjoint(path):
        return "train_attn"
    if not in_mlp_mixer and _MLP_NAMES.isdisjoint(path):
        return None
    # The siblings of the experts are their router, the shared expert's gate, and in some models
    # projections to and from a latent space. Only those projections are trained.
    is_beside_experts = hasattr(ancestors[-1], "experts")
    is_router = "router" in path or (is_beside_experts and not name.endswith("latent_proj"))
    return None if is_router else "train_mlp"
