"""Attention over a pack of short blocks on the CPU, as plain products on strips of queries, forward and backward.

PyTorch's fused kernel computes the scores twice, and on a short sequence skips none that the future hides.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.attention import additive_mask
from tinsmith.planning.tree import Pack

_STRIP = 96  # queries
MOST_KEYS = 512  # of a block. The probabilities are kept for the backward pass, so this bounds what a token keeps.


class Strip(NamedTuple):
    rows: int  # one for each query and each of the heads that share a key head
    keys: slice  # of all the blocks' keys, end to end
    mask: Tensor  # additive, for the last of those keys. Every row sees the others.


def plan_strips(pack: Pack, window: int | None, group: int, like: Tensor) -> Iterator[Strip]:
    first = 0
    for block in pack.blocks:
        visible, context = pack.visible(block, window), len(block.context)
        edges = np.linspace(0, len(visible), -(-len(visible) // _STRIP) + 1).astype(int).tolist()
        for start, stop in itertools.pairwise(edges):
            own = visible[start:stop, : context + stop]
            mask = additive_mask(own[:, own.all(0).argmin() :].repeat(group, 0), like)
            yield Strip(len(mask), slice(first, first + context + stop), mask)
        first += visible.shape[1]


def strip_attention(q: Tensor, k: Tensor, v: Tensor, strips: list[Strip], scale: float) -> Tensor:
    """Tensors are [tokens, heads, width]."""
    output: Tensor = _Strips.apply(q, k, v, strips, scale)
    return output


def _folded(x: Tensor, key_heads: int, strips: list[Strip], scale: float) -> tuple[Tensor, ...]:
    """[key heads, rows, width] for each strip, so that one product serves all the heads that share keys."""
    x = x.unflatten(1, (key_heads, -1)).transpose(0, 1)
    rows = torch.mul(x, scale, out=x.new_empty(x.shape)).flatten(1, 2)
    return rows.split_with_sizes([strip.rows for strip in strips], 1)


def _unfolded(parts: list[Tensor], group: int) -> Tensor:
    return torch.cat([each.unflatten(1, (-1, group)).transpose(0, 1) for each in parts]).flatten(1, 2)


class _Strips(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, strips: list[Strip], scale: float) -> Tensor:
        ctx.group, ctx.strips, ctx.scale = q.shape[1] // k.shape[1], strips, scale
        queries, k, v = _folded(q, k.shape[1], strips, scale), k.transpose(0, 1), v.transpose(0, 1)
        probabilities, outputs = [], []
        for (_, keys, mask), own in zip(strips, queries, strict=True):
            scores = own.bmm(k[:, keys].mT)
            scores[..., -mask.shape[1] :].add_(mask)
            probabilities.append(torch.softmax(scores, 2, out=scores))
            outputs.append(scores.bmm(v[:, keys]))
        ctx.save_for_backward(k, v, *queries, *probabilities)
        return _unfolded(outputs, ctx.group)

    @staticmethod
    def backward(ctx: Any, doutput: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        k, v, *saved = ctx.saved_tensors
        strips, dq, dk, dv = ctx.strips, [], torch.zeros_like(k), torch.zeros_like(v)
        slopes = _folded(doutput, len(k), strips, 1.0)
        for (_, keys, _), slope, q, p in zip(strips, slopes, saved[: len(strips)], saved[len(strips) :], strict=True):
            dscores = slope.bmm(v[:, keys].mT)
            torch._softmax_backward_data(dscores, p, 2, p.dtype, grad_input=dscores)
            dq.append(dscores.bmm(k[:, keys]))
            dk[:, keys].add_(dscores.mT.bmm(q))
            dv[:, keys].add_(p.mT.bmm(slope))
        return _unfolded(dq, ctx.group).mul_(ctx.scale), dk.transpose(0, 1), dv.transpose(0, 1), None, None
