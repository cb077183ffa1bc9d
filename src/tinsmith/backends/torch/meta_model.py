"""Builds the base model on the meta device, where it has names and shapes but takes no memory."""

import contextlib
import re
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from tinsmith.backends.common.pretrained import READABLE_QUANTIZATIONS, check_quantisation
from tinsmith.backends.torch.model import is_vision_model, language_model


def read_config(name: str) -> Any:
    """Returns the model's config. Raises `ValueError` or `OSError` if it cannot be loaded."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    check_quantisation(config, READABLE_QUANTIZATIONS)
    return config


def build_meta_model(
    name: str, dtype: torch.dtype, *, with_vision: bool = False
) -> PreTrainedModel:
    """Builds the model that `from_pretrained` would, with no weights.

    It has a vision tower only `with_vision`.
    """
    config = read_config(name)
    with torch.device("meta"):
        model: PreTrainedModel = auto_class(config).from_config(
            config, dtype=dtype, trust_remote_code=False
        )
    if is_vision_model(config) and not with_vision:
        drop_vision_towers(model)
    _apply_dtype_exceptions(model, dtype)
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model


def auto_class(config: Any) -> Any:
    """Returns the `transformers` auto class that builds a model with this config."""
    vision_configs = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_vision_model(config) and type(config) in vision_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def drop_vision_towers(hf_model: PreTrainedModel) -> None:
    """Frees all but the language model, whose layers keep their names so that checkpoints fit."""
    language_parameters = set(language_model(hf_model).parameters())
    head = hf_model.get_output_embeddings()
    for name, child in list(hf_model.base_model.named_children()):
        if language_parameters.isdisjoint(child.parameters()) and child is not head:
            setattr(hf_model.base_model, name, None)


def initialize_buffers(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Gives a meta model's buffers their initial values on the CPU, and returns them by name.

    Some buffers, such as the rotary frequencies, are computed and are in no file.
    """
    for name, buffer in list(model.named_buffers()):
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, torch.zeros_like(buffer, device="cpu"))
    # `initialize_weights` skips the modules that have this private flag.
    for module in model.modules():
        module._is_hf_initialized = False  # type: ignore[assignment]
    model.initialize_weights()
    return dict(model.named_buffers())


def _apply_dtype_exceptions(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Converts the tensors that `from_pretrained` keeps in fp32, such as a router's bias."""
    # `transformers` has no public way to list them.
    for pattern, own_dtype in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(own_dtype)
