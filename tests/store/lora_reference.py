"""What an adapter of ours means, worked out without PEFT."""

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from tests import reference

PROBE = list(range(3, 20))


@torch.no_grad()
def logprobs(model):
    return reference.distribution(model, PROBE).numpy()


@torch.no_grad()
def merged(model, weights):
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
                shapes[f"{name}.{leaf}"] = tuple(
                    (stack.mT if module.is_transposed else stack).shape
                )
    rng, tensors = np.random.default_rng(0), {}
    for name in filter(wanted, shapes):
        *experts, outputs, inputs = shapes[name]
        tensors[f"{name}.lora_A.weight"] = rng.normal(0, 0.05, (*experts, rank, inputs)).astype(
            np.float32
        )
        tensors[f"{name}.lora_B.weight"] = rng.normal(0, 0.05, (*experts, outputs, rank)).astype(
            np.float32
        )
    return tensors
