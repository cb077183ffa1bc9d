"""Gives packs a few fixed shapes, for a backend that compiles a program for each shape."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tinsmith.core.training import Array
from tinsmith.packing.prefix_tree import Pack


class PaddedPacks(NamedTuple):
    """A pack for each replica, padded to one size and laid end to end.

    Indices of nodes and of tiles count within their own pack.
    """

    tokens: Array
    positions: Array
    subtree_end: Array  # as in `Pack`. A node of padding sees only itself.
    # [tiles, tiles of a pack]: for each tile of queries, the tiles of keys, the visible ones first.
    key_tiles: Array
    num_key_tiles: Array  # [tiles]: how many of those are visible


class HeadChunk(NamedTuple):
    """Some of each replica's targets, for one call of the output head."""

    nodes: Array  # [replicas, rows]: the nodes whose logits are computed
    rows: Array  # [replicas, targets]: the index in `nodes` of the node that predicts each target
    targets: Array  # [replicas, targets]: token ids


def bucket_size(num_tokens: int) -> int:
    """Rounds up to 16, 32, a multiple of 64 up to 512, or one of four sizes in each doubling."""
    next_power_of_two = max(1 << (num_tokens - 1).bit_length(), 16)
    step = max(next_power_of_two // 8, min(next_power_of_two, 64))
    return -(-num_tokens // step) * step


def pad_packs(packs: Sequence[Pack | None], max_tile_size: int) -> PaddedPacks:
    """Pads each replica's pack to one bucket, and lists the tiles that attention must visit."""
    size = bucket_size(max(len(pack.tokens) for pack in packs if pack))
    tokens = np.zeros((len(packs), size), np.int32)
    positions = np.zeros((len(packs), size), np.int32)
    subtree_end = np.tile(np.arange(1, size + 1, dtype=np.int32), (len(packs), 1))
    for replica, pack in enumerate(packs):
        if pack:
            num_nodes = len(pack.tokens)
            tokens[replica, :num_nodes] = pack.tokens
            positions[replica, :num_nodes] = pack.positions
            subtree_end[replica, :num_nodes] = pack.subtree_end

    # A tile of keys is visible to the queries from its own start up to its furthest subtree's end.
    tile_size = math.gcd(size, max_tile_size)
    key_starts = np.arange(0, size, tile_size)
    query_starts = key_starts[:, None]
    key_reach = subtree_end.reshape(len(packs), 1, -1, tile_size).max(-1)
    is_visible = (key_starts <= query_starts) & (query_starts < key_reach)
    is_visible = is_visible.reshape(-1, len(key_starts))
    key_tiles = np.argsort(~is_visible, kind="stable").astype(np.int32)
    num_key_tiles = is_visible.sum(1, dtype=np.int32)
    return PaddedPacks(
        tokens.ravel(), positions.ravel(), subtree_end.ravel(), key_tiles, num_key_tiles
    )


def plan_head_chunks(
    pairs: Sequence[Array], max_rows: int, max_targets: int
) -> Iterator[tuple[HeadChunk, list[slice]]]:
    """Yields chunks that cover every target once, each with the slice it took of each replica's.

    `pairs` has, for each replica, [2, targets]: the nodes, which are sorted, and the token ids.
    """
    num_replicas = len(pairs)
    counts = [replica_pairs.shape[1] for replica_pairs in pairs]
    starts = [0] * num_replicas
    while starts != counts:
        chunk = HeadChunk(
            nodes=np.zeros((num_replicas, max_rows), np.int32),
            rows=np.zeros((num_replicas, max_targets), np.int32),
            targets=np.zeros((num_replicas, max_targets), np.int32),
        )
        spans = []
        for replica, start in enumerate(starts):
            nodes, targets = pairs[replica][:, start : start + max_targets]
            distinct_nodes, rows = np.unique(nodes, return_inverse=True)
            distinct_nodes = distinct_nodes[:max_rows]
            count = int(np.searchsorted(rows, max_rows))  # the targets of those nodes
            chunk.nodes[replica, : len(distinct_nodes)] = distinct_nodes
            chunk.rows[replica, :count] = rows[:count]
            chunk.targets[replica, :count] = targets[:count]
            spans.append(slice(start, start + count))
        starts = [span.stop for span in spans]
        yield chunk, spans
