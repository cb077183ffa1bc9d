"""The one thread that touches the model. It runs small units of work, and the choice between them is fairness."""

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

_STALLED_SECONDS = 0.02  # between looks at a sampler whose requests only wait


class DeviceLoop:
    """Users take turns a unit at a time, and each user's jobs take turns at those units.

    While the sampler has work too, it gets as much time as all of them.
    """

    def __init__(self, sampler: Sampler | None, on_step: Callable[[], None] = lambda: None) -> None:
        """`on_step` is called on the thread after each step of the sampler."""
        self._on_step = on_step
        self._sampler = cast(Sampler, sampler)  # only `sample` leads to its use
        self._tickets = itertools.count()
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        # From here on, only the thread touches these.
        self._jobs: dict[
            str, deque[tuple[Generator[None, None, Any], Future[Any]]]
        ] = {}  # by user, the next first
        self._samples: dict[int, Future[SampleResult]] = {}
        self._owed_to_sampler = 0.0
        self._counted_until = time.monotonic()
        self._running = True
        self._thread = threading.Thread(target=self._serve, name="tinsmith-device", daemon=True)
        self._thread.start()

    def run(self, job: Generator[None, None, T], user: str = "") -> asyncio.Future[T]:
        """Runs a generator to its result. Other work may run wherever it yields."""
        future: Future[T] = Future()
        self._inbox.put(lambda: self._jobs.setdefault(user, deque()).append((job, future)))
        return asyncio.wrap_future(future)

    def call(self, function: Callable[[], T], user: str = "") -> asyncio.Future[T]:
        def job() -> Generator[None, None, T]:
            yield from ()
            return function()

        return self.run(job(), user)

    def sample(
        self, policy: Policy, request: SampleRequest, on_token: TokenCallback | None
    ) -> asyncio.Future[SampleResult]:
        """Cancelling the future stops the work. `on_token` is called on the event loop, always before the result."""
        future: Future[SampleResult] = Future()
        ticket = next(self._tickets)
        loop = asyncio.get_running_loop()
        relay = (lambda drawn: loop.call_soon_threadsafe(on_token, drawn)) if on_token else None
        self._inbox.put(
            lambda: self._add(
                ticket, future, lambda: self._sampler.add(ticket, policy, request, relay)
            )
        )
        future.add_done_callback(
            lambda _: self._inbox.put(lambda: self._cancel(ticket))
        )  # a no-op once it has ended
        return asyncio.wrap_future(future)

    def close(self) -> None:
        """Stops at the next yield or pause, and cancels the rest."""
        self._inbox.put(lambda: setattr(self, "_running", False))
        self._thread.join()
        for future in [
            *self._samples.values(),
            *(future for jobs in self._jobs.values() for _, future in jobs),
        ]:
            future.cancel()

    def pause(self) -> None:
        """Lets the sampler have its share. A job calls this wherever it cannot yield."""
        if (
            self._samples
        ):  # or the time that a GPU takes for the job's queued work would be charged to the sampler
            self._sampler.wait_for_device()
        self._share_with_sampler()
        if not self._running:
            raise UserError("the server is stopping")

    def _serve(self) -> None:
        while self._running:
            if self._jobs:
                self._step_job()
            else:
                self._sample_or_wait()
                self._owed_to_sampler, self._counted_until = 0.0, time.monotonic()
            self._share_with_sampler()

    def _sample_or_wait(self) -> None:
        if not self._samples:
            self._inbox.get()()
        elif not self._step_sampler():
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=_STALLED_SECONDS)()

    def _share_with_sampler(self) -> None:
        self._owed_to_sampler += self._lap()
        while self._running:
            if not self._inbox.empty():
                self._inbox.get()()
            elif self._samples and self._owed_to_sampler > 0:
                advanced = self._step_sampler()
                spent = self._lap()
                self._owed_to_sampler = self._owed_to_sampler - spent if advanced else 0.0
            else:
                break
        if not self._samples:
            self._owed_to_sampler = 0.0

    def _lap(self) -> float:
        before, self._counted_until = self._counted_until, time.monotonic()
        return self._counted_until - before

    def _step_job(self) -> None:
        user, jobs = next(iter(self._jobs.items()))
        job, future = jobs.popleft()
        if _advance(job, future):
            jobs.append((job, future))
        if self._jobs.pop(user):
            self._jobs[user] = jobs

    def _step_sampler(self) -> bool:
        """Returns False if its requests could only wait."""
        steps = self._sampler.stats.steps
        try:
            outcomes = self._sampler.step()
        except Exception as error:  # a fault that the sampler could not pin on a request; nobody may be left waiting
            outcomes = dict.fromkeys(self._samples, error)
            for ticket in outcomes:
                with contextlib.suppress(Exception):
                    self._sampler.cancel(ticket)
        for ticket, outcome in outcomes.items():
            if future := self._samples.pop(ticket, None):
                _settle(future, outcome)
        self._on_step()
        return bool(outcomes) or self._sampler.stats.steps > steps

    def _add(self, ticket: int, future: Future[SampleResult], add: Callable[[], None]) -> None:
        try:
            add()
        except Exception as error:
            _settle(future, error)
        else:
            self._samples[ticket] = future

    def _cancel(self, ticket: int) -> None:
        if self._samples.pop(ticket, None):
            self._sampler.cancel(ticket)


@dataclass(frozen=True)
class Share:
    """The device, as one user has it."""

    device: DeviceLoop
    user: str
    memory: Callable[
        [], contextlib.AbstractAsyncContextManager[None]
    ]  # held by work that takes more of it

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        return self.device.call(function, self.user)

    async def allocate(self, function: Callable[[], T]) -> T:
        async with self.memory():
            return await self.call(function)


def _advance(job: Generator[None, None, Any], future: Future[Any]) -> bool:
    """Runs one unit, and says whether there are more."""
    if future.cancelled():
        job.close()
        return False
    try:
        next(job)
    except StopIteration as stop:
        _settle(future, stop.value)
    except Exception as error:
        _settle(future, error)
    else:
        return True
    return False


def _settle(future: Future[Any], outcome: object) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
