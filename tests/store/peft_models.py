"""Tiny models for the tests of files, and what an adapter of ours means, worked out without PEFT."""

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from tests import reference, tiny

PROBE = list(range(3, 20))

_SETTINGS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 24},
        **{"first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16},
    },
}


def model(family):
    return tiny.model(family, **_SETTINGS.get(family, {}))


@torch.no_grad()
def logprobs(model):
    return reference.distribution(model, PROBE).numpy()


@torch.no_grad()
def folded(model, weights):
    """Adds 32 / rank * B @ A to each adapted weight."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name in weights.modules:
        a, b = (weights.tensors[f"{name}.lora_{side}.weight"] for side in "AB")
        delta = torch.from_numpy(32 / weights.spec.rank * (b @ a))
        owner, leaf = name.rsplit(".", 1) if a.ndim == 3 else (name, "weight")
        module = model.get_submodule(owner)
        transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        getattr(module, leaf).add_(delta.mT if transposed else delta)
    return model


def random_factors(model, rank, wanted=lambda name: True):
    """For each linear layer and each stack of experts that is `wanted`."""
    shapes = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            shapes[name] = tuple(module.weight.shape)
        elif name.endswith(".experts"):
            for leaf in ("gate_up_proj", "down_proj"):
                stack = getattr(module, leaf)
                shapes[f"{name}.{leaf}"] = tuple((stack.mT if module.is_transposed else stack).shape)
    rng, tensors = np.random.default_rng(0), {}
    for name in filter(wanted, shapes):
        *experts, outputs, inputs = shapes[name]
        tensors[f"{name}.lora_A.weight"] = rng.normal(0, 0.05, (*experts, rank, inputs)).astype(np.float32)
        tensors[f"{name}.lora_B.weight"] = rng.normal(0, 0.05, (*experts, outputs, rank)).astype(np.float32)
    return tensors
