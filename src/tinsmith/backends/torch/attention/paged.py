"""The sampler's attention, which reads and writes the paged KV cache.

`inference/paged_batch.py` plans a step as *tiles*, each some query rows with a range of one
sequence's keys. A wide tile has several rows, and a narrow tile has one. A row may be in one tile
of each kind, and then its two results are merged.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.attention.interface import AttentionOptions
from tinsmith.backends.torch.attention.partial import additive_mask, attend
from tinsmith.backends.torch.device import upload
from tinsmith.core.training import Array
from tinsmith.inference.paged_batch import (
    FIRST_ROW,
    KEY_START,
    KEY_STOP,
    NUM_ROWS,
    PagedBatch,
    TileSizes,
)

if TYPE_CHECKING:
    from tinsmith.backends.torch.kernels.paged_attention import PagedKernel

# For each attention layer, its keys and its values: [slots, kv_heads, head_dim].
LayerCaches: TypeAlias = Mapping[nn.Module, Sequence[Tensor]]

PLAIN_TILES = TileSizes(max_rows=128, min_saved_keys=768)
# These bound the memory of one call of the plain implementation.
_MAX_GATHERED_KEYS = 16384
_MAX_SCORES_PER_HEAD = 2**21


class DeviceBatch(NamedTuple):
    """A `PagedBatch` on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    table_rows: Tensor
    wide_tiles: Tensor
    narrow_tiles: Tensor


class PagedAttention:
    """The `Attention` of one sampling step. It also stores the step's keys and values."""

    def __init__(
        self, caches: LayerCaches, table: Tensor, batch: DeviceBatch, host_batch: PagedBatch | None
    ) -> None:
        """Appends the step's slots to `table`, which maps a sequence and a position to a slot.

        The plain implementation plans from `host_batch`. If that is None, the kernel is used.
        """
        table.index_put_((batch.table_rows, batch.positions), batch.slots.to(table.dtype))
        self._caches = caches
        self._table = table
        self._batch = batch
        self._host_batch = host_batch
        # Layers of the same kind share a plan.
        self._implementations: dict[Hashable, PagedKernel | _GatheredAttention] = {}

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        keys, values = self._caches[layer]
        keys.index_copy_(0, self._batch.slots, k)
        values.index_copy_(0, self._batch.slots, v)
        planned_window = options.window if self._host_batch else None
        kind = (q.shape, v.shape, planned_window)
        if kind not in self._implementations:
            self._implementations[kind] = self._new_implementation(q, v, options.window)
        return self._implementations[kind](q, keys, values, *options)

    def _new_implementation(
        self, q: Tensor, v: Tensor, window: int | None
    ) -> "PagedKernel | _GatheredAttention":
        if self._host_batch:
            return _GatheredAttention(q, v, self._table, self._host_batch, window)
        from tinsmith.backends.torch.kernels.paged_attention import PagedKernel

        batch = self._batch
        return PagedKernel(q, v, self._table, batch.positions, batch.wide_tiles, batch.narrow_tiles)


class _TileBatch(NamedTuple):
    """Tiles of about one size, which take one call of `attend`.

    The query heads that share a KV head go in as further queries, so each key is read once.
    """

    queries: Tensor  # Indices into [rows * heads], in the order [tiles, rows * group, kv_heads].
    slots: Tensor  # [tiles * keys]
    mask: Tensor  # [tiles, 1, rows * group, keys]
    partial: int = 0  # Which of a row's two partial results it computes.


