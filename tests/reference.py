"""The reference that our results must equal: `transformers` and PEFT, one sequence at a time."""

import os
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers


def pretrained(name, auto=transformers.AutoModelForCausalLM):
    """Loads a model from the Hub. Outside CI, a failed download skips the test."""
    try:
        return auto.from_pretrained(name, dtype="float32")
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"cannot download {name}: {error}")


def with_adapter(model, weights):
    """Returns a PEFT model with these LoRA weights."""
    stacks = sorted(
        name for name in weights.modules if weights.tensors[f"{name}.lora_A.weight"].ndim == 3
    )
    layers = sorted(weights.modules - set(stacks))
    config = peft.LoraConfig(
        r=weights.spec.rank,
        lora_alpha=weights.spec.alpha,
        use_rslora=weights.spec.use_rslora,
        target_modules=layers,
        target_parameters=stacks,
    )
    # With the real model type, PEFT would guess that the MLP's names are meant for experts.
    model_type = model.config.model_type
    model.config.model_type = ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns of tied embeddings and of GPT-2's Conv1D.
        adapted = peft.get_peft_model(model, config).eval()
    model.config.model_type = model_type
    for name, parameter in lora_parameters(adapted).items():
        parameter.data.copy_(torch.from_numpy(as_peft(name, weights.tensors[name])))
    return adapted


def as_peft(name, array):
    """Reshapes a LoRA factor as PEFT keeps it, which for a stack of experts is in two axes."""
    if array.ndim == 2:
        return array
    return (
        array.reshape(-1, array.shape[2])
        if "lora_A" in name
        else array.transpose(1, 2, 0).reshape(array.shape[1], -1)
    )


def lora_parameters(model):
    """Returns a PEFT model's LoRA factors, under the names that our weights use."""
    parameters = {}
    for path, module in model.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            name = path.removeprefix("base_model.model.").replace(".base_layer", "")
            name += f".{module.parameter_name}" if hasattr(module, "parameter_name") else ""
            parameters[f"{name}.lora_A.weight"] = module.lora_A.default.weight
            parameters[f"{name}.lora_B.weight"] = module.lora_B.default.weight
    return parameters


def distribution(model, tokens):
    """Returns the next token's log-probabilities at each position: [tokens, vocab_size]."""
    ids = torch.tensor(np.array(tokens), device=model.device)
    return model(input_ids=ids[None]).logits[0].float().log_softmax(-1)


def target_logprobs(model, tokens, targets):
    """Returns the log-probability of each target. `targets` is [tokens] or [tokens, count]."""
    ids = torch.tensor(np.asarray(targets), device=model.device)
    return distribution(model, tokens).gather(1, ids.view(len(tokens), -1)).view(ids.shape)


@torch.no_grad()
def continuation_logprobs(model, prompt, continuation):
    """Returns the log-probability of each token of `continuation`."""
    whole = [*prompt, *continuation]
    return target_logprobs(model, whole[:-1], whole[1:])[len(prompt) - 1 :].cpu().numpy()


def cross_entropy(model, data):
    """Returns the weighted cross-entropy of all the data, summed, under autograd."""
    total = 0
    for datum in data:
        logprobs = target_logprobs(model, datum.tokens, datum.inputs["target_tokens"])
        total = (
            total - (logprobs * torch.tensor(datum.inputs["weights"], device=model.device)).sum()
        )
    return total
