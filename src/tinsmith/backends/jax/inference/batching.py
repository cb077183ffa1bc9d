"""Cuts a sampling step into batches of a few fixed shapes, since JAX compiles for each shape.

A batch has one row for each token, and its rows are grouped into blocks. A block reads each cache
slot that any of its rows can see, once, so sequences that share a prefix are put side by side.
The slots come in tiles. The number of tiles is data, so no shape follows a sequence's length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinsmith.core.training import Array


@dataclass(frozen=True, eq=False)
class SequenceRows:
    """A step's rows for one sequence, which are the last `count` of the tokens in `slots`."""

    first_row: int  # among the step's rows
    count: int
    slots: Array  # [length]: the KV cache's slot for each token of the sequence


class BatchShape(NamedTuple):
    """One of the shapes that the sampler compiles."""

    num_rows: int
    min_rows: int  # with fewer real rows than this, batches of a smaller shape are faster
    # The rows in a block, at most 32. Each is scored against the keys of them all, which is wasted
    # work if they share none.
    block_size: int
    tile_size: int  # the cache slots in a tile

    @property
    def num_blocks(self) -> int:
        return self.num_rows // self.block_size

    def max_tiles(self, capacity: int) -> int:
        """Returns a batch's limit on tiles, enough for the whole cache and so for any one block."""
        return -(-capacity // self.tile_size) + self.num_blocks


@dataclass(frozen=True, eq=False)
class StepBatch:
    """Some of a step's rows, for one call of the model. It is padded to `shape` on the devices."""

    shape: BatchShape
    rows: Array  # [rows]: the index of each among the step's rows
    positions: Array  # [rows]
    write_slots: Array  # [rows]: where each row's key and value go
    tile_bounds: Array  # [blocks + 1]: block i reads tiles tile_bounds[i] : tile_bounds[i + 1]
    read_slots: Array  # [tiles, tile_size]
    row_masks: Array  # [tiles, tile_size]: bit j is set if row j of the block sees the slot

    @classmethod
    def empty(cls, shape: BatchShape) -> "StepBatch":
        no_rows = np.zeros(0, np.int32)
        no_tiles = no_rows.reshape(0, shape.tile_size)
        tile_bounds = np.zeros(shape.num_blocks + 1, np.int32)
        return cls(
            shape, no_rows, no_rows, no_rows, tile_bounds, no_tiles, no_tiles.astype(np.uint32)
        )


class _Row(NamedTuple):
    sequence: SequenceRows
    position: int


class _BlockTiles(NamedTuple):
    """One block's part of the `StepBatch` fields with these names."""

    read_slots: Array
    row_masks: Array


def shape_for(shapes: Sequence[BatchShape], num_rows: int) -> BatchShape:
    """Returns the best of `shapes`, which ascend in size. The rows may need several batches."""
    return [shape for shape in shapes if shape.min_rows <= num_rows][-1]


def decode_shapes(shapes: Sequence[BatchShape]) -> list[BatchShape]:
    """Returns the shapes with the smallest blocks, which suit decoding. The rest suit prefill."""
    return [shape for shape in shapes if shape.block_size == shapes[0].block_size]


def plan_step_batches(
    sequences: Sequence[SequenceRows], shapes: Sequence[BatchShape], capacity: int
) -> list[StepBatch]:
    """Returns batches that cover every row once, in the order in which they must run."""
    decoding = [sequence for sequence in sequences if sequence.count == 1]
    decoding.sort(key=lambda sequence: sequence.slots.tobytes())  # so that shared prefixes adjoin
    decode_rows = _rows_of(decoding)
    prefill_rows = _rows_of([sequence for sequence in sequences if sequence.count > 1])
    small_shapes = decode_shapes(shapes)
    # A prefill that is too short for a shape of its own shares the decoding rows' batches.
    if shape_for(shapes, max(len(prefill_rows), 1)) in small_shapes:
        return list(_cut_into_batches(decode_rows + prefill_rows, small_shapes, capacity))
    return [
        *_cut_into_batches(decode_rows, small_shapes, capacity),
        *_cut_into_batches(prefill_rows, shapes, capacity),
    ]


def _rows_of(sequences: Sequence[SequenceRows]) -> list[_Row]:
    return [
        _Row(sequence, position)
        for sequence in sequences
        for position in range(len(sequence.slots) - sequence.count, len(sequence.slots))
    ]


def _cut_into_batches(
    rows: list[_Row], shapes: Sequence[BatchShape], capacity: int
) -> Iterator[StepBatch]:
    """Yields batches, each of which takes blocks until it runs out of rows or of tiles."""
    while rows:
        shape = shape_for(shapes, len(rows))
        blocks = []
        tiles_left = shape.max_tiles(capacity)
        for start in range(0, min(shape.num_rows, len(rows)), shape.block_size):
            block = _block_tiles(rows[start : start + shape.block_size], shape.tile_size)
            tiles_left -= len(block.read_slots)
            if tiles_left < 0:
                break
            blocks.append(block)
        num_rows = len(blocks) * shape.block_size
        yield _make_batch(shape, rows[:num_rows], blocks)
        rows = rows[num_rows:]


def _make_batch(shape: BatchShape, rows: list[_Row], blocks: list[_BlockTiles]) -> StepBatch:
    step_rows = [
        sequence.first_row + position - (len(sequence.slots) - sequence.count)
        for sequence, position in rows
    ]
    tile_counts = [len(block.read_slots) for block in blocks]
    tile_counts += [0] * (shape.num_blocks - len(blocks))
    return StepBatch(
        shape,
        rows=np.array(step_rows, np.int32),
        positions=np.array([position for _, position in rows], np.int32),
        write_slots=np.array([sequence.slots[position] for sequence, position in rows], np.int32),
        tile_bounds=np.cumsum([0, *tile_counts], dtype=np.int32),
        read_slots=np.concatenate([block.read_slots for block in blocks]),
        row_masks=np.concatenate([block.row_masks for block in blocks]),
    )


def _block_tiles(block: Sequence[_Row], tile_size: int) -> _BlockTiles:
    """Returns the distinct slots that a block's rows see, with the rows that see each."""
    # For each sequence, the bit in the row masks of its row at each position.
    bit_by_position: dict[SequenceRows, dict[int, int]] = {}
    for index, (sequence, position) in enumerate(block):
        bit_by_position.setdefault(sequence, {})[position] = 1 << index
    all_slots = []
    all_masks = []
    for sequence, bits in bit_by_position.items():
        length = max(bits) + 1
        own_bits = np.zeros(length, np.int64)
        own_bits[list(bits)] = list(bits.values())
        all_slots.append(sequence.slots[:length])
        # A slot is seen by the row at its own position and by all later ones.
        all_masks.append(own_bits[::-1].cumsum()[::-1])
    slots, slot_indices = np.unique(np.concatenate(all_slots), return_inverse=True)
    # No two sequences have a bit in common, so the sum of their masks is the union.
    masks = np.bincount(slot_indices, np.concatenate(all_masks))

    def to_tiles(values: Array, dtype: type) -> Array:
        padding = np.zeros(-len(values) % tile_size)
        return np.concatenate([values, padding]).astype(dtype).reshape(-1, tile_size)

    return _BlockTiles(to_tiles(slots, np.int32), to_tiles(masks, np.uint32))
