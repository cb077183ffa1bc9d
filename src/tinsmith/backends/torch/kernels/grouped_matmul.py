"""The kernels of `lora/grouped.py`, which multiply each row by its own group's weight.

Rows are read and written in place, with no permutation. The launch grids depend only on the sizes
of the arguments, so the host never waits for the GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.kernels.common import MAX_REGISTERS, block_size, cast, dot
from tinsmith.backends.torch.quantization.weight import BaseWeight, QuantizedWeight, dense

# On few rows, a product with at most this many outputs has too few tiles to fill a GPU. Its inner
# dimension is then split into parts of `_SPLIT_INPUTS`, whose results are summed (split-K).
_NARROW_OUTPUTS = 512
_SPLIT_INPUTS = 512


class GroupedKernel:
    """Cuts one grouping of rows into tiles, each with rows of a single group, and runs them."""

    def __init__(self, order: Tensor, bounds: Tensor) -> None:
        """The rows of group g are `order[bounds[g] : bounds[g + 1]]`."""
        self._order = order
        self._bounds = bounds
        rows = len(order)
        groups = len(bounds) - 1
        if rows <= max(1024, 16 * groups):
            self._tile_rows = 16
        elif rows <= 128 * groups:
            self._tile_rows = 64
        else:
            self._tile_rows = 128
        tile_counts = (bounds.diff() + (self._tile_rows - 1)) // self._tile_rows
        self._tile_stops = tile_counts.cumsum(0)
        # The true number of tiles is on the device, so the grid has the most that any grouping
        # needs. A spare tile gets a group past the last, and its program returns at once.
        tiles = torch.arange(rows // self._tile_rows + min(rows, groups), device=order.device)
        self._tile_groups = torch.searchsorted(self._tile_stops, tiles, right=True)

    def matmul(
        self,
        x: Tensor,
        weight: BaseWeight,
        bias: Tensor | None,
        repeats: int,
        total: Tensor | None,
        scale: float | Tensor,
    ) -> Tensor:
        """Computes `Groups.matmul`."""
        x = x if x.stride(1) == 1 else x.contiguous()
        groups, outputs, inputs = weight.shape
        has_few_rows = self._tile_rows == 16
        can_split = has_few_rows and outputs <= _NARROW_OUTPUTS and bias is None and total is None
        splits = triton.cdiv(inputs, _SPLIT_INPUTS) if can_split else 1
        output = total
        if output is None:
            shape = (splits * len(self._order), outputs)
            output = x.new_empty(shape, dtype=torch.float32 if splits > 1 else x.dtype)
        has_many_outputs = not has_few_rows and x.itemsize == 2 and outputs > _NARROW_OUTPUTS
        tile_outputs = min(block_size(outputs), 128 if has_many_outputs else 64)
        bf16_tile_inputs = 128 if has_few_rows else 64
        max_tile_inputs = 16 if x.itemsize == 4 else bf16_tile_inputs
        tile_inputs = min(block_size(inputs), max_tile_inputs)
        # A decoding step uses few of the experts, and so dequantises only the tiles that it reads.
        # With many rows, each tile would be dequantised many times over.
        if has_few_rows and isinstance(weight, QuantizedWeight) and weight.has_whole_blocks:
            values = weight.codes
            four_bit_tables: tuple[Tensor | None, ...] = (weight.scales, weight.levels)
            weight_strides: tuple[int, ...] = (outputs * inputs, inputs, 1)
            weight_block = weight.block_size
            tile_inputs = min(tile_inputs, weight_block)
        else:
            values = dense(weight)
            four_bit_tables = (None, None)
            weight_strides = values.stride()
            weight_block = 0
        grid = (len(self._tile_groups), triton.cdiv(outputs, tile_outputs), splits)
        _matmul[grid](
            x,
            values,
            *four_bit_tables,
            bias,
            scale if isinstance(scale, Tensor) else None,
            output,
            self._order,
            self._bounds,
            self._tile_stops,
            self._tile_groups,
            x.stride(0),
            *weight_strides,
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
            TILE_INPUTS=tile_inputs,
            WEIGHT_BLOCK=weight_block,
            num_warps=4 if has_few_rows else 8,
            num_stages=3,
            maxnreg=MAX_REGISTERS,
        )
        return output.view(splits, -1, outputs).sum(0).to(x.dtype) if splits > 1 else output

    def add_outer(
        self, total: Tensor, left: Tensor, right: Tensor, repeats: int, scale: float
    ) -> None:
        """Computes `Groups.add_outer`."""
        groups, height, width = total.shape
        tile_height = min(block_size(height), 64)
        tile_width = min(block_size(width), 64)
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
            maxnreg=MAX_REGISTERS,
        )


@triton.jit
def _load_four_bit(
    codes_ptr, scales_ptr, levels_ptr, firsts, valid, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """Dequantises the `SIZE` values from each of `firsts`, within one block, as [rows, SIZE]."""
    offsets = firsts[:, None] // 2 + tl.arange(0, SIZE // 2)[None, :]
    pairs = tl.load(codes_ptr + offsets, mask=valid[:, None], other=0).to(tl.int32)
    levels = tl.load(levels_ptr + tl.interleave(pairs >> 4, pairs & 15))
    scales = tl.load(scales_ptr + firsts // BLOCK, mask=valid, other=0.0)
    return levels * scales[:, None]


@triton.jit(do_not_specialize=["num_rows", "num_groups"])
def _matmul(
    x_ptr,
    weight_ptr,
    block_scales_ptr,
    levels_ptr,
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
    WEIGHT_BLOCK: tl.constexpr,
):
    """Computes one tile of rows and outputs, over one split of the inputs.

    With a `WEIGHT_BLOCK`, the weight is 4-bit codes, and its strides count values and not bytes.
    """
    tile = tl.program_id(0)
    split = tl.program_id(2)
    group = tl.load(tile_groups_ptr + tile)
    if group >= num_groups:
        return
    first_tile = tl.load(tile_stops_ptr + group - 1, mask=group > 0, other=0)
    sorted_ids = (
        tl.load(bounds_ptr + group) + (tile - first_tile) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    )
    is_row = (sorted_ids < tl.load(bounds_ptr + group + 1))[:, None]
    rows = tl.load(order_ptr + sorted_ids[:, None], mask=is_row, other=0)
    output_ids = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    outputs = output_ids[None, :]
    is_output = outputs < OUTPUTS

    x_ptr += rows // REPEATS * x_stride
    weight_rows = group * weight_group_stride + output_ids * weight_output_stride
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, SPLIT_INPUTS, TILE_INPUTS):
        first_input = split * SPLIT_INPUTS + start
        inputs = first_input + tl.arange(0, TILE_INPUTS)
        x = tl.load(x_ptr + inputs[None, :], mask=is_row & (inputs[None, :] < INPUTS), other=0.0)
        if WEIGHT_BLOCK:
            values = _load_four_bit(
                weight_ptr,
                block_scales_ptr,
                levels_ptr,
                weight_rows + first_input,
                (output_ids < OUTPUTS) & (first_input < INPUTS),
                TILE_INPUTS,
                WEIGHT_BLOCK,
            )
            weight = tl.trans(cast(values, x.dtype))
        else:
            offsets = weight_rows[None, :] + inputs[:, None] * weight_input_stride
            weight_mask = is_output & (inputs[:, None] < INPUTS)
            weight = tl.load(weight_ptr + offsets, mask=weight_mask, other=0.0)
        total = dot(x, weight, total)

    total *= scale
    if scales_ptr is not None:
        total *= tl.load(scales_ptr + group)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + group * OUTPUTS + outputs, mask=is_output, other=0.0)
        total += bias.to(tl.float32)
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
    """Adds to one tile of one group's matrix, summing over all of that group's rows."""
    group = tl.program_id(0).to(tl.int64)
    first = tl.load(bounds_ptr + group).to(tl.int32)
    stop = tl.load(bounds_ptr + group + 1).to(tl.int32)
    if first == stop:
        return
    height_ids = (tl.program_id(1) * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT))[:, None]
    width_ids = (tl.program_id(2) * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
    total = tl.zeros([TILE_HEIGHT, TILE_WIDTH], tl.float32)
    for start in range(first, stop, TILE_ROWS):
        sorted_ids = start + tl.arange(0, TILE_ROWS)
        is_row = sorted_ids < stop
        rows = tl.load(order_ptr + sorted_ids, mask=is_row, other=0)
        left = tl.load(
            left_ptr + rows[None, :] * HEIGHT + height_ids,
            mask=is_row[None, :] & (height_ids < HEIGHT),
            other=0.0,
        )
        right_mask = is_row[:, None] & (width_ids < WIDTH)
        right = tl.load(
            right_ptr + (rows // REPEATS)[:, None] * WIDTH + width_ids, mask=right_mask, other=0.0
        )
        total = dot(left, right, total)
    total_ptr += group * group_stride + height_ids * height_stride + width_ids * width_stride
    is_entry = (height_ids < HEIGHT) & (width_ids < WIDTH)
    tl.store(total_ptr, tl.load(total_ptr, mask=is_entry) + scale * total, mask=is_entry)
