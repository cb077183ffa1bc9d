"""The trainer and a sampler in another process take turns at one device's memory."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal, TypeAlias

logger = logging.getLogger(__name__)

Side: TypeAlias = Literal["trainer", "sampler"]

_OTHER: dict[Side, Side] = {"trainer": "sampler", "sampler": "trainer"}
_LEAST_COST, _MOST_COST = (
    0.05,
    5.0,
)  # seconds; a handover that waited for a restart says nothing about the next
_TURN_IN_COSTS = 10


class Colocation:
    """One side has the memory, and the sampler is first. Work that has begun is never interrupted.

    While the other side waits, a turn admits new work for ten times what a handover there and back costs, or for as
    long as the last turn overran if that is more. It ends sooner once it has been idle for one such cost.
    """

    def __init__(self, hand_to: Callable[[Side], Awaitable[None]]) -> None:
        self._hand_to = hand_to
        self._owner: Side = "sampler"
        self._working: set[asyncio.Event] = set()
        self._waiting: dict[Side, list[asyncio.Event]] = {"trainer": [], "sampler": []}
        self._costs: dict[Side, float] = {"trainer": 0.0, "sampler": 0.0}
        self._due = self._used_at = -math.inf
        self._closed_at: float | None = None  # since when the owner's new work has had to wait
        self._left = asyncio.Event()
        self._referee: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def turn(self, side: Side) -> AsyncIterator[None]:
        """The work inside must not wait for anything that has yet to get a turn."""
        admitted = asyncio.Event()
        self._waiting[side].append(admitted)
        if side != self._owner:
            self._referee = self._referee or asyncio.create_task(self._take_turns())
        elif self._closed_at is None:
            self._admit()
        try:
            await admitted.wait()
            yield
        finally:
            if admitted.is_set():
                self._working.remove(admitted)
                self._used_at = _now()
            else:
                self._waiting[side].remove(admitted)
            self._left.set()

    @property
    def _cost(self) -> float:
        return min(max(sum(self._costs.values()), _LEAST_COST), _MOST_COST)

    def _admit(self) -> None:
        self._closed_at = None
        waiting, self._waiting[self._owner] = self._waiting[self._owner], []
        self._working.update(waiting)
        for admitted in waiting:
            admitted.set()

    async def _take_turns(self) -> None:
        while self._waiting[_OTHER[self._owner]]:
            ends = self._due if self._working else min(self._due, self._used_at + self._cost)
            if self._closed_at is None and _now() < ends:
                await self._until_one_leaves(ends)
                continue
            self._closed_at = _now() if self._closed_at is None else self._closed_at
            await (
                self._until_one_leaves(None)
                if self._working
                else self._hand_over(_now() - self._closed_at)
            )
        self._admit()  # those who waited for the other side may have given up
        self._referee = None

    async def _until_one_leaves(self, deadline: float | None) -> None:
        self._left.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._left.wait()

    async def _hand_over(self, overrun: float) -> None:
        side, began = _OTHER[self._owner], _now()
        try:
            await self._hand_to(side)
        except (
            Exception
        ):  # nobody may be left waiting, and work that then lacks memory reports that itself
            logger.exception("The device's memory could not be freed for the %s.", side)
        self._owner, self._costs[side], self._used_at = side, _now() - began, _now()
        self._due = _now() + max(_TURN_IN_COSTS * self._cost, overrun)
        self._admit()


def _now() -> float:
    return asyncio.get_running_loop().time()
