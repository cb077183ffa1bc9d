"""Reads and writes safetensors files one tensor at a time."""

import contextlib
import functools
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (Importing it adds bfloat16 to NumPy.)
import numpy as np
from safetensors import SafetensorError, safe_open

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.formats import checksums

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
_FLOAT32_BYTES = 4


class LazyTensor(NamedTuple):
    """A tensor whose shape is known, and whose values are read or computed by each `load`."""

    shape: tuple[int, ...]
    load: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "LazyTensor":
        return cls(array.shape, lambda: array)


def write_tensors(
    file: Path, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes the tensors as fp32, with the file's checksum in its metadata.

    The writer in `safetensors` is not used, because it needs every tensor in memory at once.
    """
    header = _encode_header(tensors, metadata or {})
    with file.open("wb") as stream:
        stream.write(header)
        crc = zlib.crc32(header)
        for tensor in tensors.values():
            data = np.ascontiguousarray(tensor.load(), "<f4").reshape(tensor.shape).data
            stream.write(data)
            crc = zlib.crc32(data, crc)
        stream.seek(header.index(checksums.PLACEHOLDER.encode(), 8))
        stream.write(checksums.format_crc(crc).encode())


def _encode_header(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> bytes:
    """Returns the 8 bytes of length and the JSON with which a safetensors file begins."""
    entries: dict[str, object] = {
        "__metadata__": {checksums.KEY: checksums.PLACEHOLDER, "format": "pt", **metadata}
    }
    start = 0
    for name, tensor in tensors.items():
        end = start + _FLOAT32_BYTES * math.prod(tensor.shape)
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # This aligns the tensors to 8 bytes.
    return len(header).to_bytes(8, "little") + header


def read_metadata(file: Path) -> dict[str, str]:
    """Returns the metadata in a file's header, or raises `DamagedError` if the file is invalid."""
    with _as_damaged_error(file), safe_open(file, "numpy", backend="pread") as reader:
        return reader.metadata() or {}


@contextlib.contextmanager
def open_tensors(file: Path) -> Iterator[dict[str, LazyTensor]]:
    """Yields the file's tensors by name. Each loads as fp32, and only within the block."""
    with _as_damaged_error(file):
        # The pages of a memory-mapped file would count as a second copy of the tensors.
        reader = safe_open(file, "numpy", backend="pread")

    def load(name: str) -> Array:
        dtype = reader.get_slice(name).get_dtype()
        if dtype not in _FLOAT_DTYPES:
            raise UserError(
                f"{file.name}: {name!r} is of type {dtype}, not one of {', '.join(_FLOAT_DTYPES)}"
            )
        with _as_damaged_error(file), np.errstate(over="ignore"):
            array: Array = reader.get_tensor(name).astype(np.float32, copy=False)
        return array

    with reader:
        tensors = {}
        names = reader.keys()
        for name in names:
            shape = tuple(reader.get_slice(name).get_shape())
            tensors[name] = LazyTensor(shape, functools.partial(load, name))
        yield tensors


@contextlib.contextmanager
def _as_damaged_error(file: Path) -> Iterator[None]:
    """Turns safetensors' errors into a `DamagedError` with no path, since a client may see it."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = str(error).replace(f": {file}", "").replace(str(file), file.name)
        raise checksums.DamagedError(f"{file.name} cannot be read: {reason}") from error
