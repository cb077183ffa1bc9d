"""Cuts sequences into padded batches, for a model whose layers cannot follow a prefix tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.training import Array


@dataclass(frozen=True, eq=False)
class PaddedBatch:
    """Sequences that are padded on the right, where a causal model needs no mask to ignore it."""

    members: list[int]  # the indices of its sequences in the request
    paths: list[Array]  # for each member, where its tokens are in the flattened batch
    tokens: Array  # [members, length]


def plan_batches(sequences: Sequence[Array], budget: int) -> Iterator[PaddedBatch]:
    """Yields batches of at most `budget` tokens, of which at most a third are padding.

    A sequence that is longer than the budget has a batch to itself.
    """
    longest_first = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    lengths = [len(sequences[index]) for index in longest_first]
    start = 0
    while start < len(sequences):
        width = lengths[start]
        max_stop = min(len(sequences), start + budget // width)
        stop = start + 1
        while stop < max_stop and 3 * lengths[stop] >= 2 * width:
            stop += 1
        yield _pad(sequences, longest_first[start:stop], width)
        start = stop


def _pad(sequences: Sequence[Array], members: list[int], width: int) -> PaddedBatch:
    tokens = np.zeros((len(members), width), np.int64)
    paths = []
    for row, member in enumerate(members):
        sequence = sequences[member]
        tokens[row, : len(sequence)] = sequence
        paths.append(row * width + np.arange(len(sequence)))
    return PaddedBatch(members, paths, tokens)
