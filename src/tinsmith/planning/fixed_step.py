"""Pads a sampling step's rows to regular shapes: a rectangle of rows by adapter, and few shapes for a recorded step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinsmith.core.training import Array
from tinsmith.planning.reads import Read, Span, separate_read

_LEAST_KEYS = 128
_MOST_KEYS = 2**16  # of all rows. Each row reads a shared prefix for itself, which past this costs more than it saves.


class FixedStep(NamedTuple):
    rows: Array  # which of the step's rows each is. They come first, and the padding repeats them.
    spans: list[Span]
    read: Read


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def fixed_step(spans: Sequence[Span]) -> FixedStep | None:
    """None for a step that is large, or has part of a prompt. A repeated row writes the same keys to the same slot."""
    rows = np.arange(power_of_two(len(spans))) % len(spans)
    width = power_of_two(max(_LEAST_KEYS, *(len(span.slots) for span in spans)))
    if len(rows) * width > _MOST_KEYS or any(span.count > 1 for span in spans):
        return None
    padded = [Span(row, 1, spans[index].slots) for row, index in enumerate(rows.tolist())]
    return FixedStep(rows, padded, separate_read(padded, width))


def grid_of(groups: Array, *, fixed: bool) -> tuple[Array, Array]:
    """The rows of each group, [groups, most rows] and padded with the first row; and each row's flat index in that."""
    counts = np.bincount(groups)
    width = int(counts.max(initial=1))
    filled = np.arange(power_of_two(width) if fixed else width) < counts[:, None]
    grid, cells = np.zeros(filled.shape, np.int64), np.empty(len(groups), np.int64)
    grid[filled] = order = np.argsort(groups, kind="stable")
    cells[order] = np.flatnonzero(filled)
    return grid, cells
