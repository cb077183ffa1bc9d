"""Attention that reads the KV cache in place, for decoding and for chunked prefill.

A program takes one tile of the step, one key head with all of its query heads, and one split of the tile's keys. It
writes a partial result, and a second kernel merges each row's partial results and its sink.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.kernels.common import (
    ALL_REGISTERS,
    LOG2_E,
    load_rows,
    online_softmax,
    padded,
    scaled_scores,
    store_rows,
)
from tinsmith.inference.paged_batch import TileSizes

_WIDE_QUERIES = {
    torch.bfloat16: 64,
    torch.float32: 16,
}  # in a wide tile: its rows times the query heads of a key head
_WANTED_PROGRAMS = (
    2048  # several for each multiprocessor, so that sequences of unequal length even out
)
_MOST_SPLITS = 32
_MOST_PARTIAL_ROWS = 8192  # rows times splits


def tile_sizes(group_size: int, dtype: torch.dtype) -> TileSizes:
    """Returns them for layers in which `group_size` query heads share a key head."""
    return TileSizes(
        max_rows=max(_WIDE_QUERIES[dtype] // triton.next_power_of_2(group_size), 1),
        min_saved_keys=64,
    )


class PagedKernel:
    """One step's launches, for layers of one shape. Their grids depend only on the sizes of the arguments."""

    def __init__(
        self, q: Tensor, v: Tensor, table: Tensor, positions: Tensor, wide: Tensor, narrow: Tensor
    ) -> None:
        """`q` and `v` are any such layer's, [rows, heads, head_dim]. The rest is as in `PagedBatch`."""
        (rows, heads, _), (_, kv_heads, value_dim) = q.shape, v.shape
        self._table = table
        self._positions = positions
        self._launches = []  # the tiles, the most rows in one, the first part that they write, and the splits
        parts = 0
        for tiles, max_rows in (
            (wide, tile_sizes(heads // kv_heads, q.dtype).max_rows),
            (narrow, 1),
        ):
            if len(tiles):
                wanted = triton.cdiv(_WANTED_PROGRAMS, len(tiles) * kv_heads)
                splits = max(min(wanted, _MOST_SPLITS, _MOST_PARTIAL_ROWS // rows), 1)
                self._launches.append((tiles, max_rows, parts, splits))
                parts += splits
        self._partials = q.new_empty(rows, heads, parts, value_dim, dtype=torch.float32)
        # Every layer writes the same entries, so those of no tile stay as they are.
        self._log_masses = q.new_full((rows, heads, parts), -torch.inf, dtype=torch.float32)

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """`keys` and `values` are the layer's cache, [slots, key heads, head_dim]."""
        q = q.contiguous()
        rows, heads, parts, value_dim = self._partials.shape
        _, kv_heads, key_dim = keys.shape
        group_block = triton.next_power_of_2(heads // kv_heads)
        key_bytes = padded(max(key_dim, value_dim)) * keys.itemsize
        for tiles, max_rows, first_part, splits in self._launches:
            _attend[len(tiles) * splits, kv_heads](
                q,
                keys,
                values,
                self._table,
                self._positions,
                tiles,
                self._partials,
                self._log_masses,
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
                KEY_BLOCK=padded(key_dim),
                VALUE_DIM=value_dim,
                VALUE_BLOCK=padded(value_dim),
                QUERIES=padded(max_rows * group_block),
                KEYS=64 if key_bytes <= 256 and keys.itemsize == 2 else 16,
                num_warps=8 if max_rows > 1 or keys.itemsize == 4 else 4,
                maxnreg=ALL_REGISTERS,
                num_stages=3,
            )
        output = q.new_empty(rows, heads, value_dim)
        _merge[(rows * heads,)](
            self._partials,
            self._log_masses,
            sinks,
            output,
            parts,
            HEADS=heads,
            VALUE_DIM=value_dim,
            VALUE_BLOCK=padded(value_dim),
            PARTS=4 if parts <= 4 else 16 if parts <= 16 else 2 * _MOST_SPLITS,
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
    log_masses_ptr,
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
    tile = tiles_ptr + tl.program_id(0) // splits * 5
    split = tl.program_id(0) % splits
    kv_head = tl.program_id(1)
    num_rows = tl.load(tile + 1)
    if num_rows == 0:
        return
    slots_ptr = table_ptr + tl.load(tile + 2) * table_stride
    key_start = tl.load(tile + 3).to(tl.int32)
    key_stop = tl.load(tile + 4).to(tl.int32)

    queries = tl.arange(0, QUERIES)
    is_query = (queries // GROUP_BLOCK < num_rows) & (queries % GROUP_BLOCK < GROUP)
    rows = tl.load(tile) + queries // GROUP_BLOCK
    heads = (rows * KV_HEADS + kv_head) * GROUP + queries % GROUP_BLOCK  # among those of all rows
    q = load_rows(q_ptr, heads * KEY_DIM, is_query, KEY_DIM, KEY_BLOCK)
    positions = tl.load(positions_ptr + rows, mask=is_query, other=2**30).to(tl.int32)
    if window is not None:
        key_start = tl.maximum(key_start, tl.min(positions) - window + 1)
    span = tl.cdiv(tl.maximum(key_stop - key_start, 0), splits * KEYS) * KEYS
    key_start += split * span
    key_stop = tl.minimum(key_stop, key_start + span)

    top = tl.full([QUERIES], float("-inf"), tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
    for block_start in range(key_start, key_stop, KEYS):
        key_positions = block_start + tl.arange(0, KEYS)
        is_key = key_positions < key_stop
        slots = tl.load(slots_ptr + key_positions, mask=is_key, other=0).to(tl.int64)
        places = slots * KV_HEADS + kv_head
        k = load_rows(keys_ptr, places * KEY_DIM, is_key, KEY_DIM, KEY_BLOCK)
        v = load_rows(values_ptr, places * VALUE_DIM, is_key, VALUE_DIM, VALUE_BLOCK)
        distances = positions[:, None] - key_positions[None, :]
        visible = is_key[None, :] & (distances >= 0)
        if window is not None:
            visible &= distances < window
        scores = tl.where(visible, scaled_scores(q, k, scale), float("-inf"))
        top, mass, total = online_softmax(scores, v, top, mass, total)

    places = heads * parts + first_part + split
    mass = tl.where(mass == 0, 1.0, mass)  # where no key was seen, and `top` is minus infinity
    store_rows(
        partials_ptr, places * VALUE_DIM, is_query, total / mass[:, None], VALUE_DIM, VALUE_BLOCK
    )
    tl.store(log_masses_ptr + places, top + tl.log2(mass), mask=is_query)


@triton.jit(do_not_specialize=["parts"])
def _merge(
    partials_ptr,
    log_masses_ptr,
    sinks_ptr,
    output_ptr,
    parts,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
):
    head = tl.program_id(0).to(tl.int64)  # among those of all rows
    places = head * parts + tl.arange(0, PARTS)
    log_masses = tl.load(
        log_masses_ptr + places, mask=tl.arange(0, PARTS) < parts, other=float("-inf")
    )
    partials = load_rows(
        partials_ptr, places * VALUE_DIM, log_masses != float("-inf"), VALUE_DIM, VALUE_BLOCK
    )
    sink = -1e30  # so that a row of padding, which has seen no key, comes out as zeros
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head % HEADS).to(tl.float32) * LOG2_E
    top = tl.maximum(tl.max(log_masses), sink)
    masses = tl.exp2(log_masses - top)
    output = tl.sum(partials * masses[:, None], 0) / (tl.sum(masses) + tl.exp2(sink - top))
    one = tl.arange(0, 1)
    store_rows(
        output_ptr, (head + one) * VALUE_DIM, one == 0, output[None, :], VALUE_DIM, VALUE_BLOCK
    )
