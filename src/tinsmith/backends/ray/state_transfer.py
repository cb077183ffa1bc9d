"""A tenant's state as parts of bounded size, and room for a whole one that need not fit in memory."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch

from tinsmith.backends.torch.device import free_memory
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec, ModelState, OptimizerState, Weights
from tinsmith.formats.parameter_layout import ParameterLayout, Shard

_PARCEL_BYTES = 2**26
_MEMORY_SHARE = 1 / 16  # of what is free; a larger array lies in a file


@dataclass(frozen=True)
class Outline:
    """A state without its numbers."""

    spec: ModelSpec
    steps: int | None  # None without an optimizer
    pending: bool

    @classmethod
    def of(cls, state: ModelState) -> "Outline":
        return cls(
            state.weights.spec,
            state.optimizer.steps if state.optimizer else None,
            state.gradient is not None,
        )


class Cut(NamedTuple):
    """Some rows of a worker's piece of a tensor."""

    part: str
    name: str
    rows: slice | EllipsisType


def parts_of(state: ModelState) -> dict[str, Mapping[str, Array]]:
    """Moments that have seen no step are zero, and are left out."""
    parts = {"weights": state.weights.tensors}
    if state.optimizer and state.optimizer.steps:
        parts |= {"exp_avg": state.optimizer.exp_avg, "exp_avg_sq": state.optimizer.exp_avg_sq}
    return parts if state.gradient is None else parts | {"gradient": state.gradient}


def blank(outline: Outline, layout: ParameterLayout) -> ModelState:
    """For the caller to fill."""

    def part() -> dict[str, Array]:
        return layout.arrays(_allocate(layout.size))

    optimizer = None
    if outline.steps:
        optimizer = OptimizerState(outline.steps, part(), part())
    elif outline.steps == 0:
        zeros = layout.arrays(np.broadcast_to(np.float32(0), layout.size))
        optimizer = OptimizerState(0, zeros, zeros)
    weights = Weights(outline.spec, part(), text_names=layout.text_names)
    return ModelState(weights, optimizer, part() if outline.pending else None)


def checked_copy(state: ModelState, layout: ParameterLayout) -> ModelState:
    """Reads each tensor once. Raises `UserError` unless the state fits the layout."""
    copy = blank(Outline.of(state), layout)
    for source, target in zip(parts_of(state).values(), parts_of(copy).values(), strict=True):
        for name, array in layout.validated(source):
            target[name][...] = array
    return copy


def parcels(state: ModelState, pieces: Mapping[str, Shard]) -> Iterator[list[Cut]]:
    """These pieces of a whole state, in lists of bounded size, unless one row alone is larger."""
    parcel: list[Cut] = []
    room = _PARCEL_BYTES
    for part, tensors in parts_of(state).items():
        for name, piece in pieces.items():
            shape = piece.shape(tensors[name].shape)
            length, row_bytes = shape[0] if shape else 1, max(4 * int(np.prod(shape[1:])), 1)
            at_once = max(_PARCEL_BYTES // row_bytes, 1)
            for start in range(0, length, at_once):
                size = min(at_once, length - start) * row_bytes
                if parcel and size > room:
                    yield parcel
                    parcel, room = [], _PARCEL_BYTES
                parcel.append(Cut(part, name, slice(start, start + at_once) if shape else ...))
                room -= size
    if parcel:
        yield parcel


def index_of(cut: Cut, piece: Shard, whole: Array) -> tuple[slice | Array | EllipsisType, ...]:
    """Where the cut lies in the whole tensor."""
    if not piece.index or cut.rows is ...:
        return (cut.rows,)
    first, *rest = piece.index
    if isinstance(first, slice):
        rows = range(len(whole))[first][cut.rows]
        return (slice(rows.start, rows.stop, rows.step), *rest)
    return (np.arange(len(whole))[first][cut.rows], *rest)


def _allocate(size: int) -> Array:
    if 4 * size <= _MEMORY_SHARE * free_memory(torch.device("cpu")):
        return np.empty(size, np.float32)
    try:
        with (
            tempfile.TemporaryFile() as file
        ):  # it has no name, so it goes with the array or the process
            if hasattr(
                os, "posix_fallocate"
            ):  # or a full disk would kill the process that writes to the map
                os.posix_fallocate(file.fileno(), 0, 4 * size)
            return np.asarray(np.memmap(file, np.float32, "r+", shape=size))
    except OSError as error:
        raise UserError(
            f"{4 * size / 1e9:.1f} GB of a model's state cannot be kept in "
            f"{tempfile.gettempdir()}: {error}. "
            "Set TMPDIR to a folder on a larger disk."
        ) from None
