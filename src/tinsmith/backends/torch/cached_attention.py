"""The sampler's attention: writes a step's keys and values to their slots, then carries out the planned reads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.attention import Options, attend
from tinsmith.core.training import Array
from tinsmith.planning.reads import Read, Span

# For each attention layer, its keys and its values: [slots, heads, width].
Pool: TypeAlias = Mapping[nn.Module, tuple[Tensor, Tensor]]


class _Prepared(NamedTuple):
    """A read on the device. The query heads of one key head go in as further queries, so each key is read once."""

    groups: int
    queries: Tensor  # into [rows * query heads], in the order [groups, queries * repeats, key heads]
    slots: Tensor
    mask: Tensor


def attention_inputs(spans: Sequence[Span], reads: Sequence[Read]) -> list[Array]:
    """The slots that the rows write, and then three arrays for each read."""
    written = np.concatenate([span.slots[-span.count :] for span in spans])
    return [written, *(array for read in reads for array in (read.rows, read.slots, read.distance))]


class CachedAttention:
    def __init__(self, pool: Pool, *inputs: Tensor) -> None:
        """It takes the `attention_inputs` on the device, and nothing else passes between there and the host."""
        self._pool = pool
        self._written = inputs[0]
        self._reads = list(zip(inputs[1::3], inputs[2::3], inputs[3::3], strict=True))
        self._prepared: dict[tuple[int, int, int | None], tuple[list[_Prepared], Tensor]] = {}

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        keys, values = self._pool[layer]
        keys.index_copy_(0, self._written, k)
        values.index_copy_(0, self._written, v)
        (rows, query_heads, width), (_, heads, value_width) = q.shape, v.shape
        if (kind := (query_heads, heads, options.window)) not in self._prepared:
            reads = [_prepare(*read, *kind, like=q) for read in self._reads]
            self._prepared[kind] = reads, torch.cat([read.queries for read in reads]).argsort()

        (reads, places), q, results = self._prepared[kind], q.reshape(-1, width), []
        for groups, queries, slots, mask in reads:
            result = attend(
                q.index_select(0, queries).view(groups, -1, heads, width),
                keys.index_select(0, slots).view(groups, -1, heads, width),
                values.index_select(0, slots).view(groups, -1, heads, value_width),
                mask,
                options,
            )
            results.append(result.reshape(-1, value_width))
        output = torch.cat(results) if len(results) > 1 else results[0]
        return output.index_select(0, places).view(rows, query_heads, value_width)


def _prepare(
    rows: Tensor, slots: Tensor, distance: Tensor, query_heads: int, heads: int, window: int | None, *, like: Tensor
) -> _Prepared:
    repeats = query_heads // heads
    queries = rows[:, :, None, None] * query_heads + torch.arange(query_heads, device=like.device).view(heads, -1).T
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, :, None].expand(-1, -1, repeats, -1)
    return _Prepared(len(rows), queries.flatten(), slots.flatten(), mask.flatten(1, 2).unsqueeze(1))
