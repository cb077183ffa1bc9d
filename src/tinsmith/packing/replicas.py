"""Shares a request's sequences among replicas, so that the slowest has few tokens and few prefixes are repeated."""

import bisect
import heapq
import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tinsmith.core.training import Array
from tinsmith.packing.prefix_tree import sort_by_prefix

# What the mean load counts for beside the greatest. Replicas share cores and power, so repeated work is not free.
_MEAN_WEIGHT = 0.1

_Plan: TypeAlias = list[list[range]]  # for each replica, its runs of the sorted sequences


def split_by_tokens(sequences: Sequence[Array], replicas: int) -> list[list[int]]:
    """Each replica's sequences, in their order in the request. A replica may get none."""
    if replicas == 1 or len(sequences) <= 1:
        return [list(range(len(sequences)))] + [[] for _ in range(replicas - 1)]
    order, lengths, shared = sort_by_prefix(sequences)
    tree = _Tree(lengths, shared)
    total = tree.tokens(range(len(order)))
    # Whole subtrees balance best when there are many, and even cuts when there are few.
    plans = [
        tree.deal(total >> halvings, replicas) for halvings in range(replicas.bit_length() + 2)
    ]
    plans.append(tree.cut_evenly(replicas))

    def cost(plan: _Plan) -> float:
        loads = list(map(tree.load, plan))
        return max(loads) + _MEAN_WEIGHT * sum(loads) / replicas

    return [sorted(order[at] for run in runs for at in run) for runs in min(plans, key=cost)]


class _Tree:
    """The prefix tree of sorted sequences, in which every subtree is a run of them."""

    def __init__(self, lengths: list[int], shared: list[int]) -> None:
        self._size = len(lengths)
        self._shared = np.array(shared)
        self._before = [
            0,
            *itertools.accumulate(
                length - common for length, common in zip(lengths, shared, strict=True)
            ),
        ]

    def tokens(self, run: range) -> int:
        return self._before[run.stop] - self._before[run.start] + int(self._shared[run.start])

    def load(self, runs: list[range]) -> int:
        neighbours = itertools.pairwise(sorted(runs, key=lambda run: run.start))
        return sum(map(self.tokens, runs)) - sum(
            int(self._shared[a.stop : b.start + 1].min()) for a, b in neighbours
        )

    def deal(self, limit: int, replicas: int) -> _Plan:
        """Subtrees of at most `limit` tokens, the largest first, each to the replica that has least."""
        subtrees, larger = [], [range(self._size)]
        while larger:
            run = larger.pop()
            depths = self._shared[run.start + 1 : run.stop]
            if len(run) == 1 or (depths.min() and self.tokens(run) <= limit):
                subtrees.append(run)
            else:
                cuts = run.start + 1 + np.flatnonzero(depths == depths.min())
                larger += itertools.starmap(
                    range, itertools.pairwise([run.start, *cuts.tolist(), run.stop])
                )
        plan: _Plan = [[] for _ in range(replicas)]
        loads = [(0, replica) for replica in range(replicas)]
        for run in sorted(subtrees, key=self.tokens, reverse=True):
            load, replica = loads[0]
            plan[replica].append(run)
            heapq.heapreplace(loads, (load + self.tokens(run), replica))
        return plan

    def cut_evenly(self, replicas: int) -> _Plan:
        """One run each, with the least that the largest can be."""

        def filled(limit: int) -> list[range]:
            runs, start = list[range](), 0
            while start < self._size and len(runs) < replicas:
                reach = self._before[start] - int(self._shared[start]) + limit
                runs.append(range(start, max(bisect.bisect_right(self._before, reach) - 1, start)))
                start = runs[-1].stop
            return runs

        limits = range(self._before[-1] + 1)
        runs = filled(
            bisect.bisect_left(limits, True, key=lambda limit: filled(limit)[-1].stop == self._size)
        )
        return [[run] for run in runs] + [[] for _ in range(replicas - len(runs))]
