"""Tells base models apart by a sample of the values in their safetensors files.

A fingerprint is three digests joined by hyphens: of the sample as it is, rounded to bfloat16, and
rounded to float16. The first is left empty for a model that has only 16 bits of precision. A copy
in another dtype is therefore still the same model, while two float32 models must agree in every
bit. Neither the tensors' names nor their division into files plays a part.

Checkpoints store fingerprints, so the sample and the digests must never change.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import huggingface_hub
import ml_dtypes
import numpy as np

from tinsmith.core.training import Array
from tinsmith.formats.checksums import read_header

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"

_FLOAT_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
_PRECISIONS = (np.float32, ml_dtypes.bfloat16, np.float16)
# Some releases of `transformers` save these tensors and others drop them. None is ever loaded.
_NOT_WEIGHTS = re.compile(
    r"(^mtp\.|\.(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias)$)"
)

# A tensor with up to this many values is read in full. A larger one is sampled in windows.
_MAX_SIZE_READ_IN_FULL = 2**15
_WINDOW_SIZE = 512
_TENSOR_VALUES_PER_WINDOW = 2**20
_MAX_WINDOWS_PER_TENSOR = 8
# A model counts as 16-bit if this fraction of its sample is exact in 16 bits. It is less than 1,
# because a bfloat16 model may keep a few tensors in float32.
_MIN_16_BIT_FRACTION = 0.9


def fingerprint_of(base_model: str) -> str | None:
    """Returns the fingerprint of a folder or a Hub model, or None if its weights cannot be read.

    It downloads nothing, and reads only a few kilobytes of each tensor.
    """
    try:
        files = local_weight_files(base_model)
        return _digest_samples(sample for file in files for sample in _sample_file(file))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # Loading the model will say what is wrong.


def is_same_model(one: str, other: str) -> bool:
    """Returns whether two fingerprints are of the same weights, up to rounding to 16 bits."""
    exact, *rounded = one.split("-")
    other_exact, *other_rounded = other.split("-")
    if exact and other_exact:
        return exact == other_exact
    return any(
        digest == other_digest for digest, other_digest in zip(rounded, other_rounded, strict=False)
    )


def are_different_models(one: str | None, other: str | None) -> bool:
    """Returns whether both fingerprints are known, and are of different weights."""
    return one is not None and other is not None and not is_same_model(one, other)


def local_weight_files(base_model: str) -> list[Path]:
    """Returns the safetensors files of a folder or a cached Hub model, or raises `OSError`."""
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


def _digest_samples(samples: Iterable[Array]) -> str:
    """Returns the fingerprint of a model, given a sample of each of its tensors."""
    # These are sets, so that it makes no difference whether a tied tensor is stored once or twice.
    digests_by_precision: list[set[bytes]] = [set() for _ in _PRECISIONS]
    total_count = 0
    count_in_16_bits = 0
    for sample in samples:
        with np.errstate(over="ignore", invalid="ignore"):
            roundings = [sample.astype(precision).astype("<f4") for precision in _PRECISIONS]
        for digests, values in zip(digests_by_precision, roundings, strict=True):
            digests.add(hashlib.sha256(values.data).digest())
        exact, bfloat16, float16 = roundings
        total_count += len(exact)
        count_in_16_bits += int(np.count_nonzero((exact == bfloat16) | (exact == float16)))
    parts = []
    for digests in digests_by_precision:
        parts.append(hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16])
    if count_in_16_bits >= _MIN_16_BIT_FRACTION * total_count:
        parts[0] = ""
    return "-".join(parts)


def _sample_file(file: Path) -> Iterator[Array]:
    """Yields a sample of each tensor in the file. A quantised tensor is sampled as bytes."""
    with file.open("rb", buffering=0) as stream:
        header = json.loads(read_header(stream))
        data_start = stream.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            if end > start and not _NOT_WEIGHTS.search(name):
                dtype = np.dtype(_FLOAT_DTYPES.get(entry["dtype"], np.uint8))
                size = (end - start) // dtype.itemsize
                yield _sample_tensor(stream, data_start + start, size, dtype)


def _sample_tensor(stream: BinaryIO, offset: int, size: int, dtype: np.dtype[np.generic]) -> Array:
    """Reads evenly spaced windows of a tensor of `size` values. The last ends where it does."""
    window_size = size if size <= _MAX_SIZE_READ_IN_FULL else _WINDOW_SIZE
    window_count = min(math.ceil(size / _TENSOR_VALUES_PER_WINDOW), _MAX_WINDOWS_PER_TENSOR)
    windows = []
    for number in range(1, window_count + 1):
        start = size * number // window_count - window_size
        position = offset + start * dtype.itemsize
        windows.append(os.pread(stream.fileno(), window_size * dtype.itemsize, position))
    return np.frombuffer(b"".join(windows), dtype, window_size * window_count).astype(np.float32)
