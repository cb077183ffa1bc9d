"""Lays out a sampling step for paged attention, at a cost that does not depend on the sequences' lengths."""

import itertools
import weakref
from collections import abc
from typing import Any, NamedTuple

import numpy as np

from tinsmith.core.training import Array
from tinsmith.inference.sequence import Chunk, Sequence

# The columns of a tile: `NUM_ROWS` rows of the step from `FIRST_ROW` on attend to the positions from `KEY_START` up to
# `KEY_STOP` of the sequence in `TABLE_ROW`, as far as each row's own position and the layer's window allow.
FIRST_ROW, NUM_ROWS, TABLE_ROW, KEY_START, KEY_STOP = range(5)


class TileSizes(NamedTuple):
    """What suits an implementation of paged attention."""

    max_rows: int  # in a wide tile
    min_saved_keys: (
        int  # keys that reading a prompt once must save its group, to be worth merging two results
    )


class PagedBatch(NamedTuple):
    """A step's rows, and the tiles of its attention. A row is in at most one tile of each kind."""

    tokens: Array
    positions: Array  # in the sequence
    slots: Array  # that the rows' keys and values are written to
    table_rows: Array
    wide_tiles: Array  # [tiles, 5]: parts of prompts, and decoding rows that read the prompt which they share
    narrow_tiles: Array  # [tiles, 5]: one decoding row each, for the keys that are its own

    def padded(self, size: int, spare_slot: int, spare_table_row: int) -> "PagedBatch":
        """Returns a decoding step with `size` rows. The added rows attend to nothing, and write to spare places."""
        fills = 0, 0, spare_slot, spare_table_row, 0, 0
        sizes = size, size, size, size, size // 2, size
        return PagedBatch(*map(pad_rows, self, sizes, fills))


class Backfill(NamedTuple):
    """Slots that the device's table lacks, because their sequence is new there or they have moved."""

    table_row: int
    start: int
    slots: Array


class TableRows:
    """Assigns rows of the device's slot table. A row lists a sequence's slots, and a step only appends to it."""

    def __init__(self, num_rows: int) -> None:
        self._owners: list[abc.Callable[[], Sequence[Any] | None]] = [lambda: None] * num_rows
        self._last_used = np.zeros(num_rows, np.int64)
        self._steps = 0

    def clear(self) -> None:
        """Forgets what the table holds."""
        self._owners = [lambda: None] * len(self._owners)

    def assign(self, chunks: abc.Sequence[Chunk[Any]]) -> list[Backfill]:
        """Gives each chunk's sequence a row. The caller writes the backfills, and then the chunks' own slots."""
        self._steps += 1
        sequences = [chunk.sequence for chunk in chunks]
        has_row = [self._owners[sequence.table_row]() is sequence for sequence in sequences]
        self._last_used[[each.table_row for each in itertools.compress(sequences, has_row)]] = (
            self._steps
        )
        if not all(has_row):
            homeless = [
                sequence for sequence, has in zip(sequences, has_row, strict=True) if not has
            ]
            for sequence, row in zip(
                homeless, self._last_used.argsort(kind="stable").tolist(), strict=False
            ):
                sequence.table_row = row
                sequence.num_uploaded = 0
                self._owners[row] = weakref.ref(sequence)
                self._last_used[row] = self._steps
        backfills = []
        for chunk, sequence in zip(chunks, sequences, strict=True):
            if sequence.num_uploaded < chunk.start:
                missing = sequence.slots[sequence.num_uploaded : chunk.start]
                backfills.append(Backfill(sequence.table_row, sequence.num_uploaded, missing))
            sequence.num_uploaded = sequence.num_slots
        return backfills


def plan_batch(chunks: abc.Sequence[Chunk[Any]], sizes: TileSizes) -> PagedBatch:
    """Lays out chunks that have their table rows. Sequences that share a prompt should be next to each other."""
    counts = np.array([len(chunk.tokens) for chunk in chunks])
    starts = np.array([chunk.start for chunk in chunks])
    table_rows = np.array([chunk.sequence.table_row for chunk in chunks])
    first_rows = counts.cumsum() - counts
    tokens = np.array([token for chunk in chunks for token in chunk.tokens])
    slots = np.array([slot for chunk in chunks for slot in chunk.slots])
    positions = np.arange(len(tokens)) + np.repeat(starts - first_rows, counts)

    wide = []
    for index in np.flatnonzero(counts > 1).tolist():
        for offset in range(0, counts[index], sizes.max_rows):
            size = min(sizes.max_rows, counts[index] - offset)
            wide.append(
                (
                    first_rows[index] + offset,
                    size,
                    table_rows[index],
                    0,
                    starts[index] + offset + size,
                )
            )
    key_starts = np.zeros(len(chunks), np.int64)
    for first, size in _sharing_runs(chunks, sizes):
        shared = len(chunks[first].sequence.prompt)
        wide.append((first_rows[first], size, table_rows[first], 0, shared))
        key_starts[first : first + size] = shared
    narrow = np.stack([first_rows, counts, table_rows, key_starts, starts + 1], 1)[counts == 1]
    wide_tiles = np.array(wide, np.int64).reshape(-1, 5)
    return PagedBatch(tokens, positions, slots, np.repeat(table_rows, counts), wide_tiles, narrow)


def pad_rows(array: Array, size: int, fill: float = 0) -> Array:
    padded = np.full((size, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded


def _sharing_runs(
    chunks: abc.Sequence[Chunk[Any]], sizes: TileSizes
) -> abc.Iterator[tuple[int, int]]:
    """Yields the first chunk and the size of each run of decoding chunks that read their shared prompt together."""
    prompt_slots = [
        chunk.sequence.prompt_slot if len(chunk.tokens) == 1 and chunk.sequence.generated else -1
        for chunk in chunks
    ]
    start = 0
    for slot, run in itertools.groupby(prompt_slots):
        stop = start + len(list(run))
        for first in range(start, stop if slot >= 0 else start, sizes.max_rows):
            size = min(sizes.max_rows, stop - first)
            if (size - 1) * len(chunks[first].sequence.prompt) >= sizes.min_saved_keys:
                yield first, size
        start = stop
