"""Loads a base model, and picks the fastest way to run it that passes the start-up checks."""

import dataclasses
import importlib.util
import logging
import threading
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from tinsmith.backends.common.host_memory import keep_freed_memory
from tinsmith.backends.common.pretrained import (
    check_quantisation,
    context_length,
    translate_load_errors,
)
from tinsmith.backends.torch.attention.interface import IMPLEMENTATION
from tinsmith.backends.torch.device import choose_device, choose_dtype, release_threads
from tinsmith.backends.torch.image_processing import ImageProcessor
from tinsmith.backends.torch.internals import attention_implementation
from tinsmith.backends.torch.lora.targets import find_targets
from tinsmith.backends.torch.model import (
    TorchModel,
    is_vision_model,
    language_model,
    language_modules,
)
from tinsmith.backends.torch.self_check.fused_modules import fuse
from tinsmith.backends.torch.self_check.model import ModelCheck, check_vision
from tinsmith.backends.torch.vision import Vision
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.weights import BaseModelInfo, canonical_name

logger = logging.getLogger(__name__)

# The quantisation methods that are dequantised while loading, each with its config class.
DEQUANTISED_AT_LOAD = {"mxfp4": "Mxfp4Config"}

# `transformers` patches its classes while it loads a model. Two loads at once leave them patched.
construction_lock = threading.RLock()


def load_model(
    name: str, device: str = "auto", dtype: str = "auto", *, language_model_only: bool = False
) -> TorchModel:
    """Loads and checks a model, given its Hub name or its folder."""
    torch_device = choose_device(device)
    torch_dtype = choose_dtype(dtype, torch_device)
    name = canonical_name(name)
    dtype_name = str(torch_dtype).removeprefix("torch.")
    logger.info("Loading %s on %s in %s", name, torch_device, dtype_name)
    with construction_lock:
        hf_model: Any = load_pretrained(name, torch_dtype)
        has_vision = is_vision_model(hf_model.config)
        if not (has_vision and language_model_only):
            return wrap_model(hf_model.to(torch_device), name, with_vision=has_vision)
        drop_vision_towers(hf_model)
        model = wrap_model(hf_model.to(torch_device), name)
    model.why_no_images = "the server was started with --language-model-only"
    return model


def load_pretrained(name: str, dtype: Any) -> PreTrainedModel:
    """Returns the whole `transformers` model on the CPU. It never runs a pickle or remote code."""
    options: dict[str, Any] = {
        "use_safetensors": True,
        "trust_remote_code": False,
        "output_loading_info": True,
    }
    with construction_lock, translate_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        quant_method = check_quantisation(config, supported=DEQUANTISED_AT_LOAD)
        if quant_method:
            quant_config_class = getattr(transformers, DEQUANTISED_AT_LOAD[quant_method])
            options["quantization_config"] = quant_config_class(dequantize=True)
        hf_model, loading_info = auto_class(config).from_pretrained(name, dtype=dtype, **options)
        if loading_info["missing_keys"]:
            raise ValueError(f"its files lack the tensor {min(loading_info['missing_keys'])!r}")
    if quant_method:  # Dequantising gives bfloat16, whatever dtype was asked for.
        model_dtype = hf_model.get_input_embeddings().weight.dtype
        for parameter in hf_model.parameters():
            parameter.data = parameter.data.to(model_dtype)
    return hf_model  # type: ignore[no-any-return]


def read_metadata(name: str) -> ModelMetadata:
    """Returns what is needed to lay out an adapter, from the config alone and with no weights."""
    with construction_lock, translate_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            hf_model = auto_class(config).from_config(config, trust_remote_code=False)
    modules, head = language_modules(hf_model)
    return ModelMetadata(find_targets(modules, head), {}, head.in_features, frozenset())


