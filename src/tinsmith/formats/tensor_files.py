"""Safetensors files, read and written one tensor at a time."""

import contextlib
import functools
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.formats import checksums

_FLOATS = ("F64", "F32", "F16", "BF16")


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "LazyTensor":
        return cls(array.shape, lambda: array)


def write_tensors(
    file: Path, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes fp32, with a checksum. The library's own writer needs every tensor in memory at once."""
    entries: dict[str, object] = {
        "__metadata__": {checksums.KEY: checksums.PLACEHOLDER, "format": "pt", **(metadata or {})}
    }
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + 4 * math.prod(tensor.shape)
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    with file.open("wb") as out:
        out.write(header)
        crc = zlib.crc32(header)
        for tensor in tensors.values():
            data = np.ascontiguousarray(tensor.load(), "<f4").reshape(tensor.shape).data
            out.write(data)
            crc = zlib.crc32(data, crc)
        out.seek(header.index(checksums.PLACEHOLDER.encode(), 8))
        out.write(checksums.format_crc(crc).encode())


def read_metadata(file: Path) -> dict[str, str]:
    with _reading(file), safe_open(file, "numpy", backend="pread") as opened:
        return opened.metadata() or {}


@contextlib.contextmanager
def open_tensors(file: Path) -> Iterator[dict[str, LazyTensor]]:
    """Each loads as fp32, until the context ends."""

    def load(name: str) -> Array:
        if (dtype := opened.get_slice(name).get_dtype()) not in _FLOATS:
            raise UserError(
                f"{file.name}: {name!r} is of type {dtype}, not one of {', '.join(_FLOATS)}"
            )
        with _reading(file), np.errstate(over="ignore"):
            array: Array = opened.get_tensor(name).astype(np.float32, copy=False)
        return array

    with _reading(file):
        opened = safe_open(
            file, "numpy", backend="pread"
        )  # a mapped file would count as a second copy
    with opened:
        names = opened.keys()
        yield {
            name: LazyTensor(
                tuple(opened.get_slice(name).get_shape()), functools.partial(load, name)
            )
            for name in names
        }


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = (
            str(error).replace(f": {file}", "").replace(str(file), file.name)
        )  # a client is shown no path
        raise checksums.DamagedError(f"{file.name} cannot be read: {reason}") from error
