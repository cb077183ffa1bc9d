"""Tells base models apart by a sample of the values in their safetensors files, without loading them.

A fingerprint is three digests joined by hyphens: of the sample as it is, rounded to bfloat16, and rounded to float16.
The first is left empty for a model that has only 16 bits of precision. So a copy in another dtype is still the same
model, while two float32 models must agree in every bit. Neither names nor the split into files play a part.

Checkpoints store fingerprints, so the sample and the digests must never change.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import huggingface_hub
import ml_dtypes
import numpy as np

from tinsmith.core.training import Array
from tinsmith.formats.checksums import read_header

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
_PRECISIONS = (np.float32, ml_dtypes.bfloat16, np.float16)
# What some releases of `transformers` save and others drop. None of it is loaded.
_NOT_WEIGHTS = re.compile(
    r"(^mtp\.|\.(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias)$)"
)

_WHOLE_UP_TO = 2**15  # values in a tensor
_WINDOW = 512  # values that are read in one place
_VALUES_PER_WINDOW = 2**20
_MAX_WINDOWS = 8  # in one tensor
_SHARE_IN_16_BITS = 0.9  # and not all, because a bfloat16 model may keep a few tensors in float32


def fingerprint_of(base_model: str) -> str | None:
    """Returns the fingerprint of a folder or of a Hub model, or None if its weights cannot be read on this machine.

    It downloads nothing, and reads a few kilobytes of each tensor.
    """
    # Sets, so that it makes no difference whether a tied tensor is stored once or twice.
    tensor_digests: list[set[bytes]] = [set() for _ in _PRECISIONS]
    sampled = 0
    in_16_bits = 0
    try:
        for file in local_weight_files(base_model):
            for sample in _samples(file):
                with np.errstate(over="ignore", invalid="ignore"):
                    exact, bfloat16, float16 = (
                        sample.astype(kind).astype("<f4") for kind in _PRECISIONS
                    )
                for digests, values in zip(tensor_digests, (exact, bfloat16, float16), strict=True):
                    digests.add(hashlib.sha256(values.data).digest())
                sampled += len(exact)
                in_16_bits += int(np.count_nonzero((exact == bfloat16) | (exact == float16)))
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ):  # loading the model will say what is wrong
        return None
    parts = [
        hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16] for digests in tensor_digests
    ]
    if in_16_bits >= _SHARE_IN_16_BITS * sampled:
        parts[0] = ""
    return "-".join(parts)


def is_same_model(one: str, other: str) -> bool:
    """Says whether two fingerprints are of the same weights, but for rounding to a 16-bit type."""
    exact, *rounded = one.split("-")
    other_exact, *other_rounded = other.split("-")
    if exact and other_exact:
        return exact == other_exact
    return any(
        digest == other_digest for digest, other_digest in zip(rounded, other_rounded, strict=False)
    )


def are_different_models(one: str | None, other: str | None) -> bool:
    """Says whether both fingerprints are known, and are of different weights."""
    return one is not None and other is not None and not is_same_model(one, other)


def local_weight_files(base_model: str) -> list[Path]:
    """Returns the safetensors files of a folder, or of a Hub model in the cache."""
    folder = Path(base_model).expanduser()
    if not folder.is_dir():
        config = huggingface_hub.try_to_load_from_cache(base_model, "config.json")
        if not isinstance(config, str):
            raise FileNotFoundError(base_model)
        folder = Path(config).parent
    if (folder / _SINGLE_FILE).is_file():
        return [folder / _SINGLE_FILE]
    weight_map = json.loads((folder / _INDEX).read_bytes())["weight_map"]
    return [folder / name for name in set(weight_map.values())]


def _samples(file: Path) -> Iterator[Array]:
    """Yields some values of each tensor. Those of a quantised tensor are its bytes."""
    with file.open("rb", buffering=0) as stream:
        header = json.loads(read_header(stream))
        data_start = stream.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            if end > start and not _NOT_WEIGHTS.search(name):
                dtype = np.dtype(_FLOATS.get(entry["dtype"], np.uint8))
                yield _sample(stream, data_start + start, (end - start) // dtype.itemsize, dtype)


def _sample(stream: BinaryIO, offset: int, size: int, dtype: np.dtype[np.generic]) -> Array:
    """Reads evenly spaced windows of a tensor of `size` values. The last ends where the tensor does."""
    window = size if size <= _WHOLE_UP_TO else _WINDOW
    count = min(math.ceil(size / _VALUES_PER_WINDOW), _MAX_WINDOWS)
    starts = [size * number // count - window for number in range(1, count + 1)]
    windows = [
        os.pread(stream.fileno(), window * dtype.itemsize, offset + at * dtype.itemsize)
        for at in starts
    ]
    return np.frombuffer(b"".join(windows), dtype, window * count).astype(np.float32)
