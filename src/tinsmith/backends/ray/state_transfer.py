"""Moves a model's state between the driver and the workers in buckets of bounded size.

The driver's copy of a whole state need not fit in its memory: a large array is mapped from a file.
"""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from tinsmith.backends.torch.device import free_memory
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec, ModelState, OptimizerState, Weights
from tinsmith.formats.parameter_layout import ParameterLayout, Shard

# The two kinds of `Backend.export`, and `Backend.snapshot`, which has the pending gradient too.
StateKind: TypeAlias = Literal["weights_only", "with_optimizer", "snapshot"]

_BUCKET_BYTES = 2**26
_MAX_MEMORY_FRACTION = 1 / 16  # of the free memory. A larger array is mapped from a file.
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class StateHeader:
    """What the receiver of a state must know to allocate it."""

    spec: ModelSpec
    optimizer_steps: int | None  # None if the state has no optimizer
    has_gradient: bool

    @classmethod
    def from_state(cls, state: ModelState) -> "StateHeader":
        steps = state.optimizer.steps if state.optimizer else None
        return cls(state.weights.spec, steps, state.gradient is not None)


class ShardChunk(NamedTuple):
    """A range of rows in one worker's shard of one tensor."""

    section: str  # a key of `state_sections`
    tensor_name: str
    rows: slice | EllipsisType  # `...` for a scalar


def state_sections(state: ModelState) -> dict[str, Mapping[str, Array]]:
    """Returns the state's weights, moments and gradient, each as tensors by name.

    Before the first step the moments are zero, and are left out.
    """
    sections = {"weights": state.weights.tensors}
    if state.optimizer and state.optimizer.steps:
        sections["exp_avg"] = state.optimizer.exp_avg
        sections["exp_avg_sq"] = state.optimizer.exp_avg_sq
    if state.gradient is not None:
        sections["gradient"] = state.gradient
    return sections


def allocate_state(header: StateHeader, layout: ParameterLayout) -> ModelState:
    """Returns a state whose `state_sections` are uninitialised, for the caller to fill."""

    def allocate_section() -> dict[str, Array]:
        return layout.arrays(_allocate(layout.size))

    optimizer = None
    if header.optimizer_steps:
        optimizer = OptimizerState(header.optimizer_steps, allocate_section(), allocate_section())
    elif header.optimizer_steps == 0:
        zeros = layout.arrays(np.broadcast_to(np.float32(0), layout.size))
        optimizer = OptimizerState(0, zeros, zeros)
    weights = Weights(header.spec, allocate_section(), text_names=layout.text_names)
    gradient = allocate_section() if header.has_gradient else None
    return ModelState(weights, optimizer, gradient)


def checked_copy(state: ModelState, layout: ParameterLayout) -> ModelState:
    """Copies a state, reading each tensor once. Raises `UserError` unless it fits the layout."""
    copy = allocate_state(StateHeader.from_state(state), layout)
    targets = state_sections(copy)
    for section, tensors in state_sections(state).items():
        for name, array in layout.validated(tensors):
            targets[section][name][...] = array
    return copy


def plan_buckets(state: ModelState, shards: Mapping[str, Shard]) -> Iterator[list[ShardChunk]]:
    """Cuts one worker's shards of a whole state into buckets, each of which is one message.

    A bucket has at most `_BUCKET_BYTES`, unless a single row is larger.
    """
    bucket: list[ShardChunk] = []
    bucket_bytes = 0
    for section, tensors in state_sections(state).items():
        for name, shard in shards.items():
            for rows, nbytes in _row_ranges(shard.shape(tensors[name].shape)):
                if bucket and bucket_bytes + nbytes > _BUCKET_BYTES:
                    yield bucket
                    bucket = []
                    bucket_bytes = 0
                bucket.append(ShardChunk(section, name, rows))
                bucket_bytes += nbytes
    if bucket:
        yield bucket


def index_in_full_tensor(
    chunk: ShardChunk, shard: Shard, full_tensor: Array
) -> tuple[slice | Array | EllipsisType, ...]:
    """Returns the index that selects the chunk from the unsharded tensor."""
    if not shard.index or chunk.rows is ...:
        return (chunk.rows,)
    shard_rows, *other_axes = shard.index
    if isinstance(shard_rows, slice):
        rows = range(len(full_tensor))[shard_rows][chunk.rows]
        return (slice(rows.start, rows.stop, rows.step), *other_axes)
    return (np.arange(len(full_tensor))[shard_rows][chunk.rows], *other_axes)


def _row_ranges(shape: tuple[int, ...]) -> Iterator[tuple[slice | EllipsisType, int]]:
    """Cuts the first axis into ranges that each fit a bucket, and yields each with its bytes."""
    if not shape:
        yield ..., _FLOAT32_BYTES
        return
    num_rows = shape[0]
    row_bytes = max(_FLOAT32_BYTES * math.prod(shape[1:]), 1)
    rows_per_chunk = max(_BUCKET_BYTES // row_bytes, 1)
    for start in range(0, num_rows, rows_per_chunk):
        nbytes = min(rows_per_chunk, num_rows - start) * row_bytes
        yield slice(start, start + rows_per_chunk), nbytes


def _allocate(size: int) -> Array:
    """Returns an uninitialised fp32 vector: in memory if it is small, or else in a file."""
    nbytes = _FLOAT32_BYTES * size
    if nbytes <= _MAX_MEMORY_FRACTION * free_memory(torch.device("cpu")):
        return np.empty(size, np.float32)
    try:
        # The file has no name, so it is deleted when the array or the process goes.
        with tempfile.TemporaryFile() as file:
            # Without this, a full disk would kill the process that writes to the map.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)
            return np.asarray(np.memmap(file, np.float32, "r+", shape=size))
    except OSError as error:
        raise UserError(
            f"{nbytes / 1e9:.1f} GB of a model's state cannot be kept in "
            f"{tempfile.gettempdir()}: {error}. Set TMPDIR to a folder on a larger disk."
        ) from None
