"""Runs one rollout under a time limit, and turns whatever goes wrong in it into a `Failure`."""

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
    """An error that ends the whole run, where any other error would only fail its attempt."""


class StageSemaphores(NamedTuple):
    """The concurrency limit of each stage, which all attempts share, first come first served."""

    setup: asyncio.Semaphore
    generation: asyncio.Semaphore
    grading: asyncio.Semaphore


class Attempt:
    """One try at a row, which goes through set-up, generation and grading.

    An attempt holds a slot of the stage that it is in. Its clock stops while it waits for a slot or
    for the model, because that time says only how busy they are. The clock keeps running during the
    set-up and while it waits for outside services, but that time is counted as *external*: if it is
    most of the limit, a time-out is not blamed on the model's reply.
    """

    def __init__(self, seconds: float, stages: StageSemaphores) -> None:
        self._time_limit = seconds
        self._extended_limit = seconds  # with the time that `extend` has added
        self._seconds_left = seconds  # up to date only while the clock is stopped
        self._timeout: asyncio.Timeout | None = None
        self._num_pauses = 0
        # The external time of the set-up and of the waits that have ended.
        self._external_seconds = 0.0
        # For each wait that is still going on, the time on the clock from which it is external.
        self._external_wait_starts: list[float] = []

        self._stages = stages
        self._stage: asyncio.Semaphore | None = None  # the one whose slot the attempt holds
        self._stage_change_lock = asyncio.Lock()
        self._has_ended = False

        # Why the recording proxy rejected the latest request, which may be why the rollout fails.
        self.proxy_error = ""

    async def run(self, rollout: Callable[[], Awaitable[Trajectory]]) -> Trajectory | Failure:
        """Waits for a set-up slot, and runs the rollout until it ends or its time is up.

        The rollout is a task that is not awaited once it is cancelled, so it cannot hold up the run
        by ignoring the cancellation.
        """
        await self._stages.setup.acquire()
        self._stage = self._stages.setup
        task = asyncio.create_task(self._run_catching_errors(rollout))
        try:
            async with asyncio.timeout(self._time_limit) as self._timeout:
                await asyncio.wait([task])
        except TimeoutError:
            return self._timeout_failure()
        finally:
            self._timeout = None
            self._has_ended = True
            self._release_slot()
            task.cancel()
        return task.result()

    async def enter_generation(self) -> None:
        """Moves from set-up to generation. Raises `CancelledError` if the attempt has ended.

        The set-up slot is kept until a generation slot is free, so that no more episodes stand
        ready than there are set-up slots.
        """
        async with self._stage_change_lock:
            if self._stage is self._stages.setup:
                self._external_seconds = self._seconds_past(0)
                await self._enter(self._stages.generation)
            if self._has_ended:
                raise asyncio.CancelledError

    async def enter_grading(self) -> None:
        """Frees the current slot, so that slow graders never stall sampling, and enters grading."""
        async with self._stage_change_lock:
            if self._stage is not self._stages.grading:
                self._release_slot()
                await self._enter(self._stages.grading)

    def seconds_left(self) -> float:
        """Returns the time until the attempt times out."""
        with self.paused():
            return self._seconds_left

    def extend(self, seconds: float) -> None:
        """Adds time to the clock, for work that has a time limit of its own."""
        with self.paused():
            self._seconds_left += seconds
            self._extended_limit += seconds

    @contextlib.contextmanager
    def external(self, after: float) -> Iterator[None]:
        """Counts the time that the block takes beyond `after` seconds as external."""
        start = self._seconds_past(0) + after
        self._external_wait_starts.append(start)
        try:
            yield
        finally:
            self._external_wait_starts.remove(start)
            self._external_seconds += self._seconds_past(start)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock for the length of the block. Several pauses may overlap."""
        loop = asyncio.get_running_loop()
        if self._timeout and not self._timeout.expired():
            deadline = self._timeout.when()
            if deadline is not None:
                self._seconds_left = deadline - loop.time()
                self._timeout.reschedule(None)
        self._num_pauses += 1
        try:
            yield
        finally:
            self._num_pauses -= 1
            if self._timeout and not self._timeout.expired() and not self._num_pauses:
                self._timeout.reschedule(loop.time() + self._seconds_left)

    async def _run_catching_errors(
        self, rollout: Callable[[], Awaitable[Trajectory]]
    ) -> Trajectory | Failure:
        attempt_clock.current.set(self)
        try:
            return await rollout()
        except (FatalError, KeyboardInterrupt, GeneratorExit):
            raise
        # A user's code may call `sys.exit`, and math-verify's time-out is not an `Exception`.
        except BaseException as error:
            return Failure(
                cause_of(error),
                timed_out=isinstance(error, GraderTimeoutError),
                left_out=is_external_fault(error, proxy_refused=bool(self.proxy_error)),
            )

    def _timeout_failure(self) -> Failure:
        cause = (
            f"the environment took more than {self._time_limit:g} s in one episode "
            "(rollout.timeout)"
        )
        if self.proxy_error:
            cause += f": {self.proxy_error}"
        ongoing_seconds = sum(map(self._seconds_past, self._external_wait_starts))
        is_mostly_external = self._external_seconds + ongoing_seconds > self._extended_limit / 2
        return Failure(cause, timed_out=True, left_out=is_mostly_external)

    async def _enter(self, stage: asyncio.Semaphore) -> None:
        with self.paused():
            await stage.acquire()
        self._release_slot()
        self._stage = stage
        # A rollout that ignores its cancellation must not keep a slot.
        if self._has_ended:
            self._release_slot()

    def _release_slot(self) -> None:
        if self._stage:
            self._stage.release()
        self._stage = None

    def _seconds_past(self, start: float) -> float:
        """Returns how far the clock has run past `start` seconds, or 0 if it has not."""
        deadline = self._timeout.when() if self._timeout else None
        if deadline is None:
            seconds_left = self._seconds_left
        else:
            seconds_left = deadline - asyncio.get_running_loop().time()
        return max(0, self._extended_limit - seconds_left - start)
