"""An episode's budget of time in tools.

It runs out before `rollout.timeout` does, so that the episode is still graded.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tinsmith.rollout.attempt import Attempt

_TOOLS_SHARE = 0.5  # of the attempt's time. The rest is kept for grading and cleaning up.
# This keeps a clock that has stopped just before the deadline from being polled without pause.
_MIN_SLEEP_SECONDS = 0.05


class ToolTimeBudget:
    """A budget of `seconds`, or by default the tools' share of the time that the attempt has left.

    Seconds beyond that share are added to the attempt's clock. The budget is spent by that clock,
    which stops in the sandbox's queue, so a busy machine cuts no episode short.
    """

    def __init__(self, attempt: Attempt, seconds: float | None) -> None:
        self._attempt = attempt
        share = _TOOLS_SHARE * attempt.seconds_left()
        self._remaining = seconds or share
        attempt.extend(max(0, self._remaining - share))

    @property
    def spent(self) -> bool:
        return self._remaining <= 0

    @contextlib.asynccontextmanager
    async def spending(self) -> AsyncIterator[None]:
        """Charges the body's time to the budget. At its end, the body is cancelled silently."""
        # The attempt's clock counts down, and will show this when the budget is spent.
        deadline = self._attempt.seconds_left() - self._remaining
        try:
            async with asyncio.timeout(None) as timeout:
                watcher = asyncio.create_task(self._expire_at(deadline, timeout))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not timeout.expired():
                raise
        self._remaining = 0 if timeout.expired() else self._attempt.seconds_left() - deadline

    async def _expire_at(self, deadline: float, timeout: asyncio.Timeout) -> None:
        while self._attempt.seconds_left() > deadline:
            await asyncio.sleep(max(self._attempt.seconds_left() - deadline, _MIN_SLEEP_SECONDS))
        timeout.reschedule(0)
