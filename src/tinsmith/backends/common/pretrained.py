"""Finds a pretrained model's files and reads what its configs say, with no framework."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseModelInfo

_UNBOUNDED_CONTEXT = 2**15  # for a model that has no positions, and so states no limit


@contextlib.contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Turns whatever is wrong with a model's files into a `UserError`."""
    if name.startswith(("/", ".", "~")) and not Path(name, "config.json").is_file():
        raise UserError(f"cannot load base model {name!r}: it is not a folder with a config.json")
    try:
        yield
    except (
        OSError,
        ValueError,
        RuntimeError,
        ImportError,
        SafetensorError,
        StrictDataclassError,
    ) as error:
        raise UserError(f"cannot load base model {name!r}: {error}") from error
    except (
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
    ) as error:  # from a value that nothing checks
        cause = f"{type(error).__name__}: {error}"
        raise UserError(
            f"cannot load base model {name!r}: check the values in its JSON files ({cause})"
        ) from error


def check_quantisation(config: Any, known: Collection[str] = ()) -> str | None:
    """The method, if there is one. Raises `ValueError` unless it is `known`."""
    method: str | None = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if method and method not in known:
        raise ValueError(f"it is quantised with {method}. Use the model that it was made from")
    return method


def read_model_info(name: str, known_quantisations: Collection[str] = ()) -> BaseModelInfo:
    """Returns what a model's config says of it. No weights are read or downloaded."""
    with translate_load_errors(name):
        whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        check_quantisation(whole, known_quantisations)
        config = whole.get_text_config()
        return BaseModelInfo(name, config.model_type, config.vocab_size, context_length(config))


def context_length(config: Any) -> int:
    """Returns the most tokens that a language model with this config can take."""
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length LongRoPE rescales a whole batch, so one sequence would change its neighbours.
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    stated = getattr(config, "max_position_embeddings", None) or getattr(
        config, "max_seq_len", None
    )
    return int(stated) if stated and stated > 0 else _UNBOUNDED_CONTEXT


def eos_tokens(*configs: Any) -> frozenset[int]:
    tokens: set[int] = set()
    for config in configs:
        found = getattr(config, "eos_token_id", None)
        ids = [] if found is None else found if isinstance(found, list | tuple) else [found]
        if not all(isinstance(each, int) for each in ids):  # no sample would ever end at it
            raise UserError(
                f"the model's eos_token_id must be a whole number or a list of them, not {found!r}"
            )
        tokens.update(ids)
    return frozenset(tokens)


def optional_file(name: str, file: str) -> str | None:
    """Its path here, after a download if the model is on the Hub."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def weight_files(name: str) -> list[str]:
    if single := optional_file(name, SAFE_WEIGHTS_NAME):
        return [single]
    if not (index := optional_file(name, SAFE_WEIGHTS_INDEX_NAME)):
        raise OSError(f"it has no file named {SAFE_WEIGHTS_NAME} or {SAFE_WEIGHTS_INDEX_NAME}")
    try:
        parts = sorted(set(map(str, json.loads(Path(index).read_bytes())["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"its file {SAFE_WEIGHTS_INDEX_NAME} is not JSON with a weight_map ({error!r})"
        ) from None
    paths = []
    for part in parts:
        if not (path := optional_file(name, part)):
            raise OSError(f"it lacks the file {part}, which {SAFE_WEIGHTS_INDEX_NAME} names")
        paths.append(path)
    return paths
