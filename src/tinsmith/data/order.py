"""The order in which a run visits its rows.

The order is a pure function of the number of rows visited so far, so a checkpoint needs only that
number. Runs that resume depend on it, so it must never change for a given seed.
"""

import bisect
import functools
import math
import random
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from tinsmith.core.errors import UserError

_HALF = Fraction(1, 2)


def check_weights(weights: Sequence[float | None], error: type[Exception] = UserError) -> None:
    """Raises `error` unless all sources have a positive, finite weight or none has one."""
    if None in weights and any(weight is not None for weight in weights):
        raise error(
            f"source {weights.index(None) + 1} has no weight. Give one to every source, or to none"
        )
    if not all(weight is None or 0 < weight < math.inf for weight in weights):
        raise error(f"the weights of sources should be above 0, not {list(weights)}")


class RowOrder:
    """An endless order over the rows of several sources, which have the given `sizes`.

    Without weights, an epoch has each row of each source once. With weights, the sources are
    interleaved in that proportion, and each has epochs of its own.
    """

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float | None], *, seed: int, shuffle: bool
    ) -> None:
        check_weights(weights)
        if len(sizes) != len(weights):
            raise ValueError(f"{len(sizes)} sizes, but {len(weights)} weights")
        self._sizes = list(sizes)
        self._seed = seed
        self._shuffle = shuffle
        self._source_starts = [0, *accumulate(sizes)]
        exact_weights = [Fraction(weight) for weight in weights if weight is not None]
        self._shares = [weight / sum(exact_weights) for weight in exact_weights]
        if not any(sizes):
            raise UserError("there are no rows to train on")
        if self._shares and 0 in sizes:
            number = self._sizes.index(0) + 1
            raise UserError(f"source {number} has a weight, but no rows to train on")
        # A batch may span two epochs of each source.
        self._permutation = functools.lru_cache(2 * len(sizes))(self._make_permutation)

    def at(self, position: int) -> tuple[int, int]:
        """Returns the index of the source, and of the row in it, at a position in the order."""
        if self._shares:
            source, visits = self._weighted_source(position)
            return source, self._row_in_stream(source, self._sizes[source], visits)
        row = self._row_in_stream(0, self._source_starts[-1], position)
        source = bisect.bisect_right(self._source_starts, row) - 1
        return source, row - self._source_starts[source]

    def _weighted_source(self, position: int) -> tuple[int, int]:
        """Returns the source at a position, and how many times it has been visited before.

        A source's k-th visit is due at time (k + 1/2) / share, and visits go in order of time. By
        any time, a source has had `time * share` visits to within a half. So fewer than `position`
        visits are past at the time `position - num_sources`, and only a few remain to be simulated.
        """
        shares = self._shares
        time = max(0, position - len(shares))
        visits = [math.ceil(time * share - _HALF) for share in shares]
        while True:
            due_times = [(visits[index] + _HALF) / share for index, share in enumerate(shares)]
            source = due_times.index(min(due_times))
            if sum(visits) == position:
                return source, visits[source]
            visits[source] += 1

    def _row_in_stream(self, stream: int, size: int, visits: int) -> int:
        """Returns the next row of a stream, which is one weighted source or all unweighted ones."""
        epoch, index = divmod(visits, size)
        return self._permutation(stream, size, epoch)[index] if self._shuffle else index

    def _make_permutation(self, stream: int, size: int, epoch: int) -> list[int]:
        # Of Python's random functions, only `random()` is promised to give the same numbers in
        # every version, so `shuffle` cannot be used.
        generator = random.Random(f"{self._seed} {stream} {epoch}")
        return sorted(range(size), key=lambda _: generator.random())
