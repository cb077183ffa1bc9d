"""RMSNorm, RoPE and SwiGLU, forward and backward. Each reads its inputs once, in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.kernels.common import cast, load_rows, store_rows

_NORM_TILE = 2048  # A program takes this many entries, or one row if that is longer.
_ROPE_HEADS = 16  # A program takes this many heads of one token.
_SWIGLU_TILE = 1024  # A program takes this many entries of one token.


def rms_norm(
    x: Tensor, weight: Tensor, offset: float, eps: float, grad: Tensor | None = None
) -> Tensor:
    """Normalises the last axis of [tokens, heads, size], and scales it by `offset + weight`.

    Given the output's `grad`, it returns the gradient of `x` instead.
    """
    x = _dense_within_tokens(x)
    tokens, heads, size = x.shape
    block = triton.next_power_of_2(size)
    rows = max(_NORM_TILE // block, 1)
    output = x.new_empty(x.shape)
    _rms_norm[(triton.cdiv(tokens * heads, rows),)](
        x,
        weight,
        None if grad is None else grad.contiguous(),
        output,
        x.stride(0),
        tokens * heads,
        offset,
        eps,
        HEADS=heads,
        SIZE=size,
        BLOCK=block,
        ROWS=rows,
        num_warps=min(max(block // 512, 4), 16),
    )
    return output


def rope(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    """Applies RoPE to [tokens, heads, head_dim], or with a `direction` of -1 undoes it.

    `cos` and `sin` are [tokens, head_dim / 2].
    """
    x = _dense_within_tokens(x)
    cos = cos if cos.stride(1) == 1 else cos.contiguous()
    sin = sin if sin.stride(1) == 1 else sin.contiguous()
    tokens, heads, size = x.shape
    output = x.new_empty(x.shape)
    _rope[tokens, triton.cdiv(heads, _ROPE_HEADS)](
        x,
        cos,
        sin,
        output,
        x.stride(0),
        cos.stride(0),
        sin.stride(0),
        direction,
        HEADS=heads,
        HALF=size // 2,
        BLOCK=triton.next_power_of_2(size // 2),
        ROWS=_ROPE_HEADS,
    )
    return output


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`. Both are [tokens, size], and contiguous in the last axis."""
    output = gate.new_empty(gate.shape)
    _launch_swiglu(gate, up, None, output, None)
    return output


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `gate` and `up`."""
    grad_gate = gate.new_empty(gate.shape)
    grad_up = up.new_empty(up.shape)
    _launch_swiglu(gate, up, grad.contiguous(), grad_gate, grad_up)
    return grad_gate, grad_up


def _launch_swiglu(
    gate: Tensor, up: Tensor, grad: Tensor | None, output: Tensor, grad_up: Tensor | None
) -> None:
    tokens, size = gate.shape
    grid = (tokens, triton.cdiv(size, _SWIGLU_TILE))
    _swiglu[grid](
        gate, up, grad, output, grad_up, gate.stride(0), up.stride(0), SIZE=size, BLOCK=_SWIGLU_TILE
    )


def _dense_within_tokens(x: Tensor) -> Tensor:
    """Returns `x`, or a copy if the entries of one token are not contiguous."""
    is_dense = x.stride(2) == 1 and (x.shape[1] == 1 or x.stride(1) == x.shape[2])
    return x if is_dense else x.clone(memory_format=torch.contiguous_format)


@triton.jit(do_not_specialize=["num_rows"])
def _rms_norm(
    x_ptr,
    weight_ptr,
    grad_ptr,
    output_ptr,
    token_stride,
    num_rows,
    offset,
    eps,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_rows
    x_offsets = rows // HEADS * token_stride + rows % HEADS * SIZE
    x = load_rows(x_ptr, x_offsets, is_row, SIZE, BLOCK).to(tl.float32)
    columns = tl.arange(0, BLOCK)
    weight = tl.load(weight_ptr + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    weight = weight[None, :] + offset
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
    normed = x * inverse_rms
    if grad_ptr is None:
        output = normed * weight
    else:
        grad = load_rows(grad_ptr, rows * SIZE, is_row, SIZE, BLOCK).to(tl.float32) * weight
        output = (grad - normed * (tl.sum(grad * normed, 1) / SIZE)[:, None]) * inverse_rms
    store_rows(output_ptr, rows * SIZE, is_row, output, SIZE, BLOCK)


@triton.jit
def _rope(
    x_ptr,
    cos_ptr,
    sin_ptr,
    output_ptr,
    token_stride,
    cos_stride,
    sin_stride,
    direction,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    is_head = heads < HEADS
    columns = tl.arange(0, BLOCK)
    cos = tl.load(cos_ptr + token * cos_stride + columns, mask=columns < HALF).to(tl.float32)
    cos = cos[None, :]
    sin = tl.load(sin_ptr + token * sin_stride + columns, mask=columns < HALF).to(tl.float32)
    sin = sin[None, :] * direction
    x_offsets = token * token_stride + heads * 2 * HALF
    x1 = load_rows(x_ptr, x_offsets, is_head, HALF, BLOCK).to(tl.float32)
    x2 = load_rows(x_ptr, x_offsets + HALF, is_head, HALF, BLOCK).to(tl.float32)
    output_offsets = (token * HEADS + heads) * 2 * HALF
    store_rows(output_ptr, output_offsets, is_head, x1 * cos - x2 * sin, HALF, BLOCK)
    store_rows(output_ptr, output_offsets + HALF, is_head, x2 * cos + x1 * sin, HALF, BLOCK)


@triton.jit
def _swiglu(
    gate_ptr,
    up_ptr,
    grad_ptr,
    output_ptr,
    grad_up_ptr,
    gate_stride,
    up_stride,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes `output`. Given `grad`, it writes the gradients to `output` (gate) and `grad_up`."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_column = columns < SIZE
    gate = tl.load(gate_ptr + token * gate_stride + columns, mask=is_column).to(tl.float32)
    up = tl.load(up_ptr + token * up_stride + columns, mask=is_column).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    offsets = token * SIZE + columns
    dtype = output_ptr.dtype.element_ty
    if grad_ptr is None:
        tl.store(output_ptr + offsets, cast(gate * sigmoid * up, dtype), mask=is_column)
    else:
        grad = tl.load(grad_ptr + offsets, mask=is_column).to(tl.float32)
        grad_gate = grad * up * sigmoid * (1 + gate * (1 - sigmoid))
        tl.store(output_ptr + offsets, cast(grad_gate, dtype), mask=is_column)
        tl.store(grad_up_ptr + offsets, cast(grad * gate * sigmoid, dtype), mask=is_column)
