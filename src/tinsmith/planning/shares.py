"""Orders a queue so that each user has an equal share of any front part of it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar


class _Owned(Protocol):
    @property
    def user(self) -> str: ...


T = TypeVar("T", bound=_Owned)


def interleave(queue: Sequence[T], size: Callable[[T], int] = lambda _: 1) -> list[T]:
    """Each user's items keep their order. An item's place is the size of that user's items, up to and with it."""
    totals: Counter[str] = Counter()

    def place(item: T) -> int:
        totals[item.user] += size(item)
        return totals[item.user]

    places = list(map(place, queue))
    return [queue[index] for index in sorted(range(len(queue)), key=places.__getitem__)]
