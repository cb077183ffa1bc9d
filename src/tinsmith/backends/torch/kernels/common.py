"""Device functions and constants that several kernels share."""

import triton
import triton.language as tl

# Kernels pass this as `maxnreg`. Otherwise the assembler may spill registers to raise occupancy.
MAX_REGISTERS = 255
LOG2_E = tl.constexpr(1.4426950408889634)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def block_size(size: int) -> int:
    """Returns the smallest block size that covers an axis and that `tl.dot` accepts."""
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def dot(left, right, acc):
    """Returns `acc + left @ right` in fp32, never TF32. `left` is rounded to `right`'s dtype."""
    left = cast(left, right.dtype)
    if _INTERPRETED:  # The interpreter's product of bfloat16 is wrong.
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, acc, input_precision="ieee")


@triton.jit
def cast(x, dtype: tl.constexpr):
    """Converts with rounding to nearest, as a GPU does. The interpreter would truncate bf16."""
    if _INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def load_rows(base, offsets, valid, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Loads the `DIM` entries at each offset as [rows, BLOCK]. Padding and invalid rows are 0."""
    columns = tl.arange(0, BLOCK)
    mask = valid[:, None]
    if DIM < BLOCK:
        mask &= columns[None, :] < DIM
    return tl.load(base + offsets[:, None] + columns[None, :], mask=mask, other=0.0)


@triton.jit
def store_rows(base, offsets, valid, rows, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Stores the first `DIM` columns of each valid row of [rows, BLOCK] at its offset."""
    columns = tl.arange(0, BLOCK)
    mask = valid[:, None]
    if DIM < BLOCK:
        mask &= columns[None, :] < DIM
    pointers = base + offsets[:, None] + columns[None, :]
    tl.store(pointers, cast(rows, base.dtype.element_ty), mask=mask)


@triton.jit
def scaled_scores(left, right, scale):
    """Returns `scale * left @ right.T` in base 2, ready for `exp2`."""
    zeros = tl.zeros([left.shape[0], right.shape[0]], tl.float32)
    return dot(left, tl.trans(right), zeros) * (scale * LOG2_E)


@triton.jit
def online_softmax(scores, values, row_max, row_sum, acc):
    """Folds a block of keys into each row's running maximum, sum, and weighted sum of values."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = tl.where(new_max == float("-inf"), 0.0, new_max)  # A row may have seen no key yet.
    exps = tl.exp2(scores - shift[:, None])
    rescale = tl.exp2(row_max - shift)
    row_sum = row_sum * rescale + tl.sum(exps, 1)
    acc = dot(exps, values, acc * rescale[:, None])
    return new_max, row_sum, acc
