"""The plain computation that ours must equal: `transformers` and PEFT, one sequence at a time."""

import warnings

import numpy as np
import peft
import torch


def with_adapter(model, weights):
    modules = sorted({name.rpartition(".lora_")[0] for name in weights.tensors})
    config = peft.LoraConfig(r=weights.spec.rank, lora_alpha=32, target_modules=modules)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tied embeddings, and GPT-2's transposed layers
        adapted = peft.get_peft_model(model, config).eval()
    for name, parameter in lora_parameters(adapted).items():
        parameter.data.copy_(torch.from_numpy(weights.tensors[name]))
    return adapted


def lora_parameters(model):
    return {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter
        for name, parameter in model.named_parameters()
        if "lora_" in name
    }


def distribution(model, tokens):
    """[tokens, vocabulary] log-probabilities."""
    ids = torch.tensor(np.array(tokens), device=model.device)
    return model(input_ids=ids[None]).logits[0].float().log_softmax(-1)


def target_logprobs(model, tokens, targets):
    ids = torch.tensor(np.asarray(targets), device=model.device)
    return distribution(model, tokens).gather(1, ids.view(len(tokens), -1)).view(ids.shape)


@torch.no_grad()
def continuation_logprobs(model, prompt, continuation):
    whole = [*prompt, *continuation]
    return target_logprobs(model, whole[:-1], whole[1:])[len(prompt) - 1 :].cpu().numpy()


def cross_entropy(model, data):
    total = 0
    for datum in data:
        logprobs = target_logprobs(model, datum.tokens, datum.inputs["target_tokens"])
        total = total - (logprobs * torch.tensor(datum.inputs["weights"], device=model.device)).sum()
    return total
