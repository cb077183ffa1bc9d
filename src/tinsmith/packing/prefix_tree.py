"""Folds sequences into prefix trees, so that each distinct prefix is computed once.

A *node* is one token of a tree. A *pack* is a micro-batch: the trees of some sequences, within a
budget of nodes, laid out as one flat sequence.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinsmith.core.training import Array

# Below this many queries, an attention call costs more than the arithmetic that is wasted by
# merging it with its neighbours.
_SMALL_BLOCK = 64
# A pack should have this many nodes for each one that the next pack computes again.
_NODES_PER_REPEATED_NODE = 11


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive nodes whose attention is one call. They see only each other and `context`."""

    start: int
    stop: int
    context: Array  # the ancestors of node `start`
    is_chain: bool  # whether each node is the parent of the next


@dataclass(frozen=True, eq=False)
class Pack:
    """One micro-batch: a forest of prefix trees, with its nodes in depth-first order."""

    members: list[int]  # the indices of its sequences in the request
    paths: list[Array]  # for each member, the node of each of its tokens
    tokens: Array
    positions: Array  # each node's depth
    subtree_end: Array  # node j is node i or its ancestor exactly when j <= i < subtree_end[j]
    blocks: list[Block]

    def keys(self, block: Block) -> Array:
        """Returns the nodes that a block's queries may see."""
        return np.concatenate([block.context, np.arange(block.start, block.stop)])

    def visible(self, block: Block, window: int | None = None) -> Array:
        """Returns a block's attention mask, [queries, keys].

        A key is visible if it is on the query's path, and fewer than `window` positions back.
        """
        queries = np.arange(block.start, block.stop)[:, None]
        keys = self.keys(block)
        visible: Array = (keys <= queries) & (queries < self.subtree_end[keys])
        if window is not None:
            visible &= self.positions[queries] - window < self.positions[keys]
        return visible


class PrefixOrder(NamedTuple):
    """Sequences in lexicographic order, where each shares the most with the one before it."""

    order: list[int]  # their original indices
    lengths: list[int]
    shared: list[int]  # the leading tokens that each has in common with the one before it


def common_prefix(a: Array, b: Array) -> int:
    """Returns the number of leading entries that two arrays have in common."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def sort_by_prefix(sequences: Sequence[Array]) -> PrefixOrder:
    """Sorts sequences so that their new tokens come in the depth-first order of a prefix tree."""
    # Big-endian bytes compare as the tokens do.
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u8").tobytes())
    lengths = [len(sequences[index]) for index in order]
    shared = [common_prefix(sequences[a], sequences[b]) for a, b in itertools.pairwise(order)]
    return PrefixOrder(order, lengths, [0, *shared])


def plan_packs(
    sequences: Sequence[Array], budget: int, max_sequences: int | None = None, *, stretch: int = 0
) -> Iterator[Pack]:
    """Yields packs of at most `budget` nodes. A sequence over half the budget may make one larger.

    A cut between two packs computes the prefix that it splits twice. So a pack may grow past the
    budget, up to `stretch` nodes, until that prefix is small beside it. With enough stretch, all
    the packs together have at most 1.1 times the distinct tokens.
    """
    order, lengths, shared = sort_by_prefix(sequences)
    start = 0
    while start < len(order):
        stop = _best_cut(lengths, shared, start, budget)
        size = sum(lengths[start:stop]) - sum(shared[start + 1 : stop])
        while stop < len(order) and _NODES_PER_REPEATED_NODE * shared[stop] > size:
            size += lengths[stop] - shared[stop]
            if size > stretch:
                break
            stop += 1
        if max_sequences:
            stop = min(stop, start + max_sequences)
        yield _build_pack(sequences, order[start:stop], [0, *shared[start + 1 : stop]])
        start = stop


def _best_cut(lengths: list[int], shared: list[int], start: int, budget: int) -> int:
    """Returns where the pack that begins at the sorted sequence `start` should end.

    Of the cuts that leave it at least half full, that is the one which splits the shortest prefix.
    """
    size = lengths[start]
    best_cut: int | None = None
    for cut in range(start + 1, len(lengths)):
        if 2 * size >= budget and (best_cut is None or shared[cut] <= shared[best_cut]):
            best_cut = cut
        size += lengths[cut] - shared[cut]
        max_size = budget
        if 2 * shared[cut] > budget:
            # A prefix that fills the budget alone would otherwise be computed again for every
            # reply.
            max_size = max(budget, lengths[start] + budget // 2)
        if size > max_size:
            return cut if best_cut is None else best_cut
    return len(lengths)


def _build_pack(sequences: Sequence[Array], members: list[int], shared: list[int]) -> Pack:
    """Folds sorted sequences into one pack. `shared` is as in `PrefixOrder`, and begins with 0."""
    size = sum(len(sequences[member]) for member in members) - sum(shared)
    tokens = np.empty(size, np.int64)
    positions = np.empty(size, np.int64)
    subtree_end = np.empty(size, np.int64)
    paths: list[Array] = []
    blocks: list[Block] = []
    path = np.empty(0, np.int64)
    start = 0
    for member, num_shared in zip(members, shared, strict=True):
        sequence = sequences[member]
        stop = start + len(sequence) - num_shared
        if stop > start:  # otherwise it repeats the sequence before it
            path = np.concatenate([path[:num_shared], np.arange(start, stop)])
            tokens[start:stop] = sequence[num_shared:]
            positions[start:stop] = np.arange(num_shared, len(sequence))
            subtree_end[path] = stop
            _append_block(blocks, Block(start, stop, path[:num_shared], is_chain=True))
        paths.append(path)
        start = stop
    return Pack(members, paths, tokens, positions, subtree_end, blocks)


def _append_block(blocks: list[Block], block: Block) -> None:
    """Appends a block, or merges it into the last one if the two together are short.

    "Short" grows with the context, which keeps the keys of all the blocks linear in the nodes.
    """
    if blocks:
        last = blocks[-1]
        if block.stop - last.start <= max(_SMALL_BLOCK, len(last.context) // 4):
            extends_last = len(block.context) == len(last.context) + last.stop - last.start
            blocks[-1] = Block(last.start, block.stop, last.context, last.is_chain and extends_last)
            return
    blocks.append(block)
