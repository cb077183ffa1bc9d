"""Pads packs to one of a few sizes, and cuts their attention and their targets into pieces of a fixed shape.

It is for a backend that compiles a program for each shape.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tinsmith.core.training import Array
from tinsmith.packing.prefix_tree import Pack


class Feed(NamedTuple):
    """A pack for each replica, padded to one size and laid end to end. Nodes and tiles count within their own pack."""

    tokens: Array
    positions: Array
    subtree_end: Array  # as in `Pack`. A node of padding sees only itself.
    visits: Array  # [tiles, tiles of a pack]: for a tile of queries, the tiles of keys that it can see come first
    counts: Array  # [tiles]: how many those are


class Chunk(NamedTuple):
    """Some of each replica's targets, for one call of the output head."""

    nodes: Array  # [replicas, rows]
    rows: Array  # [replicas, targets]: which of `nodes` predicts the target
    targets: Array  # [replicas, targets]


def bucket(count: int) -> int:
    """16, 32, multiples of 64 up to 512, and from there four sizes to each doubling."""
    power = max(1 << (count - 1).bit_length(), 16)
    step = max(power // 8, min(power, 64))
    return -(-count // step) * step


def feed_of(packs: Sequence[Pack | None], largest_tile: int) -> Feed:
    size = bucket(max(len(pack.tokens) for pack in packs if pack))
    tile = math.gcd(size, largest_tile)
    tokens, positions = np.zeros((2, len(packs), size), np.int32)
    ends = np.tile(np.arange(1, size + 1, dtype=np.int32), (len(packs), 1))
    for replica, pack in enumerate(packs):
        if pack:
            for padded, part in (
                (tokens, pack.tokens),
                (positions, pack.positions),
                (ends, pack.subtree_end),
            ):
                padded[replica, : len(part)] = part
    starts = np.arange(0, size, tile)
    reach = ends.reshape(len(packs), 1, -1, tile).max(-1)
    seen = ((starts <= starts[:, None]) & (starts[:, None] < reach)).reshape(-1, len(starts))
    visits = np.argsort(~seen, kind="stable").astype(np.int32)
    return Feed(
        tokens.ravel(), positions.ravel(), ends.ravel(), visits, seen.sum(1, dtype=np.int32)
    )


def plan_chunks(
    pairs: Sequence[Array], most_rows: int, most_targets: int
) -> Iterator[tuple[Chunk, list[slice]]]:
    """`pairs` has each replica's [2, count] nodes and targets, sorted by node. The slices say which a chunk took."""
    starts = [0] * len(pairs)
    while any(start < each.shape[1] for start, each in zip(starts, pairs, strict=True)):
        chunk = Chunk(
            *(
                np.zeros((len(pairs), size), np.int32)
                for size in (most_rows, most_targets, most_targets)
            )
        )
        taken = []
        for replica, start in enumerate(starts):
            nodes, targets = pairs[replica][:, start : start + most_targets]
            distinct, rows = np.unique(nodes, return_inverse=True)
            count = int(np.searchsorted(rows, most_rows))
            chunk.nodes[replica, : min(len(distinct), most_rows)] = distinct[:most_rows]
            chunk.rows[replica, :count], chunk.targets[replica, :count] = (
                rows[:count],
                targets[:count],
            )
            taken.append(slice(start, start + count))
        starts = [part.stop for part in taken]
        yield chunk, taken
