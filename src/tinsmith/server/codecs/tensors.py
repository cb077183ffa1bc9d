"""Converts tensors between numpy and the wire, where they are dense or in compressed sparse rows.

Each decoder takes the `name` of its field, for the `UserError` that it raises on bad input.
"""

import math
from collections.abc import Sequence

import numpy as np
from tinker.proto import tinker_public_pb2 as pb

from tinsmith.core.errors import UserError
from tinsmith.core.limits import MAX_ARRAY_ENTRIES
from tinsmith.core.training import Array

_NUMPY_DTYPES = {
    pb.DTYPE_FLOAT32: "<f4",
    pb.DTYPE_INT64: "<i8",
    pb.DTYPE_INT32: "<i4",
    pb.DTYPE_BFLOAT16: "<u2",  # numpy has no bfloat16, so these are only its bits.
}


def from_bytes(name: str, data: bytes, dtype: str) -> Array:
    if len(data) % np.dtype(dtype).itemsize:
        raise UserError(f"{name} has {len(data)} bytes, which is not a whole number of entries")
    return np.frombuffer(data, dtype)


def from_proto(name: str, tensor: pb.Tensor) -> Array:
    """Returns a protobuf tensor as a dense array, with bfloat16 widened to float32."""
    if tensor.dtype not in _NUMPY_DTYPES:
        raise UserError(f"{name} has an unknown dtype")
    is_sparse = tensor.HasField("sparse_csr")
    data = tensor.sparse_csr.values if is_sparse else tensor.dense
    values = from_bytes(name, data, _NUMPY_DTYPES[tensor.dtype])
    if tensor.dtype == pb.DTYPE_BFLOAT16:  # A bfloat16 is the upper half of a float32.
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if not is_sparse:
        return from_dense(name, values, tensor.shape)
    row_starts = from_bytes(name, tensor.sparse_csr.crow_indices, "<i8")
    columns = from_bytes(name, tensor.sparse_csr.col_indices, "<i8")
    return from_sparse(name, values, tensor.shape, row_starts, columns, fill=0)


def from_dense(name: str, values: Array, shape: Sequence[int] | None) -> Array:
    """Gives flat values their shape, which must be [T] or [T, K]. Without one they stay flat."""
    if not shape:
        return values
    has_valid_sizes = len(shape) <= 2 and all(0 <= size <= MAX_ARRAY_ENTRIES for size in shape)
    if not has_valid_sizes or math.prod(shape) != len(values):
        raise UserError(
            f"{name} has {len(values)} entries and the shape {list(shape)}; "
            "it must be [T] or [T, K]"
        )
    return values.reshape(tuple(shape))


def from_sparse(
    name: str, values: Array, shape: Sequence[int], row_starts: Array, columns: Array, *, fill: int
) -> Array:
    """Returns compressed sparse rows as a dense [T, K] array, with `fill` in the other cells.

    Row i has `values[row_starts[i]:row_starts[i + 1]]`, at the same slice of `columns`.
    """
    if len(shape) != 2 or min(shape) < 0 or max(*shape, math.prod(shape)) > MAX_ARRAY_ENTRIES:
        raise UserError(
            f"sparse {name} must be [T, K] with at most {MAX_ARRAY_ENTRIES} cells: {list(shape)}"
        )
    num_rows, num_columns = shape
    mismatch = f"indices that do not fit its shape and its {len(values)} values"
    if (
        len(row_starts) != num_rows + 1
        or row_starts[0] != 0
        or row_starts[-1] != len(values)
        or (row_starts[1:] < row_starts[:-1]).any()
    ):
        raise UserError(f"sparse {name} has row {mismatch}")
    if len(columns) != len(values) or ((columns < 0) | (columns >= num_columns)).any():
        raise UserError(f"sparse {name} has column {mismatch}")
    flat_indices = sparse_rows(row_starts) * num_columns + columns
    if len(np.unique(flat_indices)) != len(flat_indices):
        raise UserError(f"sparse {name} lists a cell twice")
    dense = np.full((num_rows, num_columns), fill, values.dtype)
    dense.ravel()[flat_indices] = values
    return dense


def sparse_rows(row_starts: Array) -> Array:
    """Returns the row of each value in compressed sparse rows."""
    return np.repeat(np.arange(len(row_starts) - 1), np.diff(row_starts))


def to_proto(array: Array) -> pb.Tensor:
    """Returns an array as a dense protobuf tensor of float32 or int64."""
    dtype = pb.DTYPE_FLOAT32 if array.dtype.kind == "f" else pb.DTYPE_INT64
    return pb.Tensor(dtype=dtype, shape=array.shape, dense=to_bytes(array, _NUMPY_DTYPES[dtype]))


def to_bytes(array: Array, dtype: str) -> bytes:
    return array.astype(dtype, copy=False).tobytes()
