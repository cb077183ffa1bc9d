"""Lets work of one kind run together, and makes kinds take turns."""

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field


@dataclass
class _Turn:
    kind: str
    waiting: dict[str, deque[asyncio.Future[None]]] = field(default_factory=dict)  # by user


class Turns:
    """A turn takes no newcomer once another is waiting, so no kind starves.

    At most `places` run at once, and a free place goes to the user who has the fewest.
    """

    def __init__(self, places: float = math.inf) -> None:
        self.load = 0  # running or waiting
        self._places = places
        self._turns: deque[_Turn] = deque()  # the first is running
        self._running: Counter[str] = Counter()

    @property
    def is_full(self) -> bool:
        return self.load >= self._places

    def would_delay(self, kind: str) -> bool:
        return any(turn.kind != kind for turn in self._turns)

    @contextlib.asynccontextmanager
    async def take(self, kind: str, user: str = "") -> AsyncIterator[None]:
        open_turns = list(self._turns)[len(self._turns) > 1 :]
        turn = next((each for each in open_turns if each.kind == kind), None)
        if turn is None:
            self._turns.append(turn := _Turn(kind))
        admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        turn.waiting.setdefault(user, deque()).append(admitted)
        self.load += 1
        self._admit()
        try:
            await admitted
            yield
        finally:
            self.load -= 1
            if not admitted.cancelled():
                self._running -= Counter([user])
            self._admit()

    def _admit(self) -> None:
        while self._turns and self._running.total() < self._places:
            waiting = self._turns[0].waiting
            if waiting:
                user = min(waiting, key=self._running.__getitem__)
                queue = waiting.pop(user)
                if not (admitted := queue.popleft()).cancelled():
                    admitted.set_result(None)
                    self._running[user] += 1
                if queue:
                    waiting[user] = queue  # at the back, for when users tie
            elif self._running:
                return
            else:
                self._turns.popleft()
