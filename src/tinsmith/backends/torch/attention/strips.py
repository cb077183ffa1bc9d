"""Attention over a pack of short blocks on the CPU, as plain products on strips of queries, forward and backward.

PyTorch's fused kernel computes the scores twice, and on a short sequence skips none that the future hides.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.attention.partial import additive_mask
from tinsmith.packing.prefix_tree import Pack

_STRIP = 96  # queries
MOST_KEYS = 512  # of a block. The probabilities are kept for the backward pass, so this bounds what a token keeps.


class _Strip(NamedTuple):
    rows: int  # one for each query and each of the heads that share a key head
    keys: slice  # of all the blocks' keys, end to end
    mask: Tensor  # additive, for the last of those keys. Every row sees the others.


def suits_strips(pack: Pack) -> bool:
    return all(len(block.context) + block.stop - block.start <= MOST_KEYS for block in pack.blocks)


class Strips:
    """One pack's attention, for layers with one window and with `group_size` query heads to a key head."""

    def __init__(self, pack: Pack, window: int | None, group_size: int) -> None:
        shares_keys = any(len(block.context) for block in pack.blocks)
        self._keys = (
            torch.from_numpy(np.concatenate(list(map(pack.keys, pack.blocks))))
            if shares_keys
            else None
        )
        self._strips = []
        first = 0
        for block in pack.blocks:
            visible, context = pack.visible(block, window), len(block.context)
            edges = (
                np.linspace(0, len(visible), -(-len(visible) // _STRIP) + 1).astype(int).tolist()
            )
            for start, stop in itertools.pairwise(edges):
                own = visible[start:stop, : context + stop]
                partly_seen = own[:, own.all(0).argmin() :].repeat(group_size, 0)
                mask = additive_mask(torch.from_numpy(partly_seen), torch.float32)
                self._strips.append(_Strip(len(mask), slice(first, first + context + stop), mask))
            first += visible.shape[1]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Tensors are [tokens, heads, head_dim]."""
        if (
            self._keys is not None
        ):  # one gather for all blocks, as each slice's gradient would be as large as the pack
            k, v = k.index_select(0, self._keys), v.index_select(0, self._keys)
        output: Tensor = _StripsFunction.apply(q, k, v, self._strips, scale)
        return output


def _folded(x: Tensor, kv_heads: int) -> Tensor:
    """Returns [key heads, rows, head_dim], so that one product serves all the heads that share keys."""
    return torch.unflatten(x, 1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)


def _unfolded(parts: list[Tensor], group_size: int) -> Tensor:
    return torch.cat(
        [each.unflatten(1, (-1, group_size)).transpose(0, 1) for each in parts]
    ).flatten(1, 2)


class _StripsFunction(torch.autograd.Function):
    """Scores and the softmax are in fp32, and the other products in the dtype of the inputs."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, strips: list[_Strip], scale: float
    ) -> Tensor:
        ctx.strips = strips
        ctx.scale = scale
        ctx.group_size = q.shape[1] // k.shape[1]
        q, k, v = _folded(q, k.shape[1]), k.transpose(0, 1), v.transpose(0, 1)
        scaled_queries = (q.float() * scale).split_with_sizes([strip.rows for strip in strips], 1)
        wide_k = k.float().mT
        probabilities, outputs = [], []
        for (_, keys, mask), own_q in zip(strips, scaled_queries, strict=True):
            scores = own_q.bmm(wide_k[..., keys])
            scores[..., -mask.shape[1] :].add_(mask)
            probabilities.append(torch.softmax(scores, 2, out=scores).to(v.dtype))
            outputs.append(probabilities[-1].bmm(v[:, keys]))
        ctx.save_for_backward(q, k, v, *probabilities)
        return _unfolded(outputs, ctx.group_size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        q, k, v, *probabilities = ctx.saved_tensors
        rows = [strip.rows for strip in ctx.strips]
        by_strip = (
            _folded(grad, len(k)).split_with_sizes(rows, 1),
            q.split_with_sizes(rows, 1),
            probabilities,
        )
        grad_q, grad_k, grad_v = [], torch.zeros_like(k), torch.zeros_like(v)
        for (_, keys, _), own_grad, own_q, own in zip(ctx.strips, *by_strip, strict=True):
            grad_scores = own_grad.bmm(v[:, keys].mT)
            torch._softmax_backward_data(grad_scores, own, 2, own.dtype, grad_input=grad_scores)
            grad_q.append(grad_scores.bmm(k[:, keys]))
            grad_k[:, keys].add_(grad_scores.mT.bmm(own_q), alpha=ctx.scale)
            grad_v[:, keys].add_(own.mT.bmm(own_grad))
        grad_q_whole = _unfolded(grad_q, ctx.group_size).mul_(ctx.scale)
        return grad_q_whole, grad_k.transpose(0, 1), grad_v.transpose(0, 1), None, None
