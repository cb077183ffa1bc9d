"""Counts each user's queued work and unread replies, and holds back or refuses what would pass the limits."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tinsmith.core.errors import HttpError
from tinsmith.engine.model_queue import ended

_READING_SECONDS = 0.25  # a client that is polling reads a reply sooner than this


@dataclass
class Load:
    """One user's part of a backlog. Sizes are in bytes."""

    count: int = 0  # of the work that waits or runs
    size: int = 0
    unread_count: int = 0  # of the work that is done, while its reply has not been fetched
    unread_size: int = 0
    cached: dict["Place", Callable[[], None]] = field(
        default_factory=dict
    )  # how to drop each reply, the oldest first
    cached_size: int = 0
    arriving: set[asyncio.Future[None]] = field(default_factory=set)
    refused_at: float = (
        -math.inf
    )  # when a request was last held for all of the patience, and then refused
    eased: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class Backlog:
    """One kind of work. A user who has none queued or unread is never refused, so any request can run in the end."""

    things: str
    most: int
    most_bytes: int
    patience: float  # seconds that a request waits for room, with its body unread
    retry_after: int
    loads: defaultdict[str, Load] = field(default_factory=lambda: defaultdict(Load))

    async def enter(self, user: str, size: int) -> "Place":
        place = Place(self, self.loads[user])
        await place.grow(1, size)
        return place

    def repeats_until(self, user: str) -> float:
        """Returns the monotonic time by which the user's client will have repeated a request that was refused."""
        return self.loads[user].refused_at + self.retry_after + 1

    @contextlib.contextmanager
    def arriving(self, user: str) -> Iterator[None]:
        """Marks a request from its headers until its response."""
        answered = asyncio.get_running_loop().create_future()
        self.loads[user].arriving.add(answered)
        try:
            yield
        finally:
            self.loads[user].arriving.remove(answered)
            answered.set_result(None)

    async def arrived(self, user: str) -> None:
        """Waits until the user's requests that are arriving now have been accepted or refused."""
        await ended(*self.loads[user].arriving)


class Place:
    """One request's part of a backlog. It is queued from before its body is read, then unread, and then cached."""

    def __init__(self, backlog: Backlog, load: Load) -> None:
        self._backlog = backlog
        self._load = load
        self._count = 0
        self.size = 0
        self._unread_count = 0
        self._reply_size = 0
        self.is_kept = False

    def fits(self, count: int, size: int) -> bool:
        others = self._load.count + self._load.unread_count - self._count
        their_size = self._load.size + self._load.unread_size - self.size
        return not (others or their_size) or (
            (count <= self._count or not others or others + count <= self._backlog.most)
            and (size <= self.size or their_size + size <= self._backlog.most_bytes)
        )

    async def grow(self, count: int, size: int) -> None:
        """Resizes the place, after waiting for room for as long as the backlog's patience lasts."""
        load = self._load
        deadline = time.monotonic() + self._backlog.patience
        with contextlib.suppress(TimeoutError):
            while self._backlog.patience and not self.fits(count, size):
                seconds = deadline - time.monotonic()
                if load.count == self._count:  # nothing is running whose end would make room
                    seconds = min(seconds, _READING_SECONDS)
                async with asyncio.timeout(seconds):
                    await load.eased.wait()
        if load.count > self._count and not self.fits(count, size):
            load.refused_at = time.monotonic()
        self.resize(count=count, size=size)

    def resize(self, *, count: int | None = None, size: int | None = None) -> None:
        count = self._count if count is None else count
        size = self.size if size is None else size
        if not self.fits(count, size):
            raise self._refusal()
        self._load.count += count - self._count
        self._load.size += size - self.size
        self._count = count
        self.size = size

    def keep(self) -> None:
        """Keeps the place after the response, for work that goes on. It then lasts until `release`."""
        self.is_kept = True

    def leave(self) -> None:
        if not self.is_kept:
            self.release()

    def mark_unread(self, reply_size: int, *, by_size_only: bool = False) -> None:
        """The work is done, and its reply counts against the limits in its place."""
        count = 0 if by_size_only else self._count
        self.release()
        self._unread_count = count
        self._reply_size = reply_size
        self._load.unread_count += count
        self._load.unread_size += reply_size

    def mark_cached(self, drop: Callable[[], None]) -> None:
        """The reply holds up no request from now on. `drop` is called if newer ones need its memory."""
        load = self._load
        reply_size = self._reply_size
        self.release()
        self._reply_size = reply_size
        load.cached[self] = drop
        load.cached_size += reply_size
        while load.cached_size > self._backlog.most_bytes and len(load.cached) > 1:
            oldest, drop_oldest = next(iter(load.cached.items()))
            oldest.release()
            drop_oldest()

    def release(self) -> None:
        load = self._load
        self.resize(count=0, size=0)
        if load.cached.pop(self, None):
            load.cached_size -= self._reply_size
        else:
            load.unread_count -= self._unread_count
            load.unread_size -= self._reply_size
        self._unread_count = 0
        self._reply_size = 0
        load.eased.set()
        load.eased.clear()

    def _refusal(self) -> HttpError:
        backlog = self._backlog
        queued = self._load.count - self._count
        unread = self._load.unread_size
        also = f" and {unread} bytes of replies that have not been fetched" if unread else ""
        message = (
            f"you have {queued} {backlog.things} queued{also}, "
            f"and this server's limit for a user is {backlog.most} "
            f"of them or {backlog.most_bytes} bytes. "
            f"Try again when some are done{' and fetched' if unread else ''}"
        )
        return HttpError(
            message,
            429,
            "rate_limit_exceeded",
            {"Retry-After": str(backlog.retry_after if queued else 1)},
        )
