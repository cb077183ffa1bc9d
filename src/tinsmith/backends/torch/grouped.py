"""A linear layer for each expert, with its LoRA factors, applied to all experts' rows at once."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.adapter import Lora
from tinsmith.backends.torch.lora import ANCHOR
from tinsmith.backends.torch.matmul import linear, suits_onednn

_ALIGNMENT = 16  # bytes, which `grouped_mm` asks of addresses and strides
_MAX_GROUPS = 1023  # of its CUDA kernel


class Groups:
    """Sorts the router's choices by expert, and pads each expert's rows to whole tiles.

    A tile has one expert, so the factors need only `bmm`, which takes any rank and dtype on any device.
    """

    def __init__(self, choices: Tensor, experts: int) -> None:
        """`choices` is [rows, choices]."""
        # Larger tiles need more padding, and smaller ones more copies of the factors.
        self.tile = 2 ** max(int(math.log2(4 * choices.numel() / experts) / 2), 0)
        chosen, order = choices.flatten().sort(stable=True)
        counts = torch.bincount(chosen, minlength=experts)
        tiles = (counts + self.tile - 1) // self.tile
        padding = tiles * self.tile - counts
        places = torch.arange(len(order), device=order.device) + (padding.cumsum(0) - padding)[chosen]
        self.owners = torch.repeat_interleave(tiles)  # the expert of each tile
        self.ends = (tiles * self.tile).cumsum(0, dtype=torch.int32)  # of each expert's rows
        self.places = torch.empty_like(order).index_copy_(0, order, places)  # of each choice
        # The row that each place reads. Padding reads the first, and nothing reads padding, so it has no gradient.
        self.sources = order.new_zeros(len(self.owners) * self.tile).index_copy_(0, places, order // choices.shape[1])

    def tiled(self, rows: Tensor) -> Tensor:
        return rows.view(len(self.owners), self.tile, -1)

    def of_tiles(self, stack: Tensor) -> Tensor:
        return stack.index_select(0, self.owners)


def grouped_linear(x: Tensor, groups: Groups, weight: Tensor, bias: Tensor | None, lora: Lora | None) -> Tensor:
    """`x` has a row for each of the groups' places, and `weight` is [experts, outputs, inputs]."""
    y: Tensor = _Grouped.apply(x.contiguous(), ANCHOR if lora else None, groups, weight, bias, lora)
    return y


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *inputs: Any) -> Tensor:
        _anchor, groups, weight, bias, lora = inputs
        ctx.groups, ctx.weight, ctx.lora = groups, weight, lora
        y = _product(x, weight, groups.ends)
        if bias is not None:
            groups.tiled(y).add_(groups.of_tiles(bias)[:, None])
        if lora:
            low = groups.tiled(x) @ groups.of_tiles(lora.a).mT
            groups.tiled(y).baddbmm_(low, groups.of_tiles(lora.b).mT, alpha=lora.scale)
            ctx.save_for_backward(x, low)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        groups, dy = ctx.groups, dy.contiguous()
        dx = _product(dy, ctx.weight.mT, groups.ends) if ctx.needs_input_grad[0] else None
        if lora := ctx.lora:
            x, low = ctx.saved_tensors
            dlow = groups.tiled(dy) @ groups.of_tiles(lora.b)
            lora.a_gradient.index_add_(0, groups.owners, (dlow.mT @ groups.tiled(x)).float(), alpha=lora.scale)
            lora.b_gradient.index_add_(0, groups.owners, (groups.tiled(dy).mT @ low).float(), alpha=lora.scale)
            if dx is not None:
                groups.tiled(dx).baddbmm_(dlow, groups.of_tiles(lora.a), alpha=lora.scale)
        return dx, *[None] * 5


def _product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows times the transpose of its weight."""
    if _suits_grouped_mm(weight):
        return functional.grouped_mm(x, weight.mT, offs=ends)
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([linear(rows, weight[expert]) for expert, rows in enumerate(parts) if len(rows)])


def _suits_grouped_mm(weight: Tensor) -> bool:
    sizes = weight.data_ptr(), *(size * weight.itemsize for size in weight.shape[1:])
    dense = weight.is_contiguous() or weight.mT.is_contiguous()
    if any(size % _ALIGNMENT for size in sizes) or not dense or len(weight) > _MAX_GROUPS:
        return False
    if weight.is_cpu:  # where it is a loop too, and oneDNN's is faster for all but small experts
        return not suits_onednn(weight[0])
    return weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device) >= (8, 0)
