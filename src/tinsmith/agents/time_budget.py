"""An episode's budget of time in tools, which runs out before `rollout.timeout` does, so that the episode is graded."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tinsmith.rollout.attempt import Attempt

_SHARE = 0.5  # of the attempt's time. The rest is kept for grading and clearing up
_SHORTEST_SLEEP = (
    0.05  # seconds, so that a clock which has stopped near the end is not polled without pause
)


class ToolTimeBudget:
    """More `seconds` than the tools' share are added to the attempt's clock.

    The budget is spent by that clock, which stops in the sandbox's queue. So a busy machine cuts no episode short.
    """

    def __init__(self, attempt: Attempt, seconds: float | None) -> None:
        self._attempt = attempt
        share = _SHARE * attempt.seconds_left()
        self._left = seconds or share
        attempt.extend(max(0, self._left - share))

    @property
    def spent(self) -> bool:
        return self._left <= 0

    @contextlib.asynccontextmanager
    async def spending(self) -> AsyncIterator[None]:
        """When the time is spent, the body is cancelled and nothing is raised."""
        end = self._attempt.seconds_left() - self._left  # what the attempt's clock will show then
        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(self._expire(limit, end))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not limit.expired():
                raise
        self._left = 0 if limit.expired() else self._attempt.seconds_left() - end

    async def _expire(self, limit: asyncio.Timeout, end: float) -> None:
        while self._attempt.seconds_left() > end:
            await asyncio.sleep(max(self._attempt.seconds_left() - end, _SHORTEST_SLEEP))
        limit.reschedule(0)
