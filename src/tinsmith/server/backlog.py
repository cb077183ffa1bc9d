"""Counts the work that each user has queued, and holds back or refuses what would pass the limits."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.errors import Refusal


@dataclass
class Load:
    count: int = 0
    size: int = 0
    eased: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class Backlog:
    """One kind of work. A user who has none queued is never refused, so any request can run in the end."""

    things: str
    most: int
    most_bytes: int
    patience: float  # seconds that a request waits for room, with its body unread
    retry_after: int
    loads: defaultdict[str, Load] = field(default_factory=lambda: defaultdict(Load))

    async def enter(self, user: str, size: int) -> "Place":
        place = Place(self, self.loads[user])
        if self.patience and not place.fits(1, size):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.patience):
                    while not place.fits(1, size):
                        await self.loads[user].eased.wait()
        place.resize(count=1, size=size)
        return place


class Place:
    """One request's part of a backlog, from before its body is read until its work is done."""

    def __init__(self, backlog: Backlog, load: Load) -> None:
        self._backlog, self._load = backlog, load
        self._count = self.size = 0
        self._kept = False

    def fits(self, count: int, size: int) -> bool:
        others, their_size = self._load.count - self._count, self._load.size - self.size
        return not others or (
            (count <= self._count or others + count <= self._backlog.most)
            and (size <= self.size or their_size + size <= self._backlog.most_bytes)
        )

    def resize(self, *, count: int | None = None, size: int | None = None) -> None:
        count, size = self._count if count is None else count, self.size if size is None else size
        if not self.fits(count, size):
            backlog = self._backlog
            message = (
                f"you have {self._load.count - self._count} {backlog.things} queued, and this server's limit for a "
                f"user is {backlog.most} of them or {backlog.most_bytes} bytes. Try again when some are done"
            )
            raise Refusal(message, 429, "rate_limit_exceeded", {"Retry-After": str(backlog.retry_after)})
        self._load.count += count - self._count
        self._load.size += size - self.size
        self._count, self.size = count, size

    def keep_until(self, work: asyncio.Future[Any]) -> None:
        """For work that goes on after the response."""
        self._kept = True
        work.add_done_callback(lambda _: self._vacate())

    def leave(self) -> None:
        if not self._kept:
            self._vacate()

    def _vacate(self) -> None:
        self.resize(count=0, size=0)
        self._load.eased.set()
        self._load.eased.clear()
