"""Finds a base model's layers from its config alone."""

import torch
import transformers

from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.torch.loading import auto_class, construction_lock
from tinsmith.backends.torch.lora.targets import find_targets
from tinsmith.backends.torch.model import language_modules
from tinsmith.core.model_metadata import ModelMetadata


def outline(name: str) -> ModelMetadata:
    """Returns what is needed to lay out an adapter. No weights are read or downloaded."""
    with construction_lock, translate_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            model = auto_class(config).from_config(config, trust_remote_code=False)
    modules, head = language_modules(model)
    return ModelMetadata(find_targets(modules, head), {}, head.in_features, frozenset())
