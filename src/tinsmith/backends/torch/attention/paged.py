"""The sampler's attention: writes a step's keys and values to their slots, and attends to the cache tile by tile."""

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

# For each attention layer, its keys and its values: [slots, key heads, head_dim].
LayerCaches: TypeAlias = Mapping[nn.Module, Sequence[Tensor]]

PLAIN_TILES = TileSizes(max_rows=128, min_saved_keys=768)
_MOST_GATHERED = (
    16384  # keys in one call of the plain implementation, which bounds the copy that it makes
)
_MOST_SCORES = 2**21  # for each head, likewise


class DeviceBatch(NamedTuple):
    """A `PagedBatch` on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    table_rows: Tensor
    wide_tiles: Tensor
    narrow_tiles: Tensor


class PagedAttention:
    """The `Attention` of one sampling step. Making it appends the step's slots to the table."""

    def __init__(
        self, caches: LayerCaches, table: Tensor, batch: DeviceBatch, plain: PagedBatch | None
    ) -> None:
        """The plain implementation needs the batch on the host too. Without that, the kernel is used."""
        table.index_put_((batch.table_rows, batch.positions), batch.slots.to(table.dtype))
        self._caches = caches
        self._table = table
        self._batch = batch
        self._plain = plain
        self._implementations: dict[Hashable, PagedKernel | _Gathering] = {}

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        keys, values = self._caches[layer]
        keys.index_copy_(0, self._batch.slots, k)
        values.index_copy_(0, self._batch.slots, v)
        kind = q.shape, v.shape, options.window if self._plain else None
        if kind not in self._implementations:
            self._implementations[kind] = self._implementation(q, v, options.window)
        return self._implementations[kind](q, keys, values, *options)

    def _implementation(
        self, q: Tensor, v: Tensor, window: int | None
    ) -> "PagedKernel | _Gathering":
        if self._plain:
            return _Gathering(q, v, self._table, self._plain, window)
        from tinsmith.backends.torch.kernels.paged_attention import PagedKernel

        batch = self._batch
        return PagedKernel(q, v, self._table, batch.positions, batch.wide_tiles, batch.narrow_tiles)


class _Read(NamedTuple):
    """Tiles of one size, as one call. The query heads of a key head go in as more queries, so a key is read once."""

    part: int  # which of a row's partial results it gives
    queries: Tensor  # into [rows * heads], in the order [tiles, rows * group_size, key heads]
    slots: Tensor  # [tiles * keys]
    mask: Tensor  # [tiles, 1, rows * group_size, keys]


class _Gathering:
    """The plain implementation, which copies the keys and values that it reads."""

    def __init__(
        self, q: Tensor, v: Tensor, table: Tensor, batch: PagedBatch, window: int | None
    ) -> None:
        (rows, heads, _), (_, kv_heads, value_dim) = q.shape, v.shape
        self._merges = batch.wide_tiles[:, NUM_ROWS].sum() + len(batch.narrow_tiles) > rows
        self._reads = []
        for part, tiles in enumerate((batch.wide_tiles, batch.narrow_tiles)):
            for alike in _batches(_within_window(tiles, batch.positions, window)):
                read = _plan_read(alike, table, batch.positions, window, heads // kv_heads, q)
                self._reads.append(read._replace(part=part * self._merges))
        self._outputs = q.new_zeros(1 + self._merges, rows * heads, value_dim)
        self._log_sums = q.new_full((2, rows * heads), -torch.inf, dtype=torch.float32)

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
        for part, queries, slots, mask in self._reads:
            tiles = len(mask)
            output, log_sums = attend(
                q.index_select(0, queries).view(tiles, -1, kv_heads, key_dim).transpose(1, 2),
                keys.index_select(0, slots).view(tiles, -1, kv_heads, key_dim).transpose(1, 2),
                values.index_select(0, slots).view(tiles, -1, kv_heads, value_dim).transpose(1, 2),
                mask,
                scale,
            )
            self._outputs[part].index_copy_(
                0, queries, output.transpose(1, 2).reshape(-1, value_dim)
            )
            if self._merges or sinks is not None:
                self._log_sums[part].index_copy_(0, queries, log_sums.transpose(1, 2).flatten())
        if self._merges:
            wide_log_sums, narrow_log_sums = self._log_sums
            narrow_share = torch.sigmoid(narrow_log_sums - wide_log_sums)[:, None]
            wide, narrow = self._outputs.float()
            output = torch.lerp(wide, narrow, narrow_share).view(rows, heads, value_dim)
        else:
            output = self._outputs.view(rows, heads, value_dim).clone()
        if sinks is not None:
            output = (
                output
                * torch.sigmoid(self._log_sums.logsumexp(0).view(rows, heads) - sinks)[..., None]
            )
        return output.to(q.dtype)


def _within_window(tiles: Array, positions: Array, window: int | None) -> Array:
    """Drops the keys that are too far back for every row of their tile, and the tiles that have no others."""
    if window is None:
        return tiles
    tiles = tiles.copy()
    for tile in tiles:
        earliest = positions[tile[FIRST_ROW] : tile[FIRST_ROW] + tile[NUM_ROWS]].min()
        tile[KEY_START] = max(tile[KEY_START], earliest - window + 1)
    in_sight: Array = tiles[tiles[:, KEY_START] < tiles[:, KEY_STOP]]
    return in_sight


def _batches(tiles: Array) -> Iterator[Array]:
    """Yields tiles that have the same number of rows, and so nearly the same number of keys that little is padding."""
    for num_rows in np.unique(tiles[:, NUM_ROWS]).tolist():
        alike = tiles[tiles[:, NUM_ROWS] == num_rows]
        alike = alike[np.argsort(alike[:, KEY_START] - alike[:, KEY_STOP])]
        while len(alike):
            lengths = alike[:, KEY_STOP] - alike[:, KEY_START]
            fitting = min(_MOST_GATHERED, _MOST_SCORES // num_rows) // lengths[0]
            count = max(min(np.count_nonzero(3 * lengths + 64 >= 2 * lengths[0]), fitting), 1)
            yield alike[:count]
            alike = alike[count:]


def _plan_read(
    tiles: Array, table: Tensor, positions: Array, window: int | None, group_size: int, q: Tensor
) -> _Read:
    """Only the tiles and their rows' positions are uploaded. All that is as long as the keys is made on the device."""
    heads, device = q.shape[1], q.device
    rows = tiles[:, FIRST_ROW, None] + np.arange(tiles[0, NUM_ROWS])
    queries = rows[:, :, None, None] * heads + np.arange(heads).reshape(-1, group_size).T
    _, _, table_rows, key_starts, key_stops = upload(tiles, device)[:, :, None].unbind(1)
    key_positions = key_starts + torch.arange(
        int(tiles[0, KEY_STOP] - tiles[0, KEY_START]), device=device
    )
    # Padding repeats a tile's own last key, so that no tile touches another's memory, which may hold NaN.
    slots = table[table_rows, torch.minimum(key_positions, key_stops - 1)]
    distances = upload(positions[rows], device)[:, :, None] - key_positions[:, None]
    visible = (distances >= 0) & (key_positions < key_stops)[:, None]
    if window is not None:
        visible &= distances < window
    mask = (
        additive_mask(visible, q.dtype)[:, :, None]
        .expand(-1, -1, group_size, -1)
        .flatten(1, 2)[:, None]
    )
    return _Read(0, upload(queries.ravel(), device), slots.flatten().long(), mask)
