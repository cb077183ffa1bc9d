"""Cuts a sampling step into calls of a few fixed shapes, for a backend that compiles a program for each shape.

A call's rows lie in blocks. A block reads each slot that any of its rows can see, once, so sequences that share a
prefix are put side by side. The slots come in tiles, and the number of tiles is data: no shape follows a
sequence's length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinsmith.core.training import Array


@dataclass(frozen=True, eq=False)
class Span:
    """The step's rows from `row` on are the last `count` tokens of the sequence in `slots`."""

    row: int
    count: int
    slots: Array


class Shape(NamedTuple):
    rows: int
    least: int  # with fewer rows than this, smaller calls are faster
    block: int  # rows, at most 32. Each is scored against the keys of them all, which is waste if they share none.
    tile: int  # slots

    def most_tiles(self, capacity: int) -> int:
        """Enough for the whole cache, and so for any one block."""
        return -(-capacity // self.tile) + self.rows // self.block


@dataclass(frozen=True, eq=False)
class Call:
    """Its rows are the first of its shape's, and the rest are padding."""

    shape: Shape
    rows: Array  # which of the step's rows each is
    positions: Array
    written: Array  # the slot of each
    bounds: Array  # [blocks + 1]: block i reads the tiles from bounds[i] up to bounds[i + 1]
    slots: Array  # [tiles, tile]
    seen_by: Array  # [tiles, tile]: bit j says that row j of the block sees the slot

    @classmethod
    def empty(cls, shape: Shape) -> "Call":
        none, bounds = np.zeros(0, np.int32), np.zeros(shape.rows // shape.block + 1, np.int32)
        slots = none.reshape(0, shape.tile)
        return cls(shape, none, none, none, bounds, slots, slots.astype(np.uint32))


class _Row(NamedTuple):
    span: Span
    position: int


def shape_for(shapes: Sequence[Shape], rows: int) -> Shape:
    """`shapes` are in order of size. The rows may take more than one call."""
    return [shape for shape in shapes if shape.least <= rows][-1]


def narrow_shapes(shapes: Sequence[Shape]) -> list[Shape]:
    """Those for decoding, whose blocks are the smallest. The others are for prompts."""
    return [shape for shape in shapes if shape.block == shapes[0].block]


def plan_calls(spans: Sequence[Span], shapes: Sequence[Shape], capacity: int) -> list[Call]:
    """In the order to run them."""
    narrow = narrow_shapes(shapes)
    lone = sorted(
        (span for span in spans if span.count == 1), key=lambda span: span.slots.tobytes()
    )
    decoding, prompts = _rows(lone), _rows([span for span in spans if span.count > 1])
    if shape_for(shapes, max(len(prompts), 1)) in narrow:
        return list(_calls(decoding + prompts, narrow, capacity))
    return [*_calls(decoding, narrow, capacity), *_calls(prompts, shapes, capacity)]


def _rows(spans: Sequence[Span]) -> list[_Row]:
    return [
        _Row(span, at)
        for span in spans
        for at in range(len(span.slots) - span.count, len(span.slots))
    ]


def _calls(rows: list[_Row], shapes: Sequence[Shape], capacity: int) -> Iterator[Call]:
    while rows:
        shape = shape_for(shapes, len(rows))
        reads, room = [], shape.most_tiles(capacity)
        for start in range(0, min(shape.rows, len(rows)), shape.block):
            read = _read(rows[start : start + shape.block], shape.tile)
            if (room := room - len(read[0])) < 0:
                break
            reads.append(read)
        taken, rows = rows[: len(reads) * shape.block], rows[len(reads) * shape.block :]
        counts = [len(slots) for slots, _ in reads] + [0] * (shape.rows // shape.block - len(reads))
        yield Call(
            shape,
            rows=np.array(
                [span.row + span.count - len(span.slots) + at for span, at in taken], np.int32
            ),
            positions=np.array([at for _, at in taken], np.int32),
            written=np.array([span.slots[at] for span, at in taken], np.int32),
            bounds=np.cumsum([0, *counts], dtype=np.int32),
            slots=np.concatenate([slots for slots, _ in reads]),
            seen_by=np.concatenate([seen_by for _, seen_by in reads]),
        )


def _read(block: Sequence[_Row], tile: int) -> tuple[Array, Array]:
    """The slots that a block reads and the rows that see each, both [tiles, tile]."""
    ends: dict[Span, list[tuple[int, int]]] = {}
    for bit, (span, position) in enumerate(block):
        ends.setdefault(span, []).append((position, 1 << bit))
    seen, bits = [], []
    for span, own in ends.items():
        last_seen_by = np.zeros(own[-1][0] + 1, np.int64)
        last_seen_by[[position for position, _ in own]] = [bit for _, bit in own]
        seen.append(span.slots[: len(last_seen_by)])
        bits.append(last_seen_by[::-1].cumsum()[::-1])
    slots, places = np.unique(np.concatenate(seen), return_inverse=True)
    seen_by = np.bincount(
        places, np.concatenate(bits)
    )  # no two spans have a bit in common, so sums are unions
    padding = np.zeros(-len(slots) % tile)
    return (
        np.concatenate([slots, padding]).astype(np.int32).reshape(-1, tile),
        np.concatenate([seen_by, padding]).astype(np.uint32).reshape(-1, tile),
    )
