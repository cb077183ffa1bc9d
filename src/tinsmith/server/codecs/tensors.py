"""Tensors on the wire, dense or in compressed sparse rows, to and from numpy."""

import math
from collections.abc import Sequence

import numpy as np
from tinker.proto import tinker_public_pb2 as pb

from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array

_DTYPES = {
    pb.DTYPE_FLOAT32: "<f4",
    pb.DTYPE_INT64: "<i8",
    pb.DTYPE_INT32: "<i4",
    pb.DTYPE_BFLOAT16: "<u2",
}


def from_bytes(name: str, data: bytes, dtype: str) -> Array:
    if len(data) % np.dtype(dtype).itemsize:
        raise UserError(f"{name} has {len(data)} bytes, which is not a whole number of entries")
    return np.frombuffer(data, dtype)


def from_proto(name: str, tensor: pb.Tensor) -> Array:
    if tensor.dtype not in _DTYPES:
        raise UserError(f"{name} has an unknown dtype")
    sparse = tensor.sparse_csr if tensor.HasField("sparse_csr") else None
    values = from_bytes(name, sparse.values if sparse else tensor.dense, _DTYPES[tensor.dtype])
    if tensor.dtype == pb.DTYPE_BFLOAT16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if sparse is None:
        return from_dense(name, values, tensor.shape)
    starts, columns = (
        from_bytes(name, sparse.crow_indices, "<i8"),
        from_bytes(name, sparse.col_indices, "<i8"),
    )
    return from_sparse(name, values, tensor.shape, starts, columns, fill=0)


def from_dense(name: str, values: Array, shape: Sequence[int] | None) -> Array:
    if not shape:
        return values
    if (
        len(shape) > 2
        or min(shape) < 0
        or max(shape) > limits.MAX_ARRAY_ENTRIES
        or math.prod(shape) != len(values)
    ):
        raise UserError(
            f"{name} has {len(values)} entries and the shape {list(shape)}; "
            "it must be [T] or [T, K]"
        )
    return values.reshape(tuple(shape))


def from_sparse(
    name: str, values: Array, shape: Sequence[int], starts: Array, columns: Array, *, fill: int
) -> Array:
    if (
        len(shape) != 2
        or min(shape) < 0
        or max(*shape, math.prod(shape)) > limits.MAX_ARRAY_ENTRIES
    ):
        raise UserError(
            f"sparse {name} must be [T, K] with at most {limits.MAX_ARRAY_ENTRIES} cells: "
            f"{list(shape)}"
        )
    if (
        len(starts) != shape[0] + 1
        or starts[0]
        or starts[-1] != len(values)
        or (starts[1:] < starts[:-1]).any()
    ):
        raise UserError(
            f"sparse {name} has row indices that do not fit its shape and its {len(values)} values"
        )
    if len(columns) != len(values) or ((columns < 0) | (columns >= shape[1])).any():
        raise UserError(
            f"sparse {name} has column indices that do not fit its shape and its {len(values)} "
            "values"
        )
    cells = sparse_rows(starts) * shape[1] + columns
    if len(np.unique(cells)) != len(cells):
        raise UserError(f"sparse {name} lists a cell twice")
    dense = np.full(tuple(shape), fill, values.dtype)
    dense.ravel()[cells] = values
    return dense


def sparse_rows(starts: Array) -> Array:
    """The row of each listed cell."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def to_proto(array: Array) -> pb.Tensor:
    dtype = pb.DTYPE_FLOAT32 if array.dtype.kind == "f" else pb.DTYPE_INT64
    return pb.Tensor(dtype=dtype, shape=array.shape, dense=to_bytes(array, _DTYPES[dtype]))


def to_bytes(array: Array, dtype: str) -> bytes:
    return array.astype(dtype, copy=False).tobytes()
