"""Attention over a pack's prefix trees, a block at a time, so that its cost follows the trees and not the pack."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tinsmith.backends.torch.attention import Options, additive_mask, attend
from tinsmith.planning.tree import Block, Pack


class TreeAttention:
    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._pack = pack
        keys = [pack.keys(block) for block in pack.blocks]
        self._query_counts = [block.stop - block.start for block in pack.blocks]
        self._key_counts = [len(nodes) for nodes in keys]
        shares = any(len(block.context) for block in pack.blocks)
        self._keys = torch.from_numpy(np.concatenate(keys)).to(device) if shares else None
        self._masks: dict[tuple[Block, int | None], Tensor] = {}

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        # One gather and one split for all blocks: the gradient of a slice would be as large as the pack, for each.
        if self._keys is not None:
            k, v = k.index_select(0, self._keys), v.index_select(0, self._keys)
        if q.is_cuda:  # the fused kernel that takes a mask wants as many key heads as query heads
            k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
        parts = self._pack.blocks, q.split(self._query_counts), k.split(self._key_counts), v.split(self._key_counts)
        return torch.cat([self._attend(block, q, k, v, options) for block, q, k, v in zip(*parts, strict=True)])

    def _attend(self, block: Block, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        context, window = len(block.context), options.window
        # The causal kernel skips half the work and needs no mask, which pays for idle queries over a short context.
        causal = block.is_chain and 2 * context <= len(q) and (window is None or len(k) <= window)
        if causal and context:
            q = functional.pad(q, (0, 0, 0, 0, context, 0))
        output = attend(q[None], k[None], v[None], None if causal else self._mask(block, window, q), options).squeeze(0)
        return output[context:] if causal and context else output

    def _mask(self, block: Block, window: int | None, like: Tensor) -> Tensor:
        if (block, window) not in self._masks:
            visible, positions = self._pack.visible(block), self._pack.positions
            if window is not None:
                visible &= positions[block.start : block.stop, None] - window < positions[self._pack.keys(block)]
            self._masks[block, window] = additive_mask(visible, like)
        return self._masks[block, window]
