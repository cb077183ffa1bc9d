"""Groups a sampling step's attention into a few batched reads of the KV cache, each shared prefix read once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.training import Array
from tinsmith.planning.tree import common_prefix

_MAX_GROUP = 16  # each query of a group is scored against the others' keys too, which is cheap only for a few
_MIN_SHARED = 8
_MAX_KEYS = 16384  # in one read; bounds the copy that it makes


@dataclass(frozen=True, eq=False)
class Span:
    """The step's rows from `row` on are the last `count` tokens of the sequence in `slots`."""

    row: int
    count: int
    slots: Array


@dataclass(frozen=True, eq=False)
class Read:
    """One batched attention call. Padding repeats a group's own first slot, so no group touches another's memory."""

    rows: Array  # [groups, queries]
    slots: Array  # [groups, keys]
    distance: Array  # [groups, queries, keys]: how many positions back the key is; negative where it is not visible


def plan_reads(spans: Sequence[Span]) -> list[Read]:
    reads = [_prefill(span) for span in spans if span.count > 1]
    by_size: defaultdict[int, list[Read]] = defaultdict(list)
    for group, shared in _group_by_prefix([span for span in spans if span.count == 1]):
        by_size[len(group)].append(_decode(group, shared))
    for singles in by_size.values():
        singles.sort(key=lambda read: -read.slots.size)
        start = 0
        while start < len(singles):
            width, stop = singles[start].slots.size, start + 1
            limit = min(len(singles), start + _MAX_KEYS // width)
            while stop < limit and 3 * singles[stop].slots.size + 64 >= 2 * width:  # about a third padding at most
                stop += 1
            reads.append(_stack(singles[start:stop], width))
            start = stop
    return reads


def separate_read(spans: Sequence[Span], width: int) -> Read:
    """For spans of one token. Each is a group of its own, with its keys padded to `width`."""
    return _stack([_decode([span], len(span.slots)) for span in spans], width)


def _prefill(span: Span) -> Read:
    positions = np.arange(len(span.slots), dtype=np.int32)
    distance = positions[-span.count :, None] - positions
    return Read(np.arange(span.row, span.row + span.count)[None], span.slots[None], distance[None])


def _group_by_prefix(spans: list[Span]) -> list[tuple[list[Span], int]]:
    """Each group, with the number of leading slots that all of it shares."""
    groups: list[tuple[list[Span], int]] = []
    for span in sorted(spans, key=lambda span: span.slots.tobytes()):
        if groups and len(groups[-1][0]) < _MAX_GROUP:
            group, shared = groups[-1]
            common = common_prefix(group[0].slots[:shared], span.slots)
            # Joining saves one read of the common part, but the group then reads the rest of its prefix once a member.
            if common >= max(_MIN_SHARED, (shared - common) * (len(group) - 1)):
                group.append(span)
                groups[-1] = (group, common)
                continue
        groups.append(([span], len(span.slots)))
    return groups


def _decode(group: list[Span], shared: int) -> Read:
    slots = np.concatenate([group[0].slots[:shared], *(span.slots[shared:] for span in group)])
    distance = np.full((len(group), len(slots)), -1, np.int32)
    column = shared
    for row, span in enumerate(group):
        back, own = np.arange(len(span.slots) - 1, -1, -1), len(span.slots) - shared
        distance[row, :shared] = back[:shared]
        distance[row, column : column + own] = back[shared:]
        column += own
    return Read(np.array([[span.row for span in group]]), slots[None], distance[None])


def _stack(reads: list[Read], width: int) -> Read:
    rows = np.concatenate([read.rows for read in reads])
    slots = np.empty((len(reads), width), np.int64)
    distance = np.full((*rows.shape, width), -1, np.int32)
    for index, read in enumerate(reads):
        used = read.slots.size
        slots[index, :used], slots[index, used:] = read.slots[0], read.slots[0, 0]
        distance[index, :, :used] = read.distance[0]
    return Read(rows, slots, distance)
