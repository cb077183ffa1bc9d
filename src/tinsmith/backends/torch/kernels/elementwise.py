"""RMSNorm, RoPE and SwiGLU, forward and backward. Each reads its inputs once, and computes in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.kernels.common import cast, load_rows, store_rows

_NORM_TILE = 2048  # entries for a program, or one row if that is longer
_ROPE_HEADS = 16
_SWIGLU_TILE = 1024


def rms_norm(
    x: Tensor, weight: Tensor, offset: float, eps: float, grad: Tensor | None = None
) -> Tensor:
    """Normalises the last axis of [tokens, heads, size]. Given the output's `grad`, it returns that of `x` instead."""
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


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    """Applies RoPE to [tokens, heads, head_dim], or undoes it. `cos` and `sin` are [tokens, head_dim / 2]."""
    x = _dense_within_tokens(x)
    cos, sin = (each if each.stride(1) == 1 else each.contiguous() for each in (cos, sin))
    tokens, heads, size = x.shape
    output = x.new_empty(x.shape)
    _rotate[tokens, triton.cdiv(heads, _ROPE_HEADS)](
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
    """Both are [tokens, size], with a stride of one in the last axis."""
    output = gate.new_empty(gate.shape)
    _launch_swiglu(gate, up, None, output, None)
    return output


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch_swiglu(gate, up, grad.contiguous(), grad_gate, grad_up)
    return grad_gate, grad_up


def _launch_swiglu(
    gate: Tensor, up: Tensor, grad: Tensor | None, first: Tensor, second: Tensor | None
) -> None:
    tokens, size = gate.shape
    grid = tokens, triton.cdiv(size, _SWIGLU_TILE)
    _swiglu[grid](
        gate, up, grad, first, second, gate.stride(0), up.stride(0), SIZE=size, BLOCK=_SWIGLU_TILE
    )


def _dense_within_tokens(x: Tensor) -> Tensor:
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
    x = load_rows(
        x_ptr, rows // HEADS * token_stride + rows % HEADS * SIZE, is_row, SIZE, BLOCK
    ).to(tl.float32)
    columns = tl.arange(0, BLOCK)
    weight = (
        tl.load(weight_ptr + columns, mask=columns < SIZE, other=0.0).to(tl.float32)[None, :]
        + offset
    )
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
    normed = x * inverse_rms
    if grad_ptr is None:
        output = normed * weight
    else:
        grad = load_rows(grad_ptr, rows * SIZE, is_row, SIZE, BLOCK).to(tl.float32) * weight
        output = (grad - normed * (tl.sum(grad * normed, 1) / SIZE)[:, None]) * inverse_rms
    store_rows(output_ptr, rows * SIZE, is_row, output, SIZE, BLOCK)


@triton.jit
def _rotate(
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
    cos = tl.load(cos_ptr + token * cos_stride + columns, mask=columns < HALF).to(tl.float32)[
        None, :
    ]
    sin = (
        tl.load(sin_ptr + token * sin_stride + columns, mask=columns < HALF).to(tl.float32)[None, :]
        * direction
    )
    inputs = token * token_stride + heads * 2 * HALF
    low = load_rows(x_ptr, inputs, is_head, HALF, BLOCK).to(tl.float32)
    high = load_rows(x_ptr, inputs + HALF, is_head, HALF, BLOCK).to(tl.float32)
    outputs = (token * HEADS + heads) * 2 * HALF
    store_rows(output_ptr, outputs, is_head, low * cos - high * sin, HALF, BLOCK)
    store_rows(output_ptr, outputs + HALF, is_head, high * cos + low * sin, HALF, BLOCK)


@triton.jit
def _swiglu(
    gate_ptr,
    up_ptr,
    grad_ptr,
    first_ptr,
    second_ptr,
    gate_stride,
    up_stride,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes the output to `first`. Given a `grad`, it writes the gate's gradient there, and the other to `second`."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_column = columns < SIZE
    gate = tl.load(gate_ptr + token * gate_stride + columns, mask=is_column).to(tl.float32)
    up = tl.load(up_ptr + token * up_stride + columns, mask=is_column).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    places = token * SIZE + columns
    dtype = first_ptr.dtype.element_ty
    if grad_ptr is None:
        tl.store(first_ptr + places, cast(gate * sigmoid * up, dtype), mask=is_column)
    else:
        grad = tl.load(grad_ptr + places, mask=is_column).to(tl.float32)
        tl.store(
            first_ptr + places,
            cast(grad * up * sigmoid * (1 + gate * (1 - sigmoid)), dtype),
            mask=is_column,
        )
        tl.store(second_ptr + places, cast(grad * gate * sigmoid, dtype), mask=is_column)
