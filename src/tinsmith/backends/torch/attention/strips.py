"""Attention over a pack of short blocks on the CPU, forward and backward.

Each block's queries are cut into *strips*, and a strip takes plain matrix products with the keys up
to its own end. On short sequences that beats PyTorch's flash kernel, which computes the scores
twice and skips none of those that the causal mask hides.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.attention.partial import additive_mask
from tinsmith.backends.torch.internals import softmax_backward_
from tinsmith.packing.prefix_tree import Pack

_STRIP_QUERIES = 96
# The most keys that a block may see. The probabilities are kept for the backward pass, so this
# bounds the memory of a token.
_MAX_KEYS = 512


class _Strip(NamedTuple):
    num_rows: int  # One for each query and each of the query heads that share a KV head.
    keys: slice  # An index into the keys of all blocks, concatenated.
    mask: Tensor  # Additive, and only for the last of those keys. Every row sees the others.


def suits_strips(pack: Pack) -> bool:
    """Returns whether all of a pack's blocks are short enough for `StripAttention`."""
    return all(len(block.context) + block.stop - block.start <= _MAX_KEYS for block in pack.blocks)


class StripAttention:
    """One pack's attention, for layers with one window and `group_size` query heads a KV head."""

    def __init__(self, pack: Pack, window: int | None, group_size: int) -> None:
        # These gather each block's keys. If no block sees another's, they are in place already.
        self._key_nodes = None
        if any(len(block.context) for block in pack.blocks):
            key_nodes = np.concatenate([pack.keys(block) for block in pack.blocks])
            self._key_nodes = torch.from_numpy(key_nodes)
        self._strips = []
        first_key = 0
        for block in pack.blocks:
            visible = pack.visible(block, window)  # [queries, keys]
            num_strips = math.ceil(len(visible) / _STRIP_QUERIES)
            bounds = np.linspace(0, len(visible), num_strips + 1).astype(int).tolist()
            for start, stop in itertools.pairwise(bounds):
                num_keys = len(block.context) + stop
                strip_visible = visible[start:stop, :num_keys]
                first_masked_key = strip_visible.all(0).argmin()
                tail_visible = strip_visible[:, first_masked_key:].repeat(group_size, 0)
                mask = additive_mask(torch.from_numpy(tail_visible), torch.float32)
                self._strips.append(_Strip(len(mask), slice(first_key, first_key + num_keys), mask))
            first_key += visible.shape[1]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Returns the attention output. All tensors are [tokens, heads, head_dim]."""
        if self._key_nodes is not None:
            # One gather serves all blocks, since the gradient of each is as large as the pack.
            k = k.index_select(0, self._key_nodes)
            v = v.index_select(0, self._key_nodes)
        output: Tensor = _StripAttentionFunction.apply(q, k, v, self._strips, scale)
        return output


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """Turns [tokens, heads, head_dim] into [kv_heads, tokens * group_size, head_dim]."""
    return torch.unflatten(x, 1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_token(strips: list[Tensor], group_size: int) -> Tensor:
    """Undoes `_by_kv_head` on each strip, and concatenates them."""
    by_token = [strip.unflatten(1, (-1, group_size)).transpose(0, 1) for strip in strips]
    return torch.cat(by_token).flatten(1, 2)


class _StripAttentionFunction(torch.autograd.Function):
    """Computes scores and the softmax in fp32, and the other products in the inputs' dtype."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, strips: list[_Strip], scale: float
    ) -> Tensor:
        kv_heads = k.shape[1]
        ctx.strips = strips
        ctx.scale = scale
        ctx.group_size = q.shape[1] // kv_heads
        q = _by_kv_head(q, kv_heads)
        k = k.transpose(0, 1)  # [kv_heads, keys, head_dim]
        v = v.transpose(0, 1)
        q_strips = (q.float() * scale).split_with_sizes([strip.num_rows for strip in strips], 1)
        k_transposed = k.float().mT
        all_probabilities = []
        outputs = []
        for strip, strip_q in zip(strips, q_strips, strict=True):
            scores = strip_q.bmm(k_transposed[..., strip.keys])
            scores[..., -strip.mask.shape[1] :].add_(strip.mask)
            probabilities = torch.softmax(scores, 2, out=scores).to(v.dtype)
            all_probabilities.append(probabilities)
            outputs.append(probabilities.bmm(v[:, strip.keys]))
        ctx.save_for_backward(q, k, v, *all_probabilities)
        return _by_token(outputs, ctx.group_size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        q, k, v, *all_probabilities = ctx.saved_tensors
        strip_rows = [strip.num_rows for strip in ctx.strips]
        grad_strips = _by_kv_head(grad, len(k)).split_with_sizes(strip_rows, 1)
        q_strips = q.split_with_sizes(strip_rows, 1)
        grad_q_strips = []
        grad_k = torch.zeros_like(k)
        grad_v = torch.zeros_like(v)
        for strip, strip_grad, strip_q, probabilities in zip(
            ctx.strips, grad_strips, q_strips, all_probabilities, strict=True
        ):
            grad_scores = strip_grad.bmm(v[:, strip.keys].mT)
            softmax_backward_(grad_scores, probabilities, 2)
            grad_q_strips.append(grad_scores.bmm(k[:, strip.keys]))
            grad_k[:, strip.keys].add_(grad_scores.mT.bmm(strip_q), alpha=ctx.scale)
            grad_v[:, strip.keys].add_(probabilities.mT.bmm(strip_grad))
        grad_q = _by_token(grad_q_strips, ctx.group_size).mul_(ctx.scale)
        return grad_q, grad_k.transpose(0, 1), grad_v.transpose(0, 1), None, None
