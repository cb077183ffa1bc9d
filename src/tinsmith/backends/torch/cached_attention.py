"""The sampler's attention: writes a step's keys and values to their slots, then carries out the planned reads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.attention import Options, additive_mask, attend
from tinsmith.planning.reads import Read, Span, plan_reads

# For each attention layer, its keys and its values: [slots, heads, width].
Pool: TypeAlias = Mapping[nn.Module, tuple[Tensor, Tensor]]


class _Prepared(NamedTuple):
    """A read on the device. The query heads of one key head go in as further queries, so each key is read once."""

    groups: int
    queries: Tensor  # into [rows * query heads], in the order [groups, queries * repeats, key heads]
    slots: Tensor
    mask: Tensor


class CachedAttention:
    def __init__(self, pool: Pool, spans: Sequence[Span], device: torch.device) -> None:
        self._pool = pool
        self._written = torch.from_numpy(np.concatenate([span.slots[-span.count :] for span in spans])).to(device)
        self._reads = plan_reads(spans)
        self._prepared: dict[tuple[int, int, int | None], list[_Prepared]] = {}

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        keys, values = self._pool[layer]
        keys.index_copy_(0, self._written, k)
        values.index_copy_(0, self._written, v)
        (rows, query_heads, width), (_, heads, value_width) = q.shape, v.shape
        if (kind := (query_heads, heads, options.window)) not in self._prepared:
            self._prepared[kind] = [_prepare(read, *kind, like=q) for read in self._reads]

        q, output = q.reshape(-1, width), q.new_empty(rows * query_heads, value_width)
        for groups, queries, slots, mask in self._prepared[kind]:
            result = attend(
                q.index_select(0, queries).view(groups, -1, heads, width),
                keys.index_select(0, slots).view(groups, -1, heads, width),
                values.index_select(0, slots).view(groups, -1, heads, value_width),
                mask,
                options,
            )
            output.index_copy_(0, queries, result.reshape(-1, value_width))
        return output.view(rows, query_heads, value_width)


def _prepare(read: Read, query_heads: int, heads: int, window: int | None, *, like: Tensor) -> _Prepared:
    repeats = query_heads // heads
    queries = read.rows[:, :, None, None] * query_heads + np.arange(query_heads).reshape(heads, repeats).T
    visible = read.distance >= 0 if window is None else (read.distance >= 0) & (read.distance < window)
    return _Prepared(
        groups=len(read.rows),
        queries=torch.from_numpy(queries.ravel()).to(like.device),
        slots=torch.from_numpy(read.slots.ravel()).to(like.device),
        mask=additive_mask(visible, like).repeat_interleave(repeats, dim=1).unsqueeze(1),
    )
