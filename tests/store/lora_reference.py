"""A reference for what a LoRA adapter computes, written without PEFT or Tinsmith's backends."""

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
    """Adds the scaled B @ A to each adapted weight of the model, and returns the model."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # This unties it.
    spec = weights.spec
    scale = spec.alpha / (spec.rank**0.5 if spec.use_rslora else spec.rank)
    for name in weights.modules:
        a = weights.tensors[f"{name}.lora_A.weight"]
        b = weights.tensors[f"{name}.lora_B.weight"]
        delta = torch.from_numpy(scale * (b @ a))
        is_expert_stack = a.ndim == 3
        module_name, parameter = name.rsplit(".", 1) if is_expert_stack else (name, "weight")
        module = model.get_submodule(module_name)
        transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        getattr(module, parameter).add_(delta.mT if transposed else delta)
    return model


def random_factors(model, rank, is_wanted=lambda name: True):
    """Returns random factors for each linear layer and each stack of experts that is wanted."""
    shapes = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            shapes[name] = module.weight.shape
        elif name.endswith(".experts"):
            for parameter in ("gate_up_proj", "down_proj"):
                stack = getattr(module, parameter)
                shapes[f"{name}.{parameter}"] = (stack.mT if module.is_transposed else stack).shape
    rng = np.random.default_rng(0)
    tensors = {}
    for name in filter(is_wanted, shapes):
        *experts, out_features, in_features = shapes[name]
        a = rng.normal(0, 0.05, (*experts, rank, in_features))
        b = rng.normal(0, 0.05, (*experts, out_features, rank))
        tensors[f"{name}.lora_A.weight"] = a.astype(np.float32)
        tensors[f"{name}.lora_B.weight"] = b.astype(np.float32)
    return tensors
