"""The scheduling policy, which the schedulers for both kinds of cache follow.

It is weighted fair queueing. Work runs in order of deadline, on a virtual clock that advances by
one when every item could have had a step. An item that outlasts its quantum of steps gets a longer
quantum and a later deadline, so short requests overtake long ones and none starves. That is the
order among one user's items. Users have equal shares, through `interleave_users`.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

FIRST_QUANTUM = 16  # the steps that a new item runs for before others may overtake it
# A request with more sequences queues in waves of this size, each with a later deadline, so that it
# cannot hold up the requests after it.
WAVE_SIZE = 32
# A quantum is this many times all those before it, which bounds the work that preemption repeats.
_QUANTUM_GROWTH = 3


class Schedulable(Protocol):
    """What the queue orders: a sequence, or a batch of sequences that advance together."""

    deadline: float  # on the queue's virtual clock
    quantum_end: int  # the number of generated tokens at which its quantum is over

    @property
    def user(self) -> str: ...


Item = TypeVar("Item", bound=Schedulable)


class FairQueue(Generic[Item]):
    """The virtual clock, and the items that are waiting to run.

    Items wait in lines, each in order of deadline and then of arrival. A step looks only at the
    front of each line, so planning it costs the same however many are waiting.
    """

    def __init__(self) -> None:
        self._clock = 0.0
        self._lines: dict[Hashable, list[tuple[float, int, Item]]] = {}
        # For each item, its line and its sort key there.
        self._locations: dict[Item, tuple[Hashable, tuple[float, int]]] = {}
        self._arrival_numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._locations)

    def __contains__(self, item: Item) -> bool:
        return item in self._locations

    def add(self, item: Item, line: Hashable) -> None:
        """Queues an item at its present deadline, in the line that has this key."""
        sort_key = item.deadline, next(self._arrival_numbers)
        self._locations[item] = line, sort_key
        bisect.insort(self._lines.setdefault(line, []), (*sort_key, item))

    def discard(self, item: Item) -> None:
        if item in self._locations:
            line, sort_key = self._locations.pop(item)
            entries = self._lines[line]
            del entries[bisect.bisect_left(entries, sort_key)]
            if not entries:
                del self._lines[line]

    def candidates(self, running: Iterable[Item], max_waiting: int) -> list[Item]:
        """Returns the running items and the front of each line, the earliest deadline first.

        Each line offers its share of `max_waiting`, but no less than a wave.
        """
        items = list(running)
        for entries in self._lines.values():
            count = max(max_waiting // len(self._lines), WAVE_SIZE)
            items += [item for _, _, item in entries[:count]]
        return sorted(items, key=lambda item: item.deadline)

    def first_deadline(self, wave: int, quantum: int = FIRST_QUANTUM) -> float:
        """Returns the deadline of a new item in this wave of its request, counting from 0."""
        return self._clock + quantum * (1 + wave)

    def renew_quantum(self, item: Item, num_generated: int) -> bool:
        """Gives an item whose quantum is over a later deadline, and returns whether it did."""
        if num_generated < item.quantum_end:
            return False
        quantum = _QUANTUM_GROWTH * item.quantum_end
        item.deadline = self._clock + quantum
        item.quantum_end += quantum
        return True

    def advance_clock(self, num_served: int, num_items: int) -> None:
        """Counts a step that served some of all the running and waiting items."""
        self._clock += num_served / max(num_items, 1)


def interleave_users(
    items: Sequence[Item], size: Callable[[Item], int] = lambda _: 1
) -> list[Item]:
    """Reorders items round-robin by user, so that users have equal shares of any leading part.

    A share is the sum of its items' `size`. The items of one user keep their order.
    """
    user_totals: Counter[str] = Counter()
    running_totals = []
    for item in items:
        user_totals[item.user] += size(item)
        running_totals.append(user_totals[item.user])
    order = sorted(range(len(items)), key=running_totals.__getitem__)
    return [items[index] for index in order]
