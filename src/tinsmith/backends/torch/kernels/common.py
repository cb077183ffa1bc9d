"""The pieces that several kernels share."""

import triton
import triton.language as tl

ALL_REGISTERS = (
    255  # as `maxnreg`, without which the assembler may spill a few to fit more programs at once
)
LOG2_E = tl.constexpr(1.4426950408889634)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def padded(size: int) -> int:
    """Returns the size of a block that covers an axis, and that `tl.dot` accepts."""
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def dot(left, right, total):
    """Returns `total + left @ right` in fp32, with `left` rounded to the dtype of `right`. It never uses TF32."""
    left = cast(left, right.dtype)
    if _INTERPRETED:  # whose product of bfloat16 is wrong
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def cast(x, dtype: tl.constexpr):
    """Rounds to the nearest value. A GPU does so by itself, but the interpreter would cut bfloat16 short."""
    if _INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def load_rows(base, offsets, valid, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Loads [rows, BLOCK] from the `DIM` entries at each offset, with zeros in the padding and in rows not `valid`."""
    columns = tl.arange(0, BLOCK)
    mask = valid[:, None]
    if DIM < BLOCK:
        mask &= columns[None, :] < DIM
    return tl.load(base + offsets[:, None] + columns[None, :], mask=mask, other=0.0)


@triton.jit
def store_rows(base, offsets, valid, rows, DIM: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    mask = valid[:, None]
    if DIM < BLOCK:
        mask &= columns[None, :] < DIM
    tl.store(
        base + offsets[:, None] + columns[None, :], cast(rows, base.dtype.element_ty), mask=mask
    )


@triton.jit
def scaled_scores(left, right, scale):
    """Returns `scale * left @ right.T` in base 2, so that `exp2` gives the softmax's terms."""
    zeros = tl.zeros([left.shape[0], right.shape[0]], tl.float32)
    return dot(left, tl.trans(right), zeros) * (scale * LOG2_E)


@triton.jit
def online_softmax(scores, values, top, mass, total):
    """Adds a block of keys to each row's greatest score, sum of terms, and sum of terms times values."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)  # a row may have seen no key yet
    terms = tl.exp2(scores - shift[:, None])
    fade = tl.exp2(top - shift)
    return new_top, mass * fade + tl.sum(terms, 1), dot(terms, values, total * fade[:, None])
