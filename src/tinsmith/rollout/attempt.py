"""Takes one rollout through its stages against the clock, and turns whatever goes wrong into a `Failure`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from tinsmith.core.causes import cause_of
from tinsmith.core.errors import UserError
from tinsmith.rollout.trajectory import Failure, Trajectory


class FatalError(UserError):
    """It is the run's and not one attempt's, so it ends the run where any other error would be a `Failure`."""


class Slots(NamedTuple):
    """The bound on each stage, which all attempts share. Each is first come, first served."""

    setup: asyncio.Semaphore
    generation: asyncio.Semaphore
    grading: asyncio.Semaphore


class Attempt:
    """Its clock stops while it waits for a slot or for the model, because that time says only how busy they are."""

    def __init__(self, seconds: float, slots: Slots) -> None:
        self._seconds = self._left = seconds
        self._slots = slots
        self._held: asyncio.Semaphore | None = None
        self._moving = asyncio.Lock()
        self._over = False
        self._clock: asyncio.Timeout | None = None
        self._pauses = 0
        self.hindrance = ""  # what may be holding the rollout up, for the cause of a time-out

    async def run(self, rollout: Callable[[], Awaitable[Trajectory]]) -> Trajectory | Failure:
        """The rollout is a task that is never waited for once cancelled, so it cannot hold on by ignoring that."""
        await self._slots.setup.acquire()
        self._held = self._slots.setup
        task = asyncio.create_task(_guarded(rollout))
        try:
            async with asyncio.timeout(self._seconds) as self._clock:
                await asyncio.wait([task])
        except TimeoutError:
            cause = f"the environment took more than {self._seconds:g} s in one episode (rollout.timeout)"
            return Failure(f"{cause}: {self.hindrance}" if self.hindrance else cause, timed_out=True)
        finally:
            self._clock, self._over = None, True
            self._hold(None)
            task.cancel()
        return task.result()

    async def generate(self) -> None:
        """It keeps its set-up slot until it has the next, so that no more episodes stand ready than those slots."""
        async with self._moving:
            if self._held is self._slots.setup:
                await self._enter(self._slots.generation)
            if self._over:
                raise asyncio.CancelledError

    async def grade(self) -> None:
        """It gives up its slot first, so that slow graders never hold up sampling."""
        async with self._moving:
            if self._held is not self._slots.grading:
                self._hold(None)
                await self._enter(self._slots.grading)

    async def _enter(self, stage: asyncio.Semaphore) -> None:
        with self.paused():
            await stage.acquire()
        self._hold(stage)
        if self._over:
            self._hold(None)

    def _hold(self, stage: asyncio.Semaphore | None) -> None:
        if self._held:
            self._held.release()
        self._held = stage

    def seconds_left(self) -> float:
        with self.paused():
            return self._left

    def extend(self, seconds: float) -> None:
        """For work that a limit of its own bounds."""
        with self.paused():
            self._left += seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pauses may overlap."""
        loop = asyncio.get_running_loop()
        if self._clock and not self._clock.expired() and (deadline := self._clock.when()) is not None:
            self._left = deadline - loop.time()
            self._clock.reschedule(None)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if self._clock and not self._clock.expired() and not self._pauses:
                self._clock.reschedule(loop.time() + self._left)


async def _guarded(rollout: Callable[[], Awaitable[Trajectory]]) -> Trajectory | Failure:
    try:
        return await rollout()
    except FatalError:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # a user's code can raise the last two as well
        return Failure(cause_of(error))
