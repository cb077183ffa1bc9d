"""Loads a base model, and picks the fastest way of running it that passes the start-up checks."""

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
from tinsmith.backends.torch.lora.targets import find_targets
from tinsmith.backends.torch.model import (
    TorchModel,
    is_vision_model,
    language_model,
    language_modules,
)
from tinsmith.backends.torch.self_check.fused_modules import fuse
from tinsmith.backends.torch.self_check.model import TextProbe, check_vision
from tinsmith.backends.torch.vision import Vision
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.weights import BaseModelInfo, canonical_name

logger = logging.getLogger(__name__)

UNPACKED_AT_LOAD = {"mxfp4": "Mxfp4Config"}

# `transformers` patches its classes while it loads, and two loads would leave them so.
construction_lock = threading.RLock()


def load_model(
    name: str, device: str = "auto", dtype: str = "auto", *, language_model_only: bool = False
) -> TorchModel:
    """`name` is a Hub name or a folder."""
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    name = canonical_name(name)
    logger.info("Loading %s on %s in %s", name, place, str(precision).removeprefix("torch."))
    with construction_lock:
        model: Any = load_pretrained(name, precision)
        sees = is_vision_model(model.config)
        if not (sees and language_model_only):
            return wrap_model(model.to(place), name, with_vision=sees)
        drop_vision_towers(model)
        base = wrap_model(model.to(place), name)
    base.why_no_images = "the server was started with --language-model-only"
    return base


def load_pretrained(name: str, dtype: Any) -> PreTrainedModel:
    """The `transformers` model, whole and on the CPU. Neither a pickle nor a model's own code is ever run."""
    options: dict[str, Any] = {
        "use_safetensors": True,
        "trust_remote_code": False,
        "output_loading_info": True,
    }
    with construction_lock, translate_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if method := check_quantisation(config, known=UNPACKED_AT_LOAD):
            options["quantization_config"] = getattr(transformers, UNPACKED_AT_LOAD[method])(
                dequantize=True
            )
        model, report = auto_class(config).from_pretrained(name, dtype=dtype, **options)
        if report["missing_keys"]:
            raise ValueError(f"its files lack the tensor {min(report['missing_keys'])!r}")
    for parameter in model.parameters() if method else ():
        parameter.data = parameter.data.to(
            model.get_input_embeddings().weight.dtype
        )  # unpacking gives bfloat16
    return model  # type: ignore[no-any-return]


def auto_class(config: Any) -> Any:
    sees = (
        is_vision_model(config)
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def wrap_model(
    model: PreTrainedModel,
    name: str,
    *,
    with_vision: bool = False,
    model_class: type[TorchModel] = TorchModel,
) -> TorchModel:
    """Takes over a loaded model, with its image processor if it `sees`. Raises `UserError` if we cannot run it."""
    config = model.config.get_text_config()
    if model.device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(
            False
        )  # it plans anew for each shape, and ours come in thousands
    try:
        if getattr(config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the default leaves the cap out
        vocabulary = model.get_output_embeddings().out_features
        info = BaseModelInfo(name, config.model_type, vocabulary, context_length(config))
        probe = TextProbe(model, vocabulary, info.context_length)
        vision = _open_vision(model, name) if with_vision else None
        base = model_class(model, info)
        _choose_path(base, probe)
    except (
        Exception
    ) as error:  # a model that is built in a way we did not expect can fail in any way
        raise UserError(
            f"base model {name!r} ({config.model_type}) is not supported: {error}"
        ) from error
    if isinstance(vision, str):
        logger.warning("%s is served as a text model, because %s.", name, vision)
        base.why_no_images = vision
    else:
        base.vision = vision
    if base.device.type == "cpu":
        keep_freed_memory()
        release_threads()
    return base


def _choose_path(base: TorchModel, probe: TextProbe) -> None:
    config, name = base.config, base.info.name
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    own_attention = config._attn_implementation
    try:
        if other := kinds - {"full_attention", "sliding_attention"}:
            raise UserError(f"it has {min(other)} layers")
        base.decoder.set_attn_implementation(IMPLEMENTATION)
        options = probe.check_fast_path(base)
    except Exception as reason:
        if config._attn_implementation != own_attention:
            base.decoder.set_attn_implementation(own_attention)
        probe.check_general_path(base)
        base.kernels.enable(base.shapes())
        logger.warning(
            "%s takes the general path, which is slower and shares no prefixes, because %s.",
            name,
            reason,
        )
        try:
            probe.check_joining(base)
        except Exception as error:
            logger.warning(
                "%s samples one prompt at a time, because its caches cannot be joined: %s.",
                name,
                error,
            )
        if (
            "linear_attention" in kinds
            and base.device.type == "cuda"
            and not importlib.util.find_spec("fla")
        ):
            logger.warning(
                "Install flash-linear-attention and causal-conv1d to make its linear attention "
                "faster."
            )
        return
    base.kernels.enable(base.shapes())
    fuse(base, options)
    # Some models apply their window only in a mask, which we never build. Within the window, that changes nothing.
    window = getattr(config, "sliding_window", None)
    windowed = any(each.window for each in options.values())
    if (
        window
        and "sliding_attention" in kinds
        and not windowed
        and window < base.info.context_length
    ):
        logger.warning(
            "The context of %s is limited to its sliding window of %d tokens.", name, window
        )
        base.info = dataclasses.replace(base.info, context_length=window)


def _open_vision(model: PreTrainedModel, name: str) -> Vision | str:
    """Or the reason why images cannot be served."""
    try:
        processor = ImageProcessor(name, model)
    except Exception as error:
        return f"its image processor cannot be loaded ({str(error).strip().partition(chr(10))[0]})"
    try:
        check_vision(model, processor)
    except Exception as error:
        return f"it failed the check of images ({error})"
    return Vision(model, processor)


def drop_vision_towers(model: PreTrainedModel) -> None:
    """Frees all but the language model, whose layers keep their names, so that checkpoints fit either way."""
    kept = set(language_model(model).parameters())
    for name, child in list(model.base_model.named_children()):
        if kept.isdisjoint(child.parameters()) and child is not model.get_output_embeddings():
            setattr(model.base_model, name, None)


def read_metadata(name: str) -> ModelMetadata:
    """Returns what is needed to lay out an adapter. No weights are read or downloaded."""
    with construction_lock, translate_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            model = auto_class(config).from_config(config, trust_remote_code=False)
    modules, head = language_modules(model)
    return ModelMetadata(find_targets(modules, head), {}, head.in_features, frozenset())
