"""Compares a saved matrix with the base model's own, allowing for any smaller type that either has been through."""

from collections.abc import Callable

import numpy as np

from tinsmith.core.training import Array

_ROWS = 1024  # at a time, because a head can take gigabytes
_STEPS = {
    "float32": (2**-23, 2**-149),
    "bfloat16": (2**-7, 2**-133),
    "float16": (2**-10, 2**-24),
}  # near 1, and 0


def equal_up_to_rounding(own: Callable[[slice], Array], dtype: str, saved: Array) -> bool:
    """`own` gives rows in fp32, from a matrix of this `dtype`."""
    parts = (slice(start, start + _ROWS) for start in range(0, len(saved), _ROWS))
    return all(_same(own(rows), dtype, saved[rows]) for rows in parts)


def _same(own: Array, dtype: str, saved: Array) -> bool:
    """`saved` is fp32 by now, but its values show what it has been."""
    with np.errstate(over="ignore"):
        fits = {
            "bfloat16": not (saved.view(np.uint32) << 16).any(),
            "float16": (saved.astype("e") == saved).all(),
        }
    relative, near_zero = np.max(
        [steps for name, steps in _STEPS.items() if name == dtype or fits.get(name)], 0
    )
    return bool(np.allclose(saved, own, rtol=relative, atol=near_zero))
