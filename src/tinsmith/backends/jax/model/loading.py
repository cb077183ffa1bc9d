"""Reads parts of a model's tensors from its safetensors files, so that no device is sent more than its shard."""

from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from tinsmith.backends.common.pretrained import weight_files
from tinsmith.backends.jax.model.decoder import EMBEDDING, HEAD
from tinsmith.core.training import Array

_FLOATS = ("F64", "F32", "F16", "BF16")
_HALVES = ("gate_proj", "up_proj")


class _Stored(NamedTuple):
    file: str
    key: str
    shape: tuple[int, ...]
    dtype: str


class Files:
    """Raises `ValueError` or `OSError` for files that do not fit the model."""

    def __init__(self, name: str, *, tied: bool) -> None:
        self._stored: dict[str, _Stored] = {}
        for path in weight_files(name):
            try:
                opened = safe_open(path, "numpy")
            except SafetensorError as error:
                raise ValueError(
                    f"{path} is damaged or incomplete, so fetch it again ({error})"
                ) from error
            with opened as file:
                for key in file.offset_keys():
                    found = file.get_slice(key)
                    full = key if key.startswith(("model.", "lm_head.")) else f"model.{key}"
                    self._stored[full] = _Stored(
                        path, key, tuple(found.get_shape()), found.get_dtype()
                    )
        if (
            tied
            and (head := self._stored.get(HEAD))
            and self._stored.setdefault(EMBEDDING, head) is not head
        ):
            for start in range(0, head.shape[0], 4096):
                rows = (slice(start, min(start + 4096, head.shape[0])),)
                if not np.array_equal(
                    self._part(EMBEDDING, head.shape, rows), self._part(HEAD, head.shape, rows)
                ):
                    raise ValueError(
                        f"its config ties {HEAD!r} to the embedding, but its files differ"
                    )

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Array:
        """`index` cuts the tensor as the devices hold it, in `shape`. Files may have a tensor for each expert."""
        index = tuple(
            slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True)
        )
        if len(shape) < 3 or (len(shape) == 3 and name in self._stored):
            return self._part(name, shape, index)
        stack, experts = name.rpartition(".")[0], range(index[0].start, index[0].stop)
        if len(shape) == 3:
            return np.stack(
                [
                    self._part(f"{stack}.{each}.down_proj.weight", shape[1:], index[1:])
                    for each in experts
                ]
            )
        if name in self._stored:
            count, _, units, width = shape
            rows = [slice(first + index[2].start, first + index[2].stop) for first in (0, units)]
            return np.stack(
                [
                    self._part(name, (count, 2 * units, width), (index[0], each, index[3]))
                    for each in rows
                ],
                1,
            )
        names = [[f"{stack}.{each}.{half}.weight" for half in _HALVES] for each in experts]
        return np.array(
            [[self._part(each, shape[2:], index[2:]) for each in pair] for pair in names]
        )

    def _part(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Array:
        if (stored := self._stored.get(name)) is None:
            raise ValueError(f"its files lack the tensor {name!r}")
        if stored.dtype not in _FLOATS:
            raise ValueError(
                f"{name!r} is quantised to {stored.dtype}. Use the model that it was made from"
            )
        if stored.shape != shape:
            raise ValueError(
                f"its files give {name!r} the shape {stored.shape}, "
                f"but its config makes that {shape}"
            )
        # Opened each time, because the pages that have been read count as ours for as long as the file is mapped.
        with safe_open(stored.file, "numpy") as file:
            part: Array = file.get_slice(stored.key)[index]
        return part
