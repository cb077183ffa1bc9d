"""Holds the work that waits for room, so that a step looks at only the front of it however much there is."""

import bisect
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Backlog(Generic[T]):
    """Items stand in lines, each in order of deadline and then of arrival."""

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
        """The first items of each line: its share of `total`, but no fewer than `least`."""
        return [item for line in self._lines.values() for *_, item in line[: max(total // len(self._lines), least)]]
