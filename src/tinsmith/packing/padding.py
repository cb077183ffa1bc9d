"""Cuts sequences into padded batches, for a model whose layers cannot follow a prefix tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.training import Array


@dataclass(frozen=True, eq=False)
class PaddedBatch:
    """Padding comes after each sequence, where a causal model needs no mask to ignore it."""

    members: list[int]  # which of the request's sequences it holds
    paths: list[Array]  # for each member, where its tokens are in the flattened batch
    tokens: Array  # [members, length]


def plan_batches(sequences: Sequence[Array], budget: int) -> Iterator[PaddedBatch]:
    """Batches of at most `budget` tokens, a third of them padding at most. A longer sequence goes alone."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    start = 0
    while start < len(order):
        width, stop = len(sequences[order[start]]), start + 1
        while (
            stop < min(len(order), start + budget // width)
            and 3 * len(sequences[order[stop]]) >= 2 * width
        ):
            stop += 1
        members, start = order[start:stop], stop
        paths = [
            row * width + np.arange(len(sequences[member])) for row, member in enumerate(members)
        ]
        tokens = np.zeros((len(members), width), np.int64)
        tokens.ravel()[np.concatenate(paths)] = np.concatenate(
            [sequences[member] for member in members]
        )
        yield PaddedBatch(members, paths, tokens)
