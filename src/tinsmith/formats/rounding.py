"""Compares a saved matrix with the base model's, allowing for rounding to a 16-bit dtype."""

from collections.abc import Callable

import numpy as np

from tinsmith.core.training import Array

_CHUNK_ROWS = 1024  # compared at once, because an output head can take gigabytes

# The gap between neighbouring values of each dtype: near 1, and near 0.
_SPACING = {
    "float32": (2**-23, 2**-149),
    "bfloat16": (2**-7, 2**-133),
    "float16": (2**-10, 2**-24),
}


def equal_up_to_rounding(read_rows: Callable[[slice], Array], dtype: str, saved: Array) -> bool:
    """Returns whether `saved` equals a matrix, within the coarsest dtype that either has been in.

    `read_rows` returns some of that matrix's rows in fp32, and `dtype` is the one it is kept in.
    """
    for start in range(0, len(saved), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        dtypes = [dtype, *_dtypes_that_hold(saved[rows])]
        rtol, atol = np.max([_SPACING[name] for name in dtypes if name in _SPACING], 0)
        if not np.allclose(saved[rows], read_rows(rows), rtol=rtol, atol=atol):
            return False
    return True


def _dtypes_that_hold(values: Array) -> list[str]:
    """Returns the 16-bit dtypes that hold these fp32 values exactly, and may have rounded them."""
    dtypes = []
    # A bfloat16 is the high 16 bits of an fp32, and this shift leaves only the low 16.
    low_bits = values.view(np.uint32) << 16
    if not low_bits.any():
        dtypes.append("bfloat16")
    with np.errstate(over="ignore"):
        if (values.astype(np.float16) == values).all():
            dtypes.append("float16")
    return dtypes
