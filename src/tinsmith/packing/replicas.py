"""Splits a request's sequences among data-parallel replicas.

The aim is that the busiest replica has few tokens, and that few prefixes are computed on several.
"""

import bisect
import heapq
import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tinsmith.core.training import Array
from tinsmith.packing.prefix_tree import sort_by_prefix

# The weight of the mean load in a split's cost, beside the greatest load. Replicas share cores and
# power, so repeated work is not free.
_MEAN_LOAD_WEIGHT = 0.1

_Split: TypeAlias = list[list[range]]  # for each replica, its runs of the sorted sequences


def split_by_tokens(sequences: Sequence[Array], replicas: int) -> list[list[int]]:
    """Returns the indices of each replica's sequences, in ascending order. Some may get none."""
    if replicas == 1 or len(sequences) <= 1:
        return [list(range(len(sequences)))] + [[] for _ in range(replicas - 1)]
    order, lengths, shared = sort_by_prefix(sequences)
    tree = _SortedTree(lengths, shared)
    total_tokens = tree.run_tokens(range(len(order)))
    # Whole subtrees balance best when there are many, and contiguous runs when there are few.
    candidates = [
        tree.split_by_subtrees(total_tokens >> halvings, replicas)
        for halvings in range(replicas.bit_length() + 2)
    ]
    candidates.append(tree.split_contiguously(replicas))

    def cost(split: _Split) -> float:
        loads = [tree.load(runs) for runs in split]
        return max(loads) + _MEAN_LOAD_WEIGHT * sum(loads) / replicas

    def members_of(runs: list[range]) -> list[int]:
        return sorted(order[index] for run in runs for index in run)

    return [members_of(runs) for runs in min(candidates, key=cost)]


class _SortedTree:
    """The prefix tree of sorted sequences, in which every subtree is a run of consecutive ones."""

    def __init__(self, lengths: list[int], shared: list[int]) -> None:
        self._num_sequences = len(lengths)
        self._shared = np.array(shared)
        new_tokens = [length - common for length, common in zip(lengths, shared, strict=True)]
        self._nodes_before = list(itertools.accumulate(new_tokens, initial=0))

    def run_tokens(self, run: range) -> int:
        """Returns the distinct tokens of one run of sequences."""
        new_tokens = self._nodes_before[run.stop] - self._nodes_before[run.start]
        return new_tokens + int(self._shared[run.start])

    def load(self, runs: list[range]) -> int:
        """Returns the distinct tokens of several runs together."""
        total = sum(self.run_tokens(run) for run in runs)
        for earlier, later in itertools.pairwise(sorted(runs, key=lambda run: run.start)):
            total -= int(self._shared[earlier.stop : later.start + 1].min())  # their common prefix
        return total

    def split_by_subtrees(self, max_tokens: int, replicas: int) -> _Split:
        """Gives subtrees within `max_tokens`, the largest first, to the least loaded replica."""
        split: _Split = [[] for _ in range(replicas)]
        load_heap = [(0, replica) for replica in range(replicas)]
        for run in sorted(self._subtrees(max_tokens), key=self.run_tokens, reverse=True):
            load, replica = load_heap[0]
            split[replica].append(run)
            heapq.heapreplace(load_heap, (load + self.run_tokens(run), replica))
        return split

    def split_contiguously(self, replicas: int) -> _Split:
        """Gives each replica one run, so that the largest run is as small as it can be."""

        def covers_all(max_tokens: int) -> bool:
            return self._greedy_runs(max_tokens, replicas)[-1].stop == self._num_sequences

        max_tokens = bisect.bisect_left(range(self._nodes_before[-1] + 1), True, key=covers_all)
        runs = self._greedy_runs(max_tokens, replicas)
        return [[run] for run in runs] + [[] for _ in range(replicas - len(runs))]

    def _subtrees(self, max_tokens: int) -> list[range]:
        """Returns the largest subtrees within `max_tokens`. A single sequence may be over it."""
        subtrees = []
        pending = [range(self._num_sequences)]
        while pending:
            run = pending.pop()
            branch_depths = self._shared[run.start + 1 : run.stop]
            if len(run) == 1 or (branch_depths.min() and self.run_tokens(run) <= max_tokens):
                subtrees.append(run)
                continue
            cuts = run.start + 1 + np.flatnonzero(branch_depths == branch_depths.min())
            bounds = [run.start, *cuts.tolist(), run.stop]
            pending += [range(start, stop) for start, stop in itertools.pairwise(bounds)]
        return subtrees

    def _greedy_runs(self, max_tokens: int, max_runs: int) -> list[range]:
        """Returns consecutive runs from the start, each as long as `max_tokens` allows."""
        runs: list[range] = []
        start = 0
        while start < self._num_sequences and len(runs) < max_runs:
            last_node = self._nodes_before[start] - int(self._shared[start]) + max_tokens
            stop = max(bisect.bisect_right(self._nodes_before, last_node) - 1, start)
            runs.append(range(start, stop))
            start = stop
        return runs
