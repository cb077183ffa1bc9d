"""The one thread that runs a base model, and shares its time fairly among users and the sampler.

Training work is a *job*: a generator that yields between small units, such as micro-batches.
"""

import asyncio
import contextlib
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Sampler
from tinsmith.core.sampling import SampleRequest, SampleResult, TokenCallback
from tinsmith.core.weights import Policy

T = TypeVar("T")

_STALLED_POLL_SECONDS = 0.02  # How often to step a sampler whose requests are all waiting.


@dataclass(frozen=True)
class _Job:
    generator: Generator[None, None, Any]
    future: Future[Any]

    def advance(self) -> bool:
        """Runs one unit, and returns whether there are more."""
        if self.future.cancelled():
            self.generator.close()
            return False
        try:
            next(self.generator)
        except StopIteration as stop:
            _resolve(self.future, stop.value)
        except Exception as error:
            _resolve(self.future, error)
        else:
            return True
        return False


class DeviceLoop:
    """Runs jobs and sampler steps on one thread.

    Units are scheduled round-robin among users, and then round-robin among each user's jobs. While
    the sampler has work too, it gets as much time as all of the jobs together.
    """

    def __init__(
        self, sampler: Sampler | None, on_sampler_step: Callable[[], None] = lambda: None
    ) -> None:
        """Starts the thread, which calls `on_sampler_step` after each step of the sampler."""
        self._on_sampler_step = on_sampler_step
        # With a remote sampler this is None. `sample` is then never called, so it is never used.
        self._sampler = cast(Sampler, sampler)
        self._request_ids = itertools.count()
        # Other threads change the loop's state only by sending it functions to call.
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

        # Only the device thread touches these.
        self._jobs_by_user: dict[str, deque[_Job]] = {}  # The user to serve next is first.
        self._sample_futures: dict[int, Future[SampleResult]] = {}  # By request id.
        self._seconds_owed_to_sampler = 0.0
        self._stopwatch_started_at = time.monotonic()
        self._is_running = True

        self._thread = threading.Thread(target=self._run_loop, name="tinsmith-device", daemon=True)
        self._thread.start()

    def run(self, generator: Generator[None, None, T], user: str = "") -> asyncio.Future[T]:
        """Runs a generator to its return value. Other work may run wherever it yields."""
        future: Future[T] = Future()
        job = _Job(generator, future)
        self._inbox.put(lambda: self._jobs_by_user.setdefault(user, deque()).append(job))
        return asyncio.wrap_future(future)

    def call(self, function: Callable[[], T], user: str = "") -> asyncio.Future[T]:
        """Runs a function as a job of one unit."""

        def single_unit() -> Generator[None, None, T]:
            yield from ()  # This makes the function a generator.
            return function()

        return self.run(single_unit(), user)

    def sample(
        self, policy: Policy, request: SampleRequest, on_token: TokenCallback | None
    ) -> asyncio.Future[SampleResult]:
        """Gives the sampler a request, which stops if the future is cancelled.

        `on_token` is called on the caller's event loop, and always before the result arrives.
        """
        future: Future[SampleResult] = Future()
        request_id = next(self._request_ids)
        loop = asyncio.get_running_loop()
        relay = (lambda token: loop.call_soon_threadsafe(on_token, token)) if on_token else None

        def add_request() -> None:
            try:
                self._sampler.add(request_id, policy, request, relay)
            except Exception as error:
                _resolve(future, error)
            else:
                self._sample_futures[request_id] = future

        def cancel_if_unfinished() -> None:
            if self._sample_futures.pop(request_id, None):
                self._sampler.cancel(request_id)

        self._inbox.put(add_request)
        future.add_done_callback(lambda _: self._inbox.put(cancel_if_unfinished))
        return asyncio.wrap_future(future)

    def pause(self) -> None:
        """Runs the sampler for the time that it is owed, from within a job's unit.

        A backend calls this on the device thread where it cannot yield, such as between layers.
        Raises `UserError` once the loop is closing, which ends the job.
        """
        if self._sample_futures:
            # Otherwise the GPU's time for the job's queued kernels would be charged to the sampler.
            self._sampler.wait_for_device()
        self._repay_sampler()
        if not self._is_running:
            raise UserError("the server is stopping")

    def close(self) -> None:
        """Stops the thread at the next yield or pause, and cancels all unfinished work."""
        self._inbox.put(self._stop)
        self._thread.join()
        for future in self._sample_futures.values():
            future.cancel()
        for jobs in self._jobs_by_user.values():
            for job in jobs:
                job.future.cancel()

    # The methods below run on the device thread.

    def _stop(self) -> None:
        self._is_running = False

    def _run_loop(self) -> None:
        while self._is_running:
            if self._jobs_by_user:
                self._advance_next_job()
            else:
                self._sample_or_wait()
                # Time in which no job wanted the device is owed to nobody.
                self._seconds_owed_to_sampler = 0.0
                self._stopwatch_started_at = time.monotonic()
            self._repay_sampler()

    def _handle_message(self, timeout: float | None = None) -> None:
        message = self._inbox.get(timeout=timeout)
        message()

    def _sample_or_wait(self) -> None:
        if not self._sample_futures:
            self._handle_message()
        elif not self._step_sampler():
            with contextlib.suppress(queue.Empty):
                self._handle_message(_STALLED_POLL_SECONDS)

    def _repay_sampler(self) -> None:
        """Empties the inbox, and steps the sampler for as long as jobs have had the device."""
        self._seconds_owed_to_sampler += self._restart_stopwatch()
        while self._is_running:
            if not self._inbox.empty():
                self._handle_message()
            elif self._sample_futures and self._seconds_owed_to_sampler > 0:
                made_progress = self._step_sampler()
                self._seconds_owed_to_sampler -= self._restart_stopwatch()
                if not made_progress:
                    self._seconds_owed_to_sampler = 0.0
            else:
                break
        if not self._sample_futures:
            self._seconds_owed_to_sampler = 0.0

    def _restart_stopwatch(self) -> float:
        """Returns the seconds since the stopwatch was last restarted, and restarts it."""
        started_at = self._stopwatch_started_at
        self._stopwatch_started_at = time.monotonic()
        return self._stopwatch_started_at - started_at

    def _advance_next_job(self) -> None:
        """Runs one unit of the next user's next job, and then puts both last in order."""
        user, jobs = next(iter(self._jobs_by_user.items()))
        job = jobs.popleft()
        if job.advance():
            jobs.append(job)
        del self._jobs_by_user[user]
        if jobs:
            self._jobs_by_user[user] = jobs

    def _step_sampler(self) -> bool:
        """Runs one step of the sampler. Returns False if its requests could only wait."""
        steps_before = self._sampler.stats.steps
        try:
            outcomes = self._sampler.step()
        except Exception as error:
            # The sampler could not blame one request, so all fail and nobody is left waiting.
            outcomes = dict.fromkeys(self._sample_futures, error)
            for request_id in outcomes:
                with contextlib.suppress(Exception):
                    self._sampler.cancel(request_id)
        for request_id, outcome in outcomes.items():
            future = self._sample_futures.pop(request_id, None)
            if future:
                _resolve(future, outcome)
        self._on_sampler_step()
        return bool(outcomes) or self._sampler.stats.steps > steps_before


@dataclass(frozen=True)
class UserDevice:
    """Runs functions on the device loop, in one user's share of its time."""

    loop: DeviceLoop
    user: str
    # Keeps the device's memory with the trainer, if a sampler is colocated with it.
    use_memory: Callable[[], contextlib.AbstractAsyncContextManager[None]]

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        return self.loop.call(function, self.user)

    async def call_allocating(self, function: Callable[[], T]) -> T:
        """Runs a function that allocates device memory."""
        async with self.use_memory():
            return await self.call(function)


def _resolve(future: Future[Any], outcome: object) -> None:
    """Gives a future its result or error, unless it has been cancelled meanwhile."""
    with contextlib.suppress(InvalidStateError):
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
