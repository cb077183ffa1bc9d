"""Attention over a pack's prefix trees as one FlexAttention kernel, which skips the tiles that no query can see."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tinsmith.backends.torch.attention import Options
from tinsmith.backends.torch.device import upload
from tinsmith.backends.torch.tree_attention import TreeAttention
from tinsmith.core.training import Array
from tinsmith.planning.tree import Pack

_TILE = 128
_LEAST_WIDTH = 16  # of a head, for the kernel


class FlexTreeAttention(TreeAttention):
    """A layer that has sinks, or very narrow heads, still goes a block at a time."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        super().__init__(pack, device)
        self._tile_mask = functools.cache(functools.partial(tile_mask, pack, device))

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if options.sink or min(k.shape[2], v.shape[2]) < _LEAST_WIDTH:
            return super().__call__(layer, q, k, v, options)
        padded = (functional.pad(each, (0, 0, 0, 0, 0, -len(q) % _TILE))[None].transpose(1, 2) for each in (q, k, v))
        kernel: Any = _compiled() if q.is_cuda else flex_attention
        mask = self._tile_mask(options.window)
        output: Tensor = kernel(*padded, block_mask=mask, scale=options.scale, enable_gqa=True)
        return output.squeeze(0).transpose(0, 1)[: len(q)]


def tile_mask(pack: Pack, device: torch.device, window: int | None) -> BlockMask:
    """For the pack padded to whole tiles, where padding sees only itself. No pair of nodes is visited to make it."""
    size = len(pack.tokens) + -len(pack.tokens) % _TILE
    ends = np.concatenate([pack.subtree_end, np.arange(len(pack.tokens), size) + 1])
    depths = np.pad(pack.positions, (0, size - len(pack.tokens)))
    horizons = depths - (window or size)  # a key must be deeper than this
    end, depth, horizon = (upload(each.astype(np.int32), device) for each in (ends, depths, horizons))

    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end[key]) & (depth[key] > horizon[query])

    def listed(chosen: Array) -> list[Tensor]:
        """For each tile of queries, how many tiles of keys are chosen, and all of them with those first."""
        tables = chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable")
        return [upload(each.astype(np.int32)[None, None], device) for each in tables]

    # [tiles of queries, tiles of keys]. A tile that is wholly visible needs no mask.
    ends, depths, horizons = (each.reshape(-1, _TILE) for each in (ends, depths, horizons))
    starts = np.arange(0, size, _TILE)
    first = starts[:, None]
    some = (starts <= first) & (first < ends.max(1)) & (depths.max(1) > horizons.min(1)[:, None])
    whole = (starts < first) & (first + _TILE <= ends.min(1)) & (depths.min(1) > horizons.max(1)[:, None])
    (counts, indices), (whole_counts, whole_indices) = listed(some & ~whole), listed(whole)
    return BlockMask.from_kv_blocks(counts, indices, whole_counts, whole_indices, _TILE, is_visible)


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention)
