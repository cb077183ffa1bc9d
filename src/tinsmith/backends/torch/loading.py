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
    context_length,
    published_quantization,
    translate_load_errors,
)
from tinsmith.backends.torch.attention.interface import IMPLEMENTATION
from tinsmith.backends.torch.device import (
    choose_device,
    choose_dtype,
    device_guard,
    release_threads,
)
from tinsmith.backends.torch.image_processing import ImageProcessor
from tinsmith.backends.torch.internals import attention_implementation
from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.lora.targets import find_targets
from tinsmith.backends.torch.meta_model import (
    auto_class,
    build_meta_model,
    drop_vision_towers,
    read_config,
)
from tinsmith.backends.torch.model import (
    TorchModel,
    is_vision_model,
    language_modules,
)
from tinsmith.backends.torch.quantization.loading import read_weights
from tinsmith.backends.torch.quantization.modules import dequantize_model, quantized_weights
from tinsmith.backends.torch.quantization.plan import is_four_bit
from tinsmith.backends.torch.quantization.weight import QuantizedWeight
from tinsmith.backends.torch.self_check.fused_modules import fuse
from tinsmith.backends.torch.self_check.model import ModelCheck, check_vision
from tinsmith.backends.torch.vision import Vision
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.weights import BaseModelInfo, canonical_name

logger = logging.getLogger(__name__)

# `transformers` patches its classes while it loads a model. Two loads at once leave them patched.
construction_lock = threading.RLock()


def load_model(
    name: str,
    device: str = "auto",
    dtype: str = "auto",
    *,
    quantization: str | None = None,
    language_model_only: bool = False,
) -> TorchModel:
    """Loads and checks a model, given its Hub name or its folder."""
    torch_device = choose_device(device)
    torch_dtype = choose_dtype(dtype, torch_device)
    name = canonical_name(name)
    dtype_name = str(torch_dtype).removeprefix("torch.")
    with construction_lock, translate_load_errors(name):
        config = read_config(name)
    in_four_bits = is_four_bit(config, quantization)
    precision = f"4 bits, to compute in {dtype_name}" if in_four_bits else dtype_name
    logger.info("Loading %s on %s in %s", name, torch_device, precision)
    has_vision = is_vision_model(config)
    with_vision = has_vision and not language_model_only
    hf_model: Any
    is_rounded = False
    with construction_lock, device_guard(torch_device):
        if in_four_bits or published_quantization(config):
            with translate_load_errors(name):
                hf_model = build_meta_model(name, torch_dtype, with_vision=with_vision)
                is_rounded = read_weights(hf_model, name, torch_device, quantization)
        else:
            hf_model = load_pretrained(name, torch_dtype)
            if has_vision and language_model_only:
                drop_vision_towers(hf_model)
        model = wrap_model(hf_model.to(torch_device), name, with_vision=with_vision)
    if is_rounded:
        model.info = dataclasses.replace(model.info, quantization=quantization)
    if has_vision and language_model_only:
        model.why_no_images = "the server was started with --language-model-only"
    return model


def load_pretrained(name: str, dtype: Any, *, rounded_to_nf4: bool = False) -> PreTrainedModel:
    """Returns the whole `transformers` model on the CPU, with every weight as a plain tensor.

    With `rounded_to_nf4`, the weights have the values that `--quantization nf4` gives them. It
    never runs a pickle or remote code.
    """
    with construction_lock, translate_load_errors(name):
        config = read_config(name)
        if rounded_to_nf4 or published_quantization(config):
            hf_model = build_meta_model(name, dtype, with_vision=True)
            read_weights(hf_model, name, torch.device("cpu"), "nf4" if rounded_to_nf4 else "none")
            dequantize_model(hf_model)
            return hf_model
        hf_model, loading_info = auto_class(config).from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if loading_info["missing_keys"]:
            raise ValueError(f"its files lack the tensor {min(loading_info['missing_keys'])!r}")
        for key in sorted(loading_info["unexpected_keys"]):
            if ".weight_scale" in key:  # Its weight would be used without it.
                raise ValueError(
                    f"its files have scales, such as {key!r}, but its config names no "
                    "quantisation. Use the model that it was made from"
                )
    return hf_model  # type: ignore[no-any-return]


def read_metadata(name: str) -> ModelMetadata:
    """Returns what is needed to lay out an adapter, from the config alone and with no weights."""
    with construction_lock, translate_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            hf_model = auto_class(config).from_config(config, trust_remote_code=False)
    modules, head = language_modules(hf_model)
    originals = ParameterSwapper(modules).originals
    shapes = {name: tuple(tensor.shape) for name, tensor in originals.items()}
    return ModelMetadata(find_targets(modules, head), shapes, head.in_features, frozenset())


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
        in_four_bits = any(quantized_weights(module) for module in hf_model.modules())
        info = BaseModelInfo(
            name, config.model_type, vocab_size, context_length(config), is_four_bit=in_four_bits
        )
        check = ModelCheck(hf_model, vocab_size, info.context_length)
        vision_or_reason = _load_vision(hf_model, name) if with_vision else None
        model = model_class(hf_model, info)
        _choose_path(model, check)
        if model.device.type == "cuda":
            _enable_four_bit_kernel(model)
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


def _enable_four_bit_kernel(model: TorchModel) -> None:
    """Turns on bitsandbytes' fused product if it passes its check, on the merged matrices too."""
    matrices = {
        linear: linear.weight
        for linear in (*model.linears.values(), *model.linear_groups(fused=True))
        if isinstance(linear.weight, QuantizedWeight) and linear.weight.has_whole_blocks
    }
    if matrices and model.kernels.can_multiply(matrices.values()):
        for linear in matrices:
            linear.use_kernel = True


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
