"""Checks that an adapter from another trainer was made with the base model's vocabulary.

People often add a pad token and resize the embeddings, which PEFT then saves whole beside the
adapter. Padding is never attended to, so such an adapter works without that token. One that was
trained on other new tokens does not.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.training import Array
from tinsmith.formats import model_files
from tinsmith.formats.fingerprint import local_weight_files
from tinsmith.formats.rounding import equal_up_to_rounding

# What models call their input embeddings.
_EMBEDDINGS = ("embed_tokens", "embed_in", "embeddings", "word_embeddings", "wte")
# Unsloth adds a pad token, which stays in the vocabulary if the user then pads with another.
_PAD = re.compile(r"(?<![a-z])pad", re.IGNORECASE)


def is_embedding(module: str) -> bool:
    return module.rpartition(".")[2] in _EMBEDDINGS


def is_resized_copy(name: str, values: Array, base_model: str) -> bool:
    """Returns whether an embedding's or a head's tensor has the base's values in their common rows.

    It is assumed to if the base model's files are not on this machine, as before their download.
    """
    with contextlib.ExitStack() as stack:
        try:
            files = local_weight_files(base_model)
            readers = [stack.enter_context(safe_open(file, "numpy")) for file in files]
        except OSError:
            return True
        readers_by_key = {key: reader for reader in readers for key in reader.offset_keys()}
        # A model's files may have other prefixes than the loaded model, and lack a tied head.
        keys = [key for key in readers_by_key if key.split(".")[-2:] == name.split(".")[-2:]]
        keys = keys or [key for key in readers_by_key if is_embedding(key.removesuffix(".weight"))]
        return any(_has_same_rows(readers_by_key[key].get_slice(key), values) for key in keys)


def check_added_tokens(folder: Path, tokenizer: Tokenizer) -> None:
    """Raises `UserError` if the folder's tokenizer has a token that the base model's would split.

    Pad tokens pass. So does a reserved token under another name, unless the chat template has it.
    """
    saved = model_files.read_saved_tokenizer(folder)
    for token, text in saved.added_tokens.items():
        is_padding = text == saved.pad_token or _PAD.search(text)
        own = tokenizer.added_tokens.get(token)
        if is_padding or (own and own.text == text) or (own and text not in saved.template):
            continue
        if tokenizer.encode(text) != [token]:
            raise UserError(
                f"its tokenizer has {text!r:.80} as token {token}, and the base model's does not, "
                "so the adapter would see other tokens than it was trained on. Merge it with PEFT, "
                "and use the result as the model"
            )


def _has_same_rows(stored: Any, values: Array) -> bool:
    """Compares a slice from `safe_open` with an array, in the rows that both have."""
    shape = tuple(stored.get_shape())
    if len(shape) != values.ndim or shape[1:] != values.shape[1:]:
        return False
    common = values[: shape[0]]

    def read_rows(rows: slice) -> Array:
        array: Array = stored[rows.start : min(rows.stop, len(common))].astype(np.float32)
        return array

    return equal_up_to_rounding(read_rows, "float32", common)
