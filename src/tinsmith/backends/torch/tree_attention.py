"""Attention over a pack's prefix trees, a block at a time, so that its cost follows the trees and not the pack."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tinsmith.backends.torch.attention import Options, additive_mask, attend
from tinsmith.backends.torch.device import upload
from tinsmith.backends.torch.strip_attention import MOST_KEYS, Strip, plan_strips, strip_attention
from tinsmith.planning.tree import Block, Pack

_PIECE = 512  # queries


class TreeAttention:
    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._pack = pack
        keys = [pack.keys(block) for block in pack.blocks]
        self._query_counts = [block.stop - block.start for block in pack.blocks]
        self._key_counts = [len(nodes) for nodes in keys]
        shares = any(len(block.context) for block in pack.blocks)
        self._keys = upload(np.concatenate(keys), device) if shares else None
        self._masks: dict[Hashable, Tensor] = {}
        self._suits_strips = device.type == "cpu" and max(self._key_counts) <= MOST_KEYS
        self._strips: dict[Hashable, list[Strip]] = {}

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        # One gather and one split for all blocks: the gradient of a slice would be as large as the pack, for each.
        if self._keys is not None:
            k, v = k.index_select(0, self._keys), v.index_select(0, self._keys)
        if self._suits_strips and q.dtype == torch.float32 and not options.sink:
            if (kind := (options.window, q.shape[1] // k.shape[1])) not in self._strips:
                self._strips[kind] = list(plan_strips(self._pack, *kind, q))
            return strip_attention(q, k, v, self._strips[kind], options.scale)
        if q.is_cuda:  # the fused kernel that takes a mask wants as many key heads as query heads
            k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
        parts = self._pack.blocks, q.split(self._query_counts), k.split(self._key_counts), v.split(self._key_counts)
        return torch.cat([self._attend(block, q, k, v, options) for block, q, k, v in zip(*parts, strict=True)])

    def _attend(self, block: Block, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        context, window = len(block.context), options.window
        # The causal kernel skips half the work and needs no mask, which pays for idle queries over a short context.
        if block.is_chain and 2 * context <= len(q) and (window is None or len(k) <= window):
            q = functional.pad(q, (0, 0, 0, 0, context, 0)) if context else q
            output = attend(q[None], k[None], v[None], None, options).squeeze(0)
            return output[context:] if context else output
        if block.is_chain and len(q) > _PIECE:
            return self._attend_in_pieces(q, k, v, options)
        return attend(q[None], k[None], v[None], self._mask(block, window, q), options).squeeze(0)

    def _attend_in_pieces(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """A long chain. Its pieces share one mask, and each reads only the keys that its window reaches."""
        window = options.window or len(k)
        width = len(k) - max((len(k) - window) // _PIECE - 1, 0) * _PIECE  # so that slices of the mask are aligned
        if (width, window) not in self._masks:
            distances = np.arange(width - _PIECE, width)[:, None] - np.arange(width)
            self._masks[width, window] = additive_mask((distances >= 0) & (distances < window), q)
        outputs, stop = [], len(k)
        for piece in reversed(q.tensor_split(list(range((len(q) - 1) % _PIECE + 1, len(q), _PIECE)))):
            keys, mask = slice(max(stop - width, 0), stop), self._masks[width, window][-len(piece) :, -stop:]
            outputs.append(attend(piece[None], k[None, keys], v[None, keys], mask, options).squeeze(0))
            stop -= _PIECE
        return torch.cat(outputs[::-1])

    def _mask(self, block: Block, window: int | None, like: Tensor) -> Tensor:
        if (block, window) not in self._masks:
            self._masks[block, window] = additive_mask(self._pack.visible(block, window), like)
        return self._masks[block, window]
