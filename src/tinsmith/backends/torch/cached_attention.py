"""The sampler's attention: writes a step's keys and values to their slots, then carries out the planned reads."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tinsmith.backends.torch.attention import additive_mask
from tinsmith.planning.reads import Span, plan_reads

# For each attention layer, its keys and its values: [slots, heads, width].
Pool: TypeAlias = Mapping[nn.Module, tuple[Tensor, Tensor]]


class CachedAttention:
    def __init__(self, pool: Pool, spans: Sequence[Span], device: torch.device) -> None:
        self._pool = pool
        self._written = torch.from_numpy(np.concatenate([span.slots[-span.count :] for span in spans])).to(device)
        self._reads = plan_reads(spans)
        self._indices = [
            (torch.from_numpy(read.rows.ravel()).to(device), torch.from_numpy(read.slots.ravel()).to(device))
            for read in self._reads
        ]
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = self._pool[layer]
        keys.index_copy_(0, self._written, k)
        values.index_copy_(0, self._written, v)
        heads, width = k.shape[1:]
        repeats = q.shape[1] // heads
        output = q.new_empty(len(q), heads, repeats, v.shape[2])
        for index, (rows, slots) in enumerate(self._indices):
            groups, queries = self._reads[index].rows.shape
            # The query heads of one key head go in as further queries, so that each key is read once.
            folded = q.index_select(0, rows).view(groups, queries, heads, repeats, width).transpose(1, 2).flatten(2, 3)
            result = functional.scaled_dot_product_attention(
                folded,
                keys.index_select(0, slots).unflatten(0, (groups, -1)).transpose(1, 2),
                values.index_select(0, slots).unflatten(0, (groups, -1)).transpose(1, 2),
                attn_mask=self._mask(index, repeats, window, q),
                scale=scale,
            )
            output.index_copy_(0, rows, result.unflatten(2, (queries, repeats)).transpose(1, 2).flatten(0, 1))
        return output.flatten(1, 2)

    def _mask(self, index: int, repeats: int, window: int | None, like: Tensor) -> Tensor:
        if (index, repeats, window) not in self._masks:
            distance = self._reads[index].distance
            visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
            mask = additive_mask(visible, like).repeat_interleave(repeats, dim=1)
            self._masks[index, repeats, window] = mask.unsqueeze(1)
        return self._masks[index, repeats, window]
