"""Finds the layers of a `transformers` model that LoRA can adapt, and the group that each belongs to."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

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
_MLP_CLASSES = ("MLP", "MoE")  # how the name of such a block's class ends


def is_expert_stack(module: nn.Module) -> bool:
    """Whether it follows the experts interface of `transformers`, which says how its weights are laid out."""
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


def expert_matrices(experts: Any) -> dict[str, Tensor]:
    """The way up and the way down, each as [experts, outputs, inputs]."""
    weights = {
        name: getattr(experts, name)
        for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    }
    return {
        name: weight.mT if experts.is_transposed else weight for name, weight in weights.items()
    }


def linear_matrix(module: Any) -> Tensor:
    """[outputs, inputs]."""
    weight: Tensor = module.weight.data
    return weight.T if isinstance(module, Conv1D) else weight


def find_targets(modules: dict[str, nn.Module], head: nn.Module) -> list[LoRATarget]:
    targets = list(_find(modules, head))
    # Experts of a make that we do not know would be left out of an adapter, and nobody would notice.
    for name, module in modules.items():
        unknown = (
            "experts" in name.split(".")
            and type(module) is not nn.Linear
            and not is_expert_stack(module)
        )
        if unknown and any(each.ndim > 1 for each in module.parameters(recurse=False)):
            return [target for target in targets if target.group != "train_mlp"]
    return targets


def _find(modules: dict[str, nn.Module], head: nn.Module) -> Iterator[LoRATarget]:
    for name, module in modules.items():
        if is_expert_stack(module):
            for part, weight in expert_matrices(module).items():
                yield LoRATarget(
                    f"{name}.{part}", "train_mlp", weight.shape[2], weight.shape[1], (len(weight),)
                )
        elif type(module) in (nn.Linear, Conv1D) or module is head:
            outputs, inputs = linear_matrix(module).shape
            group = "train_unembed" if module is head else _group_of(name, modules)
            if group is not None:
                yield LoRATarget(name, group, inputs, outputs)


def _group_of(name: str, modules: dict[str, nn.Module]) -> LayerGroup | None:
    """Returns the group of a linear layer in the decoder, or None for a router or a layer outside the blocks."""
    path = name.split(".")
    ancestors = [modules.get(".".join(path[:depth])) for depth in range(1, len(path))]
    # Nemotron-H calls every kind of block `mixer`, so only its class tells an MLP from attention.
    in_mlp_mixer = "mixer" in path and any(
        type(each).__name__.endswith(_MLP_CLASSES) for each in ancestors
    )
    if not in_mlp_mixer and not _ATTENTION_NAMES.isdisjoint(path):
        return "train_attn"
    if not in_mlp_mixer and _MLP_NAMES.isdisjoint(path):
        return None
    # Beside the experts lie their router, the shared expert's gate, and perhaps projections to a latent space.
    beside_experts = hasattr(ancestors[-1], "experts")
    is_router = "router" in path or (beside_experts and not name.endswith("latent_proj"))
    return None if is_router else "train_mlp"
