"""Finds a pretrained Hugging Face model's files and reads its configs, with no framework."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseModelInfo

BITSANDBYTES_4BIT = "bitsandbytes (4-bit)"
BITSANDBYTES_8BIT = "bitsandbytes (8-bit)"
# The formats that are dequantised as they are read, and that vLLM reads too.
DEQUANTISED_AT_LOAD = ("fp8", "mxfp4")
READABLE_QUANTIZATIONS = (*DEQUANTISED_AT_LOAD, BITSANDBYTES_4BIT, BITSANDBYTES_8BIT)

_UNBOUNDED_CONTEXT = 2**15  # for a model that has no positions, and so states no limit

# Loading raises these with a message that explains the problem.
_EXPLAINED_ERRORS = (
    OSError,
    ValueError,
    RuntimeError,
    ImportError,
    SafetensorError,
    StrictDataclassError,
)
# Loading raises these when it uses a bad value that nothing has checked.
_UNCHECKED_VALUE_ERRORS = (TypeError, LookupError, AttributeError, ArithmeticError, re.error)


@contextlib.contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Turns whatever is wrong with the files of the model `name` into a `UserError`."""
    if _is_gguf(name):
        raise UserError(
            f"cannot load base model {name!r}: it is in GGUF. "
            "Use the model that it was made from, which quantization nf4 holds in 4 bits"
        )
    if name.startswith(("/", ".", "~")) and not Path(name, "config.json").is_file():
        raise UserError(f"cannot load base model {name!r}: it is not a folder with a config.json")
    try:
        yield
    except _EXPLAINED_ERRORS as error:
        raise UserError(f"cannot load base model {name!r}: {error}") from error
    except _UNCHECKED_VALUE_ERRORS as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(
            f"cannot load base model {name!r}: check the values in its JSON files ({cause})"
        ) from error


def _is_gguf(name: str) -> bool:
    """Returns whether a folder has only GGUF weights, or another name is that of a GGUF model."""
    folder = Path(name)
    if os.path.isdir(folder):
        return any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors"))
    # As in `model.gguf`, `owner/model-GGUF` and `owner/model-GGUF:Q4_K_M`.
    return bool(re.search(r"[._-]gguf(:[^/]*)?$", name, re.IGNORECASE))


def quantization_config(config: Any) -> Mapping[str, Any]:
    """Returns what a model's config says of how its files are quantised, which may be nothing."""
    for section in (config, config.get_text_config()):
        settings: Mapping[str, Any] | None = getattr(section, "quantization_config", None)
        if settings:
            return settings
    return {}


def published_quantization(config: Any) -> str | None:
    """Returns the name of the format in which a model's files are quantised, if they are."""
    settings = quantization_config(config)
    if not settings:
        return None
    if settings.get("load_in_4bit"):
        return BITSANDBYTES_4BIT
    if settings.get("load_in_8bit"):
        return BITSANDBYTES_8BIT
    method = settings.get("quant_method")
    if method == "fbgemm_fp8" or (method == "compressed-tensors" and _is_plain_fp8(settings)):
        return "fp8"
    if method == "compressed-tensors":
        return f"compressed-tensors ({settings.get('format')})"
    # MLX's configs name no method.
    return str(method or ("MLX" if "group_size" in settings else "an unnamed method"))


def _is_plain_fp8(settings: Mapping[str, Any]) -> bool:
    """Returns whether a compressed-tensors model has FP8 weights, neither sparse nor rotated."""
    groups = (settings.get("config_groups") or {}).values()
    schemes = [group.get("weights") or {} for group in groups]
    types = {(scheme.get("type"), scheme.get("num_bits")) for scheme in schemes}
    is_dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
    return types == {("float", 8)} and is_dense and not settings.get("transform_config")


def check_quantisation(config: Any, supported: Collection[str] = ()) -> None:
    """Raises `ValueError` if a model's files are quantised in a format that is not supported."""
    method = published_quantization(config)
    if method is None or method in supported:
        return
    remedy = "Use the model that it was made from"
    if method in READABLE_QUANTIZATIONS:
        remedy += ", or the torch backend with its built-in sampler"
    else:
        remedy += ", which quantization nf4 holds in 4 bits"
    raise ValueError(f"it is quantised with {method}. {remedy}")


def read_model_info(name: str, supported_quantisations: Collection[str] = ()) -> BaseModelInfo:
    """Returns what a model's config says of it. No weights are read or downloaded."""
    with translate_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        check_quantisation(config, supported_quantisations)
        text_config = config.get_text_config()
        return BaseModelInfo(
            name, text_config.model_type, text_config.vocab_size, context_length(text_config)
        )


def context_length(config: Any) -> int:
    """Returns the most tokens that a language model with this config can take."""
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length, LongRoPE rescales the whole batch, so one sequence would change the
    # results of its neighbours.
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    length = getattr(config, "max_position_embeddings", None)
    length = length or getattr(config, "max_seq_len", None)
    return int(length) if length and length > 0 else _UNBOUNDED_CONTEXT


def eos_tokens(*configs: Any) -> frozenset[int]:
    """Returns every `eos_token_id` in the configs, any of which may be None."""
    tokens: set[int] = set()
    for config in configs:
        value = getattr(config, "eos_token_id", None)
        if value is None:
            continue
        token_ids = value if isinstance(value, list | tuple) else [value]
        # No sample would ever stop at an id that is written as text.
        if not all(isinstance(token_id, int) for token_id in token_ids):
            raise UserError(
                f"the model's eos_token_id must be a whole number or a list of them, not {value!r}"
            )
        tokens.update(token_ids)
    return frozenset(tokens)


def optional_file(name: str, file: str) -> str | None:
    """Returns the local path of a model's file, after any download, or None if it has none."""
    # Without this private flag, a missing file raises the same `OSError` as a failed download.
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def weight_files(name: str) -> list[str]:
    """Returns the local paths of a model's safetensors files. Raises `OSError` or `ValueError`."""
    single_file = optional_file(name, SAFE_WEIGHTS_NAME)
    if single_file:
        return [single_file]
    index_file = optional_file(name, SAFE_WEIGHTS_INDEX_NAME)
    if not index_file:
        raise OSError(f"it has no file named {SAFE_WEIGHTS_NAME} or {SAFE_WEIGHTS_INDEX_NAME}")
    try:
        weight_map = json.loads(Path(index_file).read_bytes())["weight_map"]
        file_names = sorted({str(file_name) for file_name in weight_map.values()})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"its file {SAFE_WEIGHTS_INDEX_NAME} is not JSON with a weight_map ({error!r})"
        ) from None
    paths = []
    for file_name in file_names:
        path = optional_file(name, file_name)
        if not path:
            raise OSError(f"it lacks the file {file_name}, which {SAFE_WEIGHTS_INDEX_NAME} names")
        paths.append(path)
    return paths
