"""Lays out a sampling step for paged attention, at a cost that no sequence's length affects.

A step has a row for each token. Its attention is a list of *tiles*, in each of which some rows
attend to a range of one sequence's keys. The device keeps a *slot table*, with a row for each
sequence that lists its slots, and a step only appends to that.
"""

import itertools
import weakref
from collections import abc
from typing import Any, NamedTuple

import numpy as np

from tinsmith.core.training import Array
from tinsmith.inference.sequence import Chunk, Sequence

# The columns of a tile. `NUM_ROWS` rows of the step, from `FIRST_ROW` on, attend to the positions
# from `KEY_START` up to `KEY_STOP` of the sequence in `TABLE_ROW`, as far as each row's own
# position and the layer's window allow.
FIRST_ROW, NUM_ROWS, TABLE_ROW, KEY_START, KEY_STOP = range(5)


class TileSizes(NamedTuple):
    """The tiles that suit an implementation of paged attention."""

    max_rows: int  # in a wide tile
    # Decoding rows read a shared prompt in one wide tile only if that saves this many reads of
    # keys, because each row then has two partial results to merge.
    min_saved_keys: int


class PagedBatch(NamedTuple):
    """A step's rows, and the tiles of its attention.

    A *wide* tile has several rows, and a *narrow* one has one. A row is in at most one of each.
    """

    tokens: Array  # [rows]
    positions: Array  # [rows], in the sequence
    slots: Array  # [rows], that the rows' keys and values are written to
    table_rows: Array  # [rows], where the slot table lists each row's sequence
    wide_tiles: Array  # [tiles, 5]: parts of prompts, and decoding rows that read a shared prompt
    narrow_tiles: Array  # [tiles, 5]: one decoding row each, for the keys that are its own

    def padded(self, size: int, spare_slot: int, spare_table_row: int) -> "PagedBatch":
        """Pads a decoding step with rows that attend to nothing and write to spare places."""
        return PagedBatch(
            tokens=pad_rows(self.tokens, size),
            positions=pad_rows(self.positions, size),
            slots=pad_rows(self.slots, size, spare_slot),
            table_rows=pad_rows(self.table_rows, size, spare_table_row),
            wide_tiles=pad_rows(self.wide_tiles, size // 2),  # each has at least two rows
            narrow_tiles=pad_rows(self.narrow_tiles, size),
        )


class Backfill(NamedTuple):
    """Slots that the device's table lacks, because their sequence is new or they have moved."""

    table_row: int
    start: int
    slots: Array


class TableRows:
    """Assigns the rows of the device's slot table to sequences, reusing the least recently used."""

    def __init__(self, num_rows: int) -> None:
        # A weak reference to each row's sequence.
        self._owners: list[abc.Callable[[], Sequence[Any] | None]] = [lambda: None] * num_rows
        self._last_used = np.zeros(num_rows, np.int64)
        self._num_steps = 0

    def clear(self) -> None:
        """Forgets what the table holds."""
        self._owners = [lambda: None] * len(self._owners)

    def assign(self, chunks: abc.Sequence[Chunk[Any]]) -> list[Backfill]:
        """Gives each chunk's sequence a row, and returns the earlier slots that those rows lack.

        The caller writes these backfills to the table, and then the chunks' own slots.
        """
        self._num_steps += 1
        rows_in_use = []
        without_row = []
        for chunk in chunks:
            if self._owners[chunk.sequence.table_row]() is chunk.sequence:
                rows_in_use.append(chunk.sequence.table_row)
            else:
                without_row.append(chunk.sequence)
        self._last_used[rows_in_use] = self._num_steps
        if without_row:
            oldest_rows = self._last_used.argsort(kind="stable").tolist()
            for sequence, row in zip(without_row, oldest_rows, strict=False):
                sequence.table_row = row
                sequence.num_uploaded = 0
                self._owners[row] = weakref.ref(sequence)
                self._last_used[row] = self._num_steps

        backfills = []
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.num_uploaded < chunk.start:
                missing = sequence.slots[sequence.num_uploaded : chunk.start]
                backfills.append(Backfill(sequence.table_row, sequence.num_uploaded, missing))
            sequence.num_uploaded = sequence.num_slots
        return backfills


def plan_paged_batch(chunks: abc.Sequence[Chunk[Any]], sizes: TileSizes) -> PagedBatch:
    """Lays out chunks that have their table rows. Those that share a prompt should be adjacent."""
    counts = np.array([len(chunk.tokens) for chunk in chunks])
    starts = np.array([chunk.start for chunk in chunks])
    table_rows = np.array([chunk.sequence.table_row for chunk in chunks])
    first_rows = counts.cumsum() - counts  # like the three above, one for each chunk
    tokens = np.array([token for chunk in chunks for token in chunk.tokens])
    slots = np.array([slot for chunk in chunks for slot in chunk.slots])
    positions = np.arange(len(tokens)) + np.repeat(starts - first_rows, counts)

    wide = []
    for index in np.flatnonzero(counts > 1).tolist():  # the chunks of prompts
        for offset in range(0, counts[index], sizes.max_rows):
            num_rows = min(sizes.max_rows, counts[index] - offset)
            key_stop = starts[index] + offset + num_rows
            wide.append((first_rows[index] + offset, num_rows, table_rows[index], 0, key_stop))
    # A decoding row's narrow tile starts after the keys that a wide tile has read for it.
    own_key_starts = np.zeros(len(chunks), np.int64)
    for first, num_rows in _runs_sharing_a_prompt(chunks, sizes):
        prompt_length = len(chunks[first].sequence.prompt)
        wide.append((first_rows[first], num_rows, table_rows[first], 0, prompt_length))
        own_key_starts[first : first + num_rows] = prompt_length
    wide_tiles = np.array(wide, np.int64).reshape(-1, 5)
    chunk_tiles = np.stack([first_rows, counts, table_rows, own_key_starts, starts + 1], 1)
    narrow_tiles = chunk_tiles[counts == 1]
    return PagedBatch(
        tokens, positions, slots, np.repeat(table_rows, counts), wide_tiles, narrow_tiles
    )


def pad_rows(array: Array, size: int, fill: float = 0) -> Array:
    """Returns a copy of an array whose first axis is extended to `size` with `fill`."""
    padded = np.full((size, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded


def _runs_sharing_a_prompt(
    chunks: abc.Sequence[Chunk[Any]], sizes: TileSizes
) -> abc.Iterator[tuple[int, int]]:
    """Yields the start and size of each run of decoding chunks that read their prompt once."""
    prompt_slots = [
        chunk.sequence.prompt_slot if len(chunk.tokens) == 1 and chunk.sequence.generated else -1
        for chunk in chunks
    ]
    start = 0
    for prompt_slot, run in itertools.groupby(prompt_slots):
        stop = start + len(list(run))
        if prompt_slot >= 0:
            for first in range(start, stop, sizes.max_rows):
                size = min(sizes.max_rows, stop - first)
                saved_keys = (size - 1) * len(chunks[first].sequence.prompt)
                if saved_keys >= sizes.min_saved_keys:
                    yield first, size
        start = stop
