"""The order in which a run meets its rows, as a function of a count, so that the count is all a checkpoint needs."""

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
    if None in weights and any(weight is not None for weight in weights):
        raise error(
            f"source {weights.index(None) + 1} has no weight. Give one to every source, or to none"
        )
    if not all(weight is None or 0 < weight < math.inf for weight in weights):
        raise error(f"the weights of sources should be above 0, not {list(weights)}")


class RowOrder:
    """Without weights, an epoch has each row of each source once. With them, each source has epochs of its own."""

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float | None], *, seed: int, shuffle: bool
    ) -> None:
        check_weights(weights)
        if len(sizes) != len(weights):
            raise ValueError(f"{len(sizes)} sizes, but {len(weights)} weights")
        self._sizes, self._seed, self._shuffle = list(sizes), seed, shuffle
        self._starts = [0, *accumulate(sizes)]
        given = [Fraction(weight) for weight in weights if weight is not None]
        self._shares = [weight / sum(given) for weight in given]
        if not any(sizes):
            raise UserError("there are no rows to train on")
        if given and 0 in sizes:
            raise UserError(
                f"source {self._sizes.index(0) + 1} has a weight, but no rows to train on"
            )
        self._permutation = functools.lru_cache(2 * len(sizes))(self._permute)

    def at(self, n: int) -> tuple[int, int]:
        """The source, and the row in it, that a run meets after `n` others."""
        if self._shares:
            source, drawn = self._draw(n)
            return source, self._row(source, self._sizes[source], drawn)
        row = self._row(0, self._starts[-1], n)
        source = bisect.bisect_right(self._starts, row) - 1
        return source, row - self._starts[source]

    def _draw(self, n: int) -> tuple[int, int]:
        """The source of draw `n`, and how many draws it has had before.

        A source's draw k is due at time (k + 1/2) / share, and draws go in order of time. Each source has had
        `time * share` draws to within a half, so at time `n - sources` fewer than `n` are past, and only a few remain.
        """
        shares = self._shares
        time = max(0, n - len(shares))
        drawn = [math.ceil(time * share - _HALF) for share in shares]
        while True:
            source = min(range(len(shares)), key=lambda each: (drawn[each] + _HALF) / shares[each])
            if sum(drawn) == n:
                return source, drawn[source]
            drawn[source] += 1

    def _row(self, stream: int, size: int, drawn: int) -> int:
        epoch, position = divmod(drawn, size)
        return self._permutation(stream, size, epoch)[position] if self._shuffle else position

    def _permute(self, stream: int, size: int, epoch: int) -> list[int]:
        # Of Python's random functions, only `random()` is promised to give the same numbers in every version.
        generator = random.Random(f"{self._seed} {stream} {epoch}")
        return sorted(range(size), key=lambda _: generator.random())
