"""Takes one rollout through its stages against the clock, and turns whatever goes wrong into a `Failure`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderTimeoutError
from tinsmith.rollout.external_faults import is_external_fault
from tinsmith.rollout.trajectory import Failure, Trajectory
from tinsmith.system import attempt_clock
from tinsmith.system.tracebacks import cause_of


class FatalError(UserError):
    """It is the run's and not one attempt's, so it ends the run where any other error would be a `Failure`."""


class StageSemaphores(NamedTuple):
    """The bound on each stage, which all attempts share. Each is first come, first served."""

    setup: asyncio.Semaphore
    generation: asyncio.Semaphore
    grading: asyncio.Semaphore


class Attempt:
    """Its clock stops while it waits for a slot or for the model, because that time says only how busy they are."""

    def __init__(self, seconds: float, slots: StageSemaphores) -> None:
        self._seconds = self._left = seconds
        self._allowed = seconds  # with every extension
        self._external_seconds = (
            0.0  # on the clock, but spent in the set-up or in waits for services that have ended
        )
        self._external_waits: list[
            float
        ] = []  # for each that goes on, the time on the clock from which it counts
        self._slots = slots
        self._held: asyncio.Semaphore | None = None
        self._moving = asyncio.Lock()
        self._over = False
        self._clock: asyncio.Timeout | None = None
        self._pauses = 0
        self.hindrance = (
            ""  # the proxy's refusal of the latest request, which may be what the rollout fails by
        )

    async def run(self, rollout: Callable[[], Awaitable[Trajectory]]) -> Trajectory | Failure:
        """The rollout is a task that is never waited for once cancelled, so it cannot hold on by ignoring that."""
        await self._slots.setup.acquire()
        self._held = self._slots.setup
        task = asyncio.create_task(self._guarded(rollout))
        try:
            async with asyncio.timeout(self._seconds) as self._clock:
                await asyncio.wait([task])
        except TimeoutError:
            return self._time_out()
        finally:
            self._clock, self._over = None, True
            self._hold(None)
            task.cancel()
        return task.result()

    async def _guarded(self, rollout: Callable[[], Awaitable[Trajectory]]) -> Trajectory | Failure:
        attempt_clock.current.set(self)
        try:
            return await rollout()
        except (FatalError, KeyboardInterrupt, GeneratorExit):
            raise
        except (
            BaseException
        ) as error:  # a user's code may exit, and math-verify's time-out is no Exception
            left_out = is_external_fault(error, proxy_refused=bool(self.hindrance))
            return Failure(cause_of(error), isinstance(error, GraderTimeoutError), left_out)

    def _time_out(self) -> Failure:
        """The reply is not to blame if the set-up and services took most of the time."""
        cause = (
            f"the environment took more than {self._seconds:g} s in one episode (rollout.timeout)"
        )
        if self.hindrance:
            cause += f": {self.hindrance}"
        external_seconds = self._external_seconds + sum(
            map(self._seconds_since, self._external_waits)
        )
        return Failure(cause, timed_out=True, left_out=external_seconds > self._allowed / 2)

    async def enter_generation(self) -> None:
        """It keeps its set-up slot until it has the next, so that no more episodes stand ready than those slots."""
        async with self._moving:
            if self._held is self._slots.setup:
                self._external_seconds = self._seconds_since(0)
                await self._enter(self._slots.generation)
            if self._over:
                raise asyncio.CancelledError

    async def enter_grading(self) -> None:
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
            self._allowed += seconds

    def _seconds_since(self, start: float) -> float:
        """Returns how far the clock has run past `start` seconds, or 0."""
        deadline = self._clock.when() if self._clock else None
        left = self._left if deadline is None else deadline - asyncio.get_running_loop().time()
        return max(0, self._allowed - left - start)

    @contextlib.contextmanager
    def external(self, after: float) -> Iterator[None]:
        """Counts the time that the body takes beyond `after` seconds as a service's."""
        start = self._seconds_since(0) + after
        self._external_waits.append(start)
        try:
            yield
        finally:
            self._external_waits.remove(start)
            self._external_seconds += self._seconds_since(start)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pauses may overlap."""
        loop = asyncio.get_running_loop()
        if (
            self._clock
            and not self._clock.expired()
            and (deadline := self._clock.when()) is not None
        ):
            self._left = deadline - loop.time()
            self._clock.reschedule(None)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if self._clock and not self._clock.expired() and not self._pauses:
                self._clock.reschedule(loop.time() + self._left)
