"""Attention that reads the paged KV cache in place, for decoding and for chunked prefill.

As in Flash-Decoding, a program takes one tile of the step, one KV head with all of its query heads,
and one split of the tile's keys. It writes a partial result with its log-sum-exp (`lse`) in base 2.
A second kernel merges each row's partial results, its *parts*, and its sink.

A wide tile is several rows that read the same keys, such as a shared prompt. A narrow tile is one
row. `inference/paged_batch.py` plans them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.kernels.common import (
    LOG2_E,
    MAX_REGISTERS,
    block_size,
    load_rows,
    online_softmax,
    scaled_scores,
    store_rows,
)
from tinsmith.inference.paged_batch import TileSizes

# The queries in a wide tile, which are its rows times the query heads that share a KV head.
_WIDE_QUERIES = {torch.bfloat16: 64, torch.float32: 16}
# This is several programs for each multiprocessor, so that unequal sequences even out.
_WANTED_PROGRAMS = 2048
_MAX_SPLITS = 32
_MAX_PARTIAL_ROWS = 8192  # This bounds rows times splits.


def tile_sizes(group_size: int, dtype: torch.dtype) -> TileSizes:
    """Returns the tile sizes for layers in which `group_size` query heads share a KV head."""
    return TileSizes(
        max_rows=max(_WIDE_QUERIES[dtype] // triton.next_power_of_2(group_size), 1),
        min_saved_keys=64,
    )


class _Launch(NamedTuple):
    """One launch of `_attend`, for either the wide or the narrow tiles."""

    tiles: Tensor
    max_rows: int  # The most rows in one tile.
    first_part: int  # The index of its first partial result, among those of a row.
    splits: int  # The number of programs among which a tile's keys are divided.


class PagedKernel:
    """One step's attention, for layers of one shape. Its grids depend only on tensors' sizes."""

    def __init__(
        self, q: Tensor, v: Tensor, table: Tensor, positions: Tensor, wide: Tensor, narrow: Tensor
    ) -> None:
        """`q` and `v` are those of any such layer. The other tensors are as in `PagedBatch`."""
        rows, heads, _ = q.shape
        _, kv_heads, value_dim = v.shape
        self._table = table
        self._positions = positions
        self._launches = []
        parts = 0
        wide_rows = tile_sizes(heads // kv_heads, q.dtype).max_rows
        for tiles, max_rows in ((wide, wide_rows), (narrow, 1)):
            if len(tiles):
                wanted = triton.cdiv(_WANTED_PROGRAMS, len(tiles) * kv_heads)
                splits = max(min(wanted, _MAX_SPLITS, _MAX_PARTIAL_ROWS // rows), 1)
                self._launches.append(_Launch(tiles, max_rows, parts, splits))
                parts += splits
        self._partials = q.new_empty(rows, heads, parts, value_dim, dtype=torch.float32)
        # Every layer writes the same entries, so those that no tile writes keep this value.
        self._lse = q.new_full((rows, heads, parts), -torch.inf, dtype=torch.float32)

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Returns [rows, heads, value_dim]. `keys` and `values` are [slots, kv_heads, head_dim]."""
        q = q.contiguous()
        rows, heads, parts, value_dim = self._partials.shape
        _, kv_heads, key_dim = keys.shape
        group_block = triton.next_power_of_2(heads // kv_heads)
        key_bytes = block_size(max(key_dim, value_dim)) * keys.itemsize
        for tiles, max_rows, first_part, splits in self._launches:
            _attend[len(tiles) * splits, kv_heads](
                q,
                keys,
                values,
                self._table,
                self._positions,
                tiles,
                self._partials,
                self._lse,
                self._table.stride(0),
                first_part,
                splits,
                parts,
                scale,
                window,
                KV_HEADS=kv_heads,
                GROUP=heads // kv_heads,
                GROUP_BLOCK=group_block,
                KEY_DIM=key_dim,
                KEY_BLOCK=block_size(key_dim),
                VALUE_DIM=value_dim,
                VALUE_BLOCK=block_size(value_dim),
                QUERIES=block_size(max_rows * group_block),
                KEYS=64 if key_bytes <= 256 and keys.itemsize == 2 else 16,
                num_warps=8 if max_rows > 1 or keys.itemsize == 4 else 4,
                maxnreg=MAX_REGISTERS,
                num_stages=3,
            )
        output = q.new_empty(rows, heads, value_dim)
        # Each value of `PARTS` is compiled separately, so there are only three.
        if parts <= 4:
            parts_block = 4
        elif parts <= 16:
            parts_block = 16
        else:
            parts_block = 2 * _MAX_SPLITS
        _merge[(rows * heads,)](
            self._partials,
            self._lse,
            sinks,
            output,
            parts,
            HEADS=heads,
            VALUE_DIM=value_dim,
            VALUE_BLOCK=block_size(value_dim),
            PARTS=parts_block,
            num_warps=1 if parts <= 16 else 4,
        )
        return output


@triton.jit(do_not_specialize=["table_stride", "first_part", "splits", "parts", "window"])
def _attend(
    q_ptr,
    keys_ptr,
    values_ptr,
    table_ptr,
    positions_ptr,
    tiles_ptr,
    partials_ptr,
    lse_ptr,
    table_stride,
    first_part,
    splits,
    parts,
    scale,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    # A tile is five numbers: its first row, its rows, its table row, and its keys' start and stop.
    tile = tiles_ptr + tl.program_id(0) // splits * 5
    split = tl.program_id(0) % splits
    kv_head = tl.program_id(1)
    num_rows = tl.load(tile + 1)
    if num_rows == 0:
        return
    slots_ptr = table_ptr + tl.load(tile + 2) * table_stride
    key_start = tl.load(tile + 3).to(tl.int32)
    key_stop = tl.load(tile + 4).to(tl.int32)

    # A query is one head of one row. Each row's `GROUP` heads are padded to `GROUP_BLOCK`.
    queries = tl.arange(0, QUERIES)
    is_query = (queries // GROUP_BLOCK < num_rows) & (queries % GROUP_BLOCK < GROUP)
    rows = tl.load(tile) + queries // GROUP_BLOCK
    heads = (rows * KV_HEADS + kv_head) * GROUP + queries % GROUP_BLOCK  # Into [rows * heads].
    q = load_rows(q_ptr, heads * KEY_DIM, is_query, KEY_DIM, KEY_BLOCK)
    positions = tl.load(positions_ptr + rows, mask=is_query, other=2**30).to(tl.int32)
    if window is not None:
        key_start = tl.maximum(key_start, tl.min(positions) - window + 1)
    keys_per_split = tl.cdiv(tl.maximum(key_stop - key_start, 0), splits * KEYS) * KEYS
    key_start += split * keys_per_split
    key_stop = tl.minimum(key_stop, key_start + keys_per_split)

    row_max = tl.full([QUERIES], float("-inf"), tl.float32)
    row_sum = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
    for block_start in range(key_start, key_stop, KEYS):
        key_positions = block_start + tl.arange(0, KEYS)
        is_key = key_positions < key_stop
        slots = tl.load(slots_ptr + key_positions, mask=is_key, other=0).to(tl.int64)
        kv_ids = slots * KV_HEADS + kv_head
        k = load_rows(keys_ptr, kv_ids * KEY_DIM, is_key, KEY_DIM, KEY_BLOCK)
        v = load_rows(values_ptr, kv_ids * VALUE_DIM, is_key, VALUE_DIM, VALUE_BLOCK)
        distances = positions[:, None] - key_positions[None, :]
        visible = is_key[None, :] & (distances >= 0)
        if window is not None:
            visible &= distances < window
        scores = tl.where(visible, scaled_scores(q, k, scale), float("-inf"))
        row_max, row_sum, acc = online_softmax(scores, v, row_max, row_sum, acc)

    partial_ids = heads * parts + first_part + split
    # A query that saw no key has a sum of zero, and its maximum is still minus infinity.
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    store_rows(
        partials_ptr,
        partial_ids * VALUE_DIM,
        is_query,
        acc / row_sum[:, None],
        VALUE_DIM,
        VALUE_BLOCK,
    )
    tl.store(lse_ptr + partial_ids, row_max + tl.log2(row_sum), mask=is_query)


@triton.jit(do_not_specialize=["parts"])
def _merge(
    partials_ptr,
    lse_ptr,
    sinks_ptr,
    output_ptr,
    parts,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Merges the partial results of one head of one row."""
    head = tl.program_id(0).to(tl.int64)  # An index into [rows * heads].
    partial_ids = head * parts + tl.arange(0, PARTS)
    lse = tl.load(lse_ptr + partial_ids, mask=tl.arange(0, PARTS) < parts, other=float("-inf"))
    partials = load_rows(
        partials_ptr, partial_ids * VALUE_DIM, lse != float("-inf"), VALUE_DIM, VALUE_BLOCK
    )
    sink = -1e30  # With this, a row of padding, which has seen no key, comes out as zeros.
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head % HEADS).to(tl.float32) * LOG2_E
    row_max = tl.maximum(tl.max(lse), sink)
    weights = tl.exp2(lse - row_max)
    output = tl.sum(partials * weights[:, None], 0) / (tl.sum(weights) + tl.exp2(sink - row_max))
    one = tl.arange(0, 1)
    store_rows(
        output_ptr, (head + one) * VALUE_DIM, one == 0, output[None, :], VALUE_DIM, VALUE_BLOCK
    )