class _GatheredAttention:
    """The plain implementation, which copies the keys and values that it reads from the cache."""

    def __init__(
        self, q: Tensor, v: Tensor, table: Tensor, batch: PagedBatch, window: int | None
    ) -> None:
        rows, heads, _ = q.shape
        _, kv_heads, value_dim = v.shape
        rows_in_tiles = batch.wide_tiles[:, NUM_ROWS].sum() + len(batch.narrow_tiles)
        self._needs_merge = rows_in_tiles > rows
        self._tile_batches = []
        for partial, tiles in enumerate((batch.wide_tiles, batch.narrow_tiles)):
            for similar in _group_by_size(_clip_to_window(tiles, batch.positions, window)):
                planned = _plan_tiles(similar, table, batch.positions, window, heads // kv_heads, q)
                self._tile_batches.append(planned._replace(partial=partial * self._needs_merge))
        num_partials = 2 if self._needs_merge else 1
        self._outputs = q.new_zeros(num_partials, rows * heads, value_dim)
        self._lse = q.new_full((2, rows * heads), -torch.inf, dtype=torch.float32)

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        rows, heads, key_dim = q.shape
        _, kv_heads, value_dim = values.shape
        q = q.reshape(-1, key_dim)
        for queries, slots, mask, partial in self._tile_batches:
            shape = (len(mask), -1, kv_heads)  # [tiles, queries or keys, kv_heads]
            output, lse = attend(
                q.index_select(0, queries).view(*shape, key_dim).transpose(1, 2),
                keys.index_select(0, slots).view(*shape, key_dim).transpose(1, 2),
                values.index_select(0, slots).view(*shape, value_dim).transpose(1, 2),
                mask,
                scale,
            )
            output = output.transpose(1, 2).reshape(-1, value_dim)
            self._outputs[partial].index_copy_(0, queries, output)
            if self._needs_merge or sinks is not None:
                self._lse[partial].index_copy_(0, queries, lse.transpose(1, 2).flatten())
        if self._needs_merge:
            wide_lse, narrow_lse = self._lse
            narrow_weight = torch.sigmoid(narrow_lse - wide_lse)[:, None]
            wide, narrow = self._outputs.float()
            output = torch.lerp(wide, narrow, narrow_weight).view(rows, heads, value_dim)
        else:
            output = self._outputs.view(rows, heads, value_dim).clone()
        if sinks is not None:
            lse = self._lse.logsumexp(0).view(rows, heads)
            output = output * torch.sigmoid(lse - sinks)[..., None]
        return output.to(q.dtype)


def _clip_to_window(tiles: Array, positions: Array, window: int | None) -> Array:
    """Drops the keys that no row of their tile sees, and then the tiles that have no keys left."""
    if window is None:
        return tiles
    tiles = tiles.copy()
    for tile in tiles:
        earliest_query = positions[tile[FIRST_ROW] : tile[FIRST_ROW] + tile[NUM_ROWS]].min()
        tile[KEY_START] = max(tile[KEY_START], earliest_query - window + 1)
    with_keys: Array = tiles[tiles[:, KEY_START] < tiles[:, KEY_STOP]]
    return with_keys


def _group_by_size(tiles: Array) -> Iterator[Array]:
    """Yields groups of tiles with the same number of rows and nearly the same number of keys.

    The first tile of a group has the most keys, and the others are padded to that.
    """
    for num_rows in np.unique(tiles[:, NUM_ROWS]).tolist():
        remaining = tiles[tiles[:, NUM_ROWS] == num_rows]
        remaining = remaining[np.argsort(remaining[:, KEY_START] - remaining[:, KEY_STOP])]
        max_keys = min(_MAX_GATHERED_KEYS, _MAX_SCORES_PER_HEAD // num_rows)
        while len(remaining):
            num_keys = remaining[:, KEY_STOP] - remaining[:, KEY_START]
            # A tile is similar if it has about two thirds of the longest one's keys, or more.
            num_similar = np.count_nonzero(3 * num_keys + 64 >= 2 * num_keys[0])
            count = max(min(num_similar, max_keys // num_keys[0]), 1)
            yield remaining[:count]
            remaining = remaining[count:]


def _plan_tiles(
    tiles: Array, table: Tensor, positions: Array, window: int | None, group_size: int, q: Tensor
) -> _TileBatch:
    """Makes the indices and the mask for one group of `_group_by_size`.

    Whatever is as long as the keys is made on the device, so the upload does not grow with them.
    """
    heads = q.shape[1]
    device = q.device
    rows = tiles[:, FIRST_ROW, None] + np.arange(tiles[0, NUM_ROWS])  # [tiles, rows]
    head_ids = np.arange(heads).reshape(-1, group_size).T  # [group_size, kv_heads]
    queries = rows[:, :, None, None] * heads + head_ids

    _, _, table_rows, key_starts, key_stops = upload(tiles, device)[:, :, None].unbind(1)
    num_keys = int(tiles[0, KEY_STOP] - tiles[0, KEY_START])
    key_positions = key_starts + torch.arange(num_keys, device=device)  # [tiles, keys]
    # Padding repeats a tile's own last key, because any other slot may hold NaN.
    slots = table[table_rows, torch.minimum(key_positions, key_stops - 1)]

    distances = upload(positions[rows], device)[:, :, None] - key_positions[:, None]
    visible = (distances >= 0) & (key_positions < key_stops)[:, None]  # [tiles, rows, keys]
    if window is not None:
        visible &= distances < window
    mask = additive_mask(visible, q.dtype)[:, :, None].expand(-1, -1, group_size, -1)
    mask = mask.flatten(1, 2)[:, None]
    return _TileBatch(upload(queries.ravel(), device), slots.flatten().long(), mask)
