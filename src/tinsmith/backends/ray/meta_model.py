"""The base model on the meta device, which tells a worker its names and shapes and takes no memory."""

import contextlib
import re
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from tinsmith.backends.common.pretrained import check_quantisation
from tinsmith.backends.torch.loading import auto_class, drop_vision_towers
from tinsmith.backends.torch.model import is_vision_model


def read_config(name: str) -> Any:
    """Raises `ValueError` or `OSError` unless it is that of a model which workers can load."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    check_quantisation(config)
    return config


def empty_model(name: str, dtype: torch.dtype) -> PreTrainedModel:
    """As `from_pretrained` would make it, but with only the language model."""
    config = read_config(name)
    with torch.device("meta"):
        model: PreTrainedModel = auto_class(config).from_config(
            config, dtype=dtype, trust_remote_code=False
        )
    if is_vision_model(config):
        drop_vision_towers(model)
    for pattern, kept in model._get_dtype_plan(
        dtype
    ).items():  # such as a router's bias, which stays in fp32
        for key, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), key):
                tensor.data = tensor.data.to(kept)
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model
