"""Adapters of the tiny model that PEFT itself makes, and a row to train them on."""

import warnings

import peft
import torch

from tests import tiny

TOKENS = [5, 17, 99, 4, 250, 31, 8, tiny.EOS]
ROW = {"input_ids": TOKENS, "loss_mask": [0, *[1] * 7]}


def save(folder, base_model=None, **settings):
    """Saves an adapter whose factors are random and exact in bf16, and returns its model."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns of tied embeddings.
        model = peft.get_peft_model(tiny.model(), peft.LoraConfig(**defaults | settings)).eval()
        model.peft_config["default"].base_model_name_or_path = base_model and str(base_model)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = (torch.randn_like(parameter) / 8).bfloat16().float()
        model.save_pretrained(folder, save_embedding_layers=False)
    return model


def loss(model):
    """Returns the mean cross-entropy of `ROW`, as `transformers` computes it."""
    ids = torch.tensor([TOKENS])
    return model(input_ids=ids, labels=ids).loss
