"""Matrix products in which each row has its own group's weight: an expert's, or an adapter's LoRA factor.

Rows are read and written where they lie. The grids depend only on the arguments' sizes, so nothing waits for the GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.kernels.common import ALL_REGISTERS, cast, dot, padded

_NARROW_OUTPUTS = 512  # a product with no more, on few rows, has too few tiles to fill a GPU unless its sum is split
_SPLIT_INPUTS = 512


class GroupedKernel:
    """The tiles of one grouping of rows. A tile has rows of one group."""

    def __init__(self, order: Tensor, bounds: Tensor) -> None:
        """The rows of group g are `order[bounds[g] : bounds[g + 1]]`."""
        self._order = order
        self._bounds = bounds
        rows, groups = len(order), len(bounds) - 1
        self._tile_rows = (
            16 if rows <= max(1024, 16 * groups) else 64 if rows <= 128 * groups else 128
        )
        tile_counts = (bounds.diff() + (self._tile_rows - 1)) // self._tile_rows
        self._tile_stops = tile_counts.cumsum(0)
        tiles = torch.arange(rows // self._tile_rows + min(rows, groups), device=order.device)
        self._tile_groups = torch.searchsorted(self._tile_stops, tiles, right=True)

    def matmul(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        repeats: int,
        total: Tensor | None,
        scale: float | Tensor,
    ) -> Tensor:
        """As `Groups.matmul`."""
        x = x if x.stride(1) == 1 else x.contiguous()
        groups, outputs, inputs = weight.shape
        is_small = self._tile_rows == 16
        can_split = is_small and outputs <= _NARROW_OUTPUTS and bias is None and total is None
        splits = triton.cdiv(inputs, _SPLIT_INPUTS) if can_split else 1
        output = total
        if output is None:
            shape = splits * len(self._order), outputs
            output = x.new_empty(shape, dtype=torch.float32 if splits > 1 else x.dtype)
        is_wide = not is_small and x.itemsize == 2 and outputs > _NARROW_OUTPUTS
        tile_outputs = min(padded(outputs), 128 if is_wide else 64)
        _matmul[len(self._tile_groups), triton.cdiv(outputs, tile_outputs), splits](
            x,
            weight,
            bias,
            scale if isinstance(scale, Tensor) else None,
            output,
            self._order,
            self._bounds,
            self._tile_stops,
            self._tile_groups,
            x.stride(0),
            *weight.stride(),
            output.stride(0),
            len(self._order),
            groups,
            1.0 if isinstance(scale, Tensor) else scale,
            OUTPUTS=outputs,
            INPUTS=inputs,
            SPLIT_INPUTS=_SPLIT_INPUTS if splits > 1 else inputs,
            REPEATS=repeats,
            ADDS=total is not None,
            TILE_ROWS=self._tile_rows,
            TILE_OUTPUTS=tile_outputs,
            TILE_INPUTS=min(padded(inputs), 16 if x.itemsize == 4 else 128 if is_small else 64),
            num_warps=4 if is_small else 8,
            num_stages=3,
            maxnreg=ALL_REGISTERS,
        )
        return output.view(splits, -1, outputs).sum(0).to(x.dtype) if splits > 1 else output

    def add_outer(
        self, total: Tensor, left: Tensor, right: Tensor, repeats: int, scale: float
    ) -> None:
        """As `Groups.add_outer`."""
        groups, height, width = total.shape
        tile_height, tile_width = min(padded(height), 64), min(padded(width), 64)
        _add_outer[groups, triton.cdiv(height, tile_height), triton.cdiv(width, tile_width)](
            left.contiguous(),
            right.contiguous(),
            total,
            self._order,
            self._bounds,
            *total.stride(),
            scale,
            HEIGHT=height,
            WIDTH=width,
            REPEATS=repeats,
            TILE_HEIGHT=tile_height,
            TILE_WIDTH=tile_width,
            TILE_ROWS=128 // left.itemsize,
            maxnreg=ALL_REGISTERS,
        )


@triton.jit(do_not_specialize=["num_rows", "num_groups"])
def _matmul(
    x_ptr,
    weight_ptr,
    bias_ptr,
    scales_ptr,
    output_ptr,
    order_ptr,
    bounds_ptr,
    tile_stops_ptr,
    tile_groups_ptr,
    x_stride,
    weight_group_stride,
    weight_output_stride,
    weight_input_stride,
    output_stride,
    num_rows,
    num_groups,
    scale,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    REPEATS: tl.constexpr,
    ADDS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
):
    tile = tl.program_id(0)
    split = tl.program_id(2)
    group = tl.load(tile_groups_ptr + tile)
    if group >= num_groups:
        return
    first_tile = tl.load(tile_stops_ptr + group - 1, mask=group > 0, other=0)
    places = tl.load(bounds_ptr + group) + (tile - first_tile) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_row = (places < tl.load(bounds_ptr + group + 1))[:, None]
    rows = tl.load(order_ptr + places[:, None], mask=is_row, other=0)
    outputs = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    is_output = outputs < OUTPUTS

    x_ptr += rows // REPEATS * x_stride
    weight_ptr += group * weight_group_stride + outputs * weight_output_stride
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, SPLIT_INPUTS, TILE_INPUTS):
        inputs = split * SPLIT_INPUTS + start + tl.arange(0, TILE_INPUTS)
        x = tl.load(x_ptr + inputs[None, :], mask=is_row & (inputs[None, :] < INPUTS), other=0.0)
        weight_mask = is_output & (inputs[:, None] < INPUTS)
        weight = tl.load(
            weight_ptr + inputs[:, None] * weight_input_stride, mask=weight_mask, other=0.0
        )
        total = dot(x, weight, total)

    total *= scale
    if scales_ptr is not None:
        total *= tl.load(scales_ptr + group)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + group * OUTPUTS + outputs, mask=is_output, other=0.0).to(
            tl.float32
        )
    output_ptr += (split * num_rows + rows) * output_stride + outputs
    if ADDS:
        total += tl.load(output_ptr, mask=is_row & is_output, other=0.0).to(tl.float32)
    tl.store(output_ptr, cast(total, output_ptr.dtype.element_ty), mask=is_row & is_output)


@triton.jit
def _add_outer(
    left_ptr,
    right_ptr,
    total_ptr,
    order_ptr,
    bounds_ptr,
    group_stride,
    height_stride,
    width_stride,
    scale,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    REPEATS: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    group = tl.program_id(0).to(tl.int64)
    first = tl.load(bounds_ptr + group).to(tl.int32)
    stop = tl.load(bounds_ptr + group + 1).to(tl.int32)
    if first == stop:
        return
    down = (tl.program_id(1) * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT))[:, None]
    across = (tl.program_id(2) * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
    total = tl.zeros([TILE_HEIGHT, TILE_WIDTH], tl.float32)
    for start in range(first, stop, TILE_ROWS):
        places = start + tl.arange(0, TILE_ROWS)
        is_row = places < stop
        rows = tl.load(order_ptr + places, mask=is_row, other=0)
        left = tl.load(
            left_ptr + rows[None, :] * HEIGHT + down,
            mask=is_row[None, :] & (down < HEIGHT),
            other=0.0,
        )
        right_mask = is_row[:, None] & (across < WIDTH)
        right = tl.load(
            right_ptr + (rows // REPEATS)[:, None] * WIDTH + across, mask=right_mask, other=0.0
        )
        total = dot(left, right, total)
    total_ptr += group * group_stride + down * height_stride + across * width_stride
    is_entry = (down < HEIGHT) & (across < WIDTH)
    tl.store(total_ptr, tl.load(total_ptr, mask=is_entry) + scale * total, mask=is_entry)
