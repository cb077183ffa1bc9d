"""An episode's budget of time in tools, which runs out before `rollout.timeout` does, so that the episode is graded."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tinsmith.rollout.attempt import Attempt

_SHARE = 0.5  # of the attempt's time. The rest is kept for grading and clearing up


class ToolTime:
    """More `seconds` than the tools' share are added to the attempt's clock."""

    def __init__(self, attempt: Attempt, seconds: float | None) -> None:
        share = _SHARE * attempt.seconds_left()
        self._left = seconds or share
        attempt.extend(max(0, self._left - share))

    @property
    def spent(self) -> bool:
        return self._left <= 0

    @contextlib.asynccontextmanager
    async def spending(self) -> AsyncIterator[None]:
        """When the time is spent, the body is cancelled and nothing is raised."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._left) as clock:
                yield
        except TimeoutError:
            if not clock.expired():
                raise
        self._left = 0 if clock.expired() else self._left - (time.monotonic() - began)
