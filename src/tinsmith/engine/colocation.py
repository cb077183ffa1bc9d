"""Time-slices one device's memory between the trainer and a sampler in another process."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal, TypeAlias

logger = logging.getLogger(__name__)

Side: TypeAlias = Literal["trainer", "sampler"]

_OTHER_SIDE: dict[Side, Side] = {"trainer": "sampler", "sampler": "trainer"}
# A round trip is a switch to the other side and back. Its measured time is clamped, because a
# switch that had to wait for the sampler to restart says nothing about the next.
_MIN_ROUND_TRIP_SECONDS = 0.05
_MAX_ROUND_TRIP_SECONDS = 5.0
_ROUND_TRIPS_PER_SLICE = 10


class Colocation:
    """Lets one side at a time use the device's memory, starting with the sampler.

    Work that has begun is never interrupted. While the other side waits, the owner may start new
    work for one time slice: ten round trips' time, or as long as the previous owner overran its own
    slice if that is more. The slice ends early once the owner has been idle for one round trip's
    time. The owner then *drains*: its running work finishes, and its new work waits.
    """

    def __init__(self, switch_to: Callable[[Side], Awaitable[None]]) -> None:
        """`switch_to` frees the memory for the side that it is given."""
        self._switch_to = switch_to
        self._owner: Side = "sampler"
        # Each piece of work is an event, which is set when it may start.
        self._running: set[asyncio.Event] = set()
        self._waiting: dict[Side, list[asyncio.Event]] = {"trainer": [], "sampler": []}
        self._last_switch_seconds: dict[Side, float] = {"trainer": 0.0, "sampler": 0.0}
        self._slice_ends_at = -math.inf
        self._last_used_at = -math.inf
        self._draining_since: float | None = None  # While it is set, the owner's new work waits.
        self._work_ended = asyncio.Event()
        self._scheduler: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def use_memory(self, side: Side) -> AsyncIterator[None]:
        """Waits until `side` owns the memory, and keeps it there for the length of the block.

        The block must not wait for other work that has yet to get the memory, or it deadlocks.
        """
        may_start = asyncio.Event()
        self._waiting[side].append(may_start)
        if side != self._owner:
            self._scheduler = self._scheduler or asyncio.create_task(self._switch_while_contended())
        elif self._draining_since is None:
            self._start_waiting_work()
        try:
            await may_start.wait()
            yield
        finally:
            if may_start.is_set():
                self._running.remove(may_start)
                self._last_used_at = _now()
            else:
                self._waiting[side].remove(may_start)
            self._work_ended.set()

    @property
    def _round_trip_seconds(self) -> float:
        measured = sum(self._last_switch_seconds.values())
        return min(max(measured, _MIN_ROUND_TRIP_SECONDS), _MAX_ROUND_TRIP_SECONDS)

    def _start_waiting_work(self) -> None:
        self._draining_since = None
        waiting = self._waiting[self._owner]
        self._waiting[self._owner] = []
        self._running.update(waiting)
        for may_start in waiting:
            may_start.set()

    async def _switch_while_contended(self) -> None:
        """Waits out the slice, drains the owner and switches, for as long as the other waits."""
        while self._waiting[_OTHER_SIDE[self._owner]]:
            if self._draining_since is None:
                deadline = self._slice_deadline()
                if _now() < deadline:
                    await self._wait_for_work_to_end(deadline)
                    continue
                self._draining_since = _now()
            if self._running:
                await self._wait_for_work_to_end(None)
            else:
                await self._switch_sides(overrun_seconds=_now() - self._draining_since)
        # The other side may have given up while the owner's new work was held back for it.
        self._start_waiting_work()
        self._scheduler = None

    def _slice_deadline(self) -> float:
        if self._running:
            return self._slice_ends_at
        return min(self._slice_ends_at, self._last_used_at + self._round_trip_seconds)

    async def _wait_for_work_to_end(self, deadline: float | None) -> None:
        """Waits until any one piece of work ends or gives up, or until the deadline."""
        self._work_ended.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._work_ended.wait()

    async def _switch_sides(self, overrun_seconds: float) -> None:
        side = _OTHER_SIDE[self._owner]
        started_at = _now()
        try:
            await self._switch_to(side)
        except Exception:
            # Nobody may be left waiting. Work that then lacks memory reports that itself.
            logger.exception("The device's memory could not be freed for the %s.", side)
        now = _now()
        self._owner = side
        self._last_switch_seconds[side] = now - started_at
        self._last_used_at = now
        slice_seconds = max(_ROUND_TRIPS_PER_SLICE * self._round_trip_seconds, overrun_seconds)
        self._slice_ends_at = now + slice_seconds
        self._start_waiting_work()


def _now() -> float:
    return asyncio.get_running_loop().time()
