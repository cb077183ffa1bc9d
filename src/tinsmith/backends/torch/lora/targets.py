"""Finds the layers of a `transformers` model that LoRA can adapt, and the group that each belongs to."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tinsmith.core.model_metadata import Target

_ATTENTION_NAMES = {"self_attn", "attn", "attention", "self_attention", "linear_attn", "mamba", "mixer", "conv"}
_MLP_NAMES = {"mlp", "feed_forward", "ffn", "fc1", "fc2", "block_sparse_moe", "shared_mlp"}


def is_expert_stack(module: nn.Module) -> bool:
    """Whether it follows the experts interface of `transformers`, which says how its weights are laid out."""
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


def expert_matrices(experts: Any) -> dict[str, Tensor]:
    """The way up and the way down, each as [experts, outputs, inputs]."""
    weights = {
        name: getattr(experts, name) for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    }
    return {name: weight.mT if experts.is_transposed else weight for name, weight in weights.items()}


def linear_matrix(module: Any) -> Tensor:
    """[outputs, inputs]."""
    weight: Tensor = module.weight.data
    return weight.T if isinstance(module, Conv1D) else weight


def find_targets(modules: dict[str, nn.Module], head: nn.Module) -> list[Target]:
    targets = list(_find(modules, head))
    # Experts of a make that we do not know would be left out of an adapter, and nobody would notice.
    for name, module in modules.items():
        unknown = "experts" in name.split(".") and type(module) is not nn.Linear and not is_expert_stack(module)
        if unknown and any(each.ndim > 1 for each in module.parameters(recurse=False)):
            return [target for target in targets if target.group != "train_mlp"]
    return targets


def _find(modules: dict[str, nn.Module], head: nn.Module) -> Iterator[Target]:
    for name, module in modules.items():
        path = name.split(".")
        if is_expert_stack(module):
            for part, weight in expert_matrices(module).items():
                yield Target(f"{name}.{part}", "train_mlp", weight.shape[2], weight.shape[1], (len(weight),))
        elif type(module) in (nn.Linear, Conv1D) or module is head:
            outputs, inputs = linear_matrix(module).shape
            is_router = "router" in path or hasattr(modules.get(".".join(path[:-1])), "experts")
            if module is head:
                yield Target(name, "train_unembed", inputs, outputs)
            elif not _ATTENTION_NAMES.isdisjoint(path):
                yield Target(name, "train_attn", inputs, outputs)
            elif not _MLP_NAMES.isdisjoint(path) and not is_router:
                yield Target(name, "train_mlp", inputs, outputs)
