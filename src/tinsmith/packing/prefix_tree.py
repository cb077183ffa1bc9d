"""Folds sequences into prefix trees, so that each distinct prefix is computed once, and cuts them to a token budget."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.training import Array

# Below this many queries an attention call costs more than the arithmetic that merging its neighbours wastes.
_SMALL_BLOCK = 64
_NODES_PER_REPEATED = 11  # in a pack, for each one that the next pack has again


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive nodes whose attention is one call. All that they can see is each other and `context`."""

    start: int
    stop: int
    context: Array  # the ancestors of node `start`
    is_chain: bool  # each node is the parent of the next


@dataclass(frozen=True, eq=False)
class Pack:
    """One micro-batch: a forest of prefix trees, with its nodes in depth-first order."""

    members: list[int]  # which of the request's sequences it holds
    paths: list[Array]  # for each member, the node of each of its tokens
    tokens: Array
    positions: Array
    subtree_end: Array  # node j is node i or its ancestor exactly when j <= i < subtree_end[j]
    blocks: list[Block]

    def keys(self, block: Block) -> Array:
        return np.concatenate([block.context, np.arange(block.start, block.stop)])

    def visible(self, block: Block, window: int | None = None) -> Array:
        """[queries, keys]: whether the key is on the query's path, and fewer than `window` positions back."""
        queries, keys = np.arange(block.start, block.stop)[:, None], self.keys(block)
        visible: Array = (keys <= queries) & (queries < self.subtree_end[keys])
        if window is not None:
            visible &= self.positions[queries] - window < self.positions[keys]
        return visible


def common_prefix(a: Array, b: Array) -> int:
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length


def sort_by_prefix(sequences: Sequence[Array]) -> tuple[list[int], list[int], list[int]]:
    """An order, and in that order each sequence's length and how many tokens it shares with the one before it."""
    # Sorted, each sequence shares the most with the one before it, and the new tokens come in depth-first order.
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u8").tobytes())
    lengths = [len(sequences[i]) for i in order]
    shared = [0] + [common_prefix(sequences[a], sequences[b]) for a, b in itertools.pairwise(order)]
    return order, lengths, shared


def plan_packs(
    sequences: Sequence[Array], budget: int, most: int | None = None, *, stretch: int = 0
) -> Iterator[Pack]:
    """Yields packs of at most `budget` nodes and `most` sequences. A sequence over half the budget may make one larger.

    A cut computes the prefix that it splits twice. So a pack grows past the budget, up to `stretch` nodes, until that
    prefix is small beside it: all packs together then have at most 1.1 times the distinct tokens.
    """
    order, lengths, shared = sort_by_prefix(sequences)
    start = 0
    while start < len(order):
        stop = _end_of_pack(lengths, shared, start, budget)
        size = sum(lengths[start:stop]) - sum(shared[start + 1 : stop])
        while stop < len(order) and _NODES_PER_REPEATED * shared[stop] > size:
            size += lengths[stop] - shared[stop]
            if size > stretch:
                break
            stop += 1
        stop = min(stop, start + (most or len(order)))
        yield _fold(sequences, order[start:stop], [0, *shared[start + 1 : stop]])
        start = stop


def _end_of_pack(lengths: list[int], shared: list[int], start: int, budget: int) -> int:
    size = lengths[start]
    best: int | None = None
    for cut in range(start + 1, len(lengths)):
        # A cut recomputes the prefix that it splits, so take the cheapest one that leaves the pack half full.
        if 2 * size >= budget and (best is None or shared[cut] <= shared[best]):
            best = cut
        size += lengths[cut] - shared[cut]
        # A prefix that fills the budget alone would otherwise be recomputed for every reply to it.
        most = max(budget, lengths[start] + budget // 2) if 2 * shared[cut] > budget else budget
        if size > most:
            return cut if best is None else best
    return len(lengths)


def _fold(sequences: Sequence[Array], members: list[int], shared: list[int]) -> Pack:
    size = sum(
        len(sequences[member]) - common for member, common in zip(members, shared, strict=True)
    )
    tokens, positions, subtree_end = (np.empty(size, np.int64) for _ in range(3))
    paths: list[Array] = []
    blocks: list[Block] = []
    path = np.empty(0, np.int64)
    start = 0
    for member, common in zip(members, shared, strict=True):
        sequence = sequences[member]
        stop = start + len(sequence) - common
        if stop > start:
            path = np.concatenate([path[:common], np.arange(start, stop)])
            tokens[start:stop] = sequence[common:]
            positions[start:stop] = np.arange(common, len(sequence))
            subtree_end[path] = stop
            _add_run(blocks, Block(start, stop, path[:common], is_chain=True))
        paths.append(path)
        start = stop
    return Pack(members, paths, tokens, positions, subtree_end, blocks)


def _add_run(blocks: list[Block], run: Block) -> None:
    """Short runs join the block before them. Growing with the context keeps all blocks' keys linear in the nodes."""
    if blocks:
        last = blocks[-1]
        if run.stop - last.start <= max(_SMALL_BLOCK, len(last.context) // 4):
            is_chain = (
                last.is_chain and len(run.context) == len(last.context) + last.stop - last.start
            )
            blocks[-1] = Block(last.start, run.stop, last.context, is_chain)
            return
    blocks.append(run)
