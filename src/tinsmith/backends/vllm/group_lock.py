"""A lock that many holders can share, as long as they all belong to one group."""

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field


@dataclass
class _Phase:
    """A period in which one group has the lock."""

    group: str
    waiters: dict[str, deque[asyncio.Future[None]]] = field(default_factory=dict)  # by user


class GroupLock:
    """A readers-writer lock generalised to any number of groups, which take it one after another.

    The current phase admits no newcomer once another group is waiting, so no group starves. At
    most `capacity` holders run at once, and a free slot goes to the user who has the fewest.
    """

    def __init__(self, capacity: float = math.inf) -> None:
        self.load = 0  # holders and waiters
        self._capacity = capacity
        self._phases: deque[_Phase] = deque()  # The first is the current one.
        self._holders: Counter[str] = Counter()  # by user

    @property
    def is_full(self) -> bool:
        return self.load >= self._capacity

    def has_other_group(self, group: str) -> bool:
        """Says whether any other group holds the lock or waits for it."""
        return any(phase.group != group for phase in self._phases)

    @contextlib.asynccontextmanager
    async def hold(self, group: str, user: str = "") -> AsyncIterator[None]:
        """Waits for the group's phase and a free slot, and holds the lock inside the block."""
        admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._phase_to_join(group).waiters.setdefault(user, deque()).append(admitted)
        self.load += 1
        self._admit_waiters()
        try:
            await admitted
            yield
        finally:
            self.load -= 1
            if not admitted.cancelled():
                self._holders -= Counter([user])
            self._admit_waiters()

    def _phase_to_join(self, group: str) -> _Phase:
        open_phases = list(self._phases)
        if len(open_phases) > 1:
            del open_phases[0]  # Another group is waiting for the current phase to end.
        for phase in open_phases:
            if phase.group == group:
                return phase
        self._phases.append(_Phase(group))
        return self._phases[-1]

    def _admit_waiters(self) -> None:
        while self._phases and self._holders.total() < self._capacity:
            waiters = self._phases[0].waiters
            if waiters:
                user = min(waiters, key=self._holders.__getitem__)
                queue = waiters.pop(user)
                admitted = queue.popleft()
                if not admitted.cancelled():
                    admitted.set_result(None)
                    self._holders[user] += 1
                if queue:
                    waiters[user] = queue  # This user goes last among those who tie.
            elif self._holders:
                return
            else:
                self._phases.popleft()