def auto_class(config: Any) -> Any:
    """Returns the `transformers` auto class that builds a model with this config."""
    vision_configs = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_vision_model(config) and type(config) in vision_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def wrap_model(
    hf_model: PreTrainedModel,
    name: str,
    *,
    with_vision: bool = False,
    model_class: type[TorchModel] = TorchModel,
) -> TorchModel:
    """Takes over a loaded `transformers` model, and runs the start-up checks on it.

    `with_vision` also loads its image processor. Raises `UserError` if the model is not supported.
    """
    config = hf_model.config.get_text_config()
    if hf_model.device.type == "cuda":
        # cuDNN's attention makes a new plan for each shape, and we have thousands of shapes.
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        if getattr(config, "attn_logit_softcapping", None):
            hf_model.set_attn_implementation("eager")  # The default one leaves the soft cap out.
        vocab_size = hf_model.get_output_embeddings().out_features
        info = BaseModelInfo(name, config.model_type, vocab_size, context_length(config))
        check = ModelCheck(hf_model, vocab_size, info.context_length)
        vision_or_reason = _load_vision(hf_model, name) if with_vision else None
        model = model_class(hf_model, info)
        _choose_path(model, check)
    except Exception as error:  # A model with an unexpected structure can fail in any way.
        raise UserError(
            f"base model {name!r} ({config.model_type}) is not supported: {error}"
        ) from error
    if isinstance(vision_or_reason, str):
        logger.warning("%s is served as a text model, because %s.", name, vision_or_reason)
        model.why_no_images = vision_or_reason
    else:
        model.vision = vision_or_reason
    if model.device.type == "cpu":
        keep_freed_memory()
        release_threads()
    return model


def drop_vision_towers(hf_model: PreTrainedModel) -> None:
    """Frees all but the language model, whose layers keep their names so that checkpoints fit."""
    language_parameters = set(language_model(hf_model).parameters())
    head = hf_model.get_output_embeddings()
    for name, child in list(hf_model.base_model.named_children()):
        if language_parameters.isdisjoint(child.parameters()) and child is not head:
            setattr(hf_model.base_model, name, None)


def _choose_path(model: TorchModel, check: ModelCheck) -> None:
    """Sets the model up for the fast path if that passes its check, or for the fallback path."""
    # A config that does not list its layers' types may still give all of them a sliding window.
    layer_types = set(getattr(model.config, "layer_types", None) or ["sliding_attention"])
    original_attention = attention_implementation(model.config)
    try:
        other_types = layer_types - {"full_attention", "sliding_attention"}
        if other_types:
            raise UserError(f"it has {min(other_types)} layers")
        model.decoder.set_attn_implementation(IMPLEMENTATION)
        options = check.check_fast_path(model)
    except Exception as reason:
        if attention_implementation(model.config) != original_attention:
            model.decoder.set_attn_implementation(original_attention)
        _set_up_fallback_path(model, check, layer_types, reason)
        return
    model.kernels.enable(model.shapes())
    fuse(model, options)
    if "sliding_attention" in layer_types and not any(layer.window for layer in options.values()):
        _limit_context_to_window(model)


def _set_up_fallback_path(
    model: TorchModel, check: ModelCheck, layer_types: set[str], reason: Exception
) -> None:
    """Checks the fallback path, and logs what it costs. `reason` is why the fast path failed."""
    name = model.info.name
    check.check_fallback_path(model)
    model.kernels.enable(model.shapes())
    logger.warning(
        "%s takes the fallback path, which is slower and shares no prefixes, because %s.",
        name,
        reason,
    )
    try:
        check.check_joined_caches(model)
    except Exception as error:
        logger.warning(
            "%s samples one prompt at a time, because its caches cannot be joined: %s.", name, error
        )
    if (
        "linear_attention" in layer_types
        and model.device.type == "cuda"
        and not importlib.util.find_spec("fla")
    ):
        logger.warning(
            "Install flash-linear-attention and causal-conv1d to make its linear attention faster."
        )


def _limit_context_to_window(model: TorchModel) -> None:
    """Handles a model that applies its sliding window only in a mask, which we never build.

    Leaving the mask out changes nothing for a sequence that fits in the window.
    """
    window = getattr(model.config, "sliding_window", None)
    if window and window < model.info.context_length:
        logger.warning(
            "The context of %s is limited to its sliding window of %d tokens.",
            model.info.name,
            window,
        )
        model.info = dataclasses.replace(model.info, context_length=window)


def _load_vision(hf_model: PreTrainedModel, name: str) -> Vision | str:
    """Returns the model's checked `Vision`, or the reason why images cannot be served."""
    try:
        processor = ImageProcessor(name, hf_model)
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        return f"its image processor cannot be loaded ({summary})"
    try:
        check_vision(hf_model, processor)
    except Exception as error:
        return f"it failed the check of images ({error})"
    return Vision(hf_model, processor)
