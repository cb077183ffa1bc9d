"""Orders the work that waits for its turn: by deadline within a line, and in equal shares among users."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, Protocol, TypeVar


class _Owned(Protocol):
    @property
    def user(self) -> str: ...


T = TypeVar("T", bound=_Owned)


class WaitQueue(Generic[T]):
    """Lines of items, each in order of deadline and then of arrival. A step looks only at their fronts."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, list[tuple[float, int, T]]] = {}
        self._places: dict[T, tuple[Hashable, tuple[float, int]]] = {}
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, item: T) -> bool:
        return item in self._places

    def add(self, item: T, line: Hashable, deadline: float) -> None:
        place = deadline, next(self._arrivals)
        self._places[item] = line, place
        bisect.insort(self._lines.setdefault(line, []), (*place, item))

    def discard(self, item: T) -> None:
        if item in self._places:
            line, place = self._places.pop(item)
            del self._lines[line][bisect.bisect_left(self._lines[line], place)]
            if not self._lines[line]:
                del self._lines[line]

    def front(self, total: int, least: int) -> list[T]:
        """Returns the first items of each line: its share of `total`, but no fewer than `least`."""
        return [
            item
            for line in self._lines.values()
            for *_, item in line[: max(total // len(self._lines), least)]
        ]


def interleave(queue: Sequence[T], size: Callable[[T], int] = lambda _: 1) -> list[T]:
    """Reorders a queue so that users have equal shares of any front part. Each user's items keep their order."""
    totals: Counter[str] = Counter()

    def place(item: T) -> int:
        totals[item.user] += size(item)
        return totals[item.user]

    places = list(map(place, queue))
    return [queue[index] for index in sorted(range(len(queue)), key=places.__getitem__)]
