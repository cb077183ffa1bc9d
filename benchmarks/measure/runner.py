"""Runs one side in a process of its own, so that its peak memory is its own, and its failure ends
nothing else.
"""

import asyncio
import contextlib
import multiprocessing
import pkgutil
import re
import signal
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from benchmarks.measure.machine import timed
from benchmarks.models import Setup
from benchmarks.workloads import (
    Crowd,
    Episode,
    Example,
    Grpo,
    Queued,
    Rollout,
    SampleCall,
    Train,
    Work,
)

T = TypeVar("T")

_SPAWN = multiprocessing.get_context("spawn")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|MemoryError|RESOURCE_EXHAUSTED", re.IGNORECASE
)


@dataclass(frozen=True)
class Side:
    label: str
    program: str  # a class of `benchmarks.sides`, as module:name
    setup: Setup
    concurrency: int | None = None  # the most tenants or episodes that it runs at once
    flat: bool = False  # whether it trains on an episode's flat sequence, and not on its turns


class Timing(NamedTuple):
    seconds: float
    done: float  # shows that the work was done: the loss, or a count of tokens
    compiled: bool


class SideError(Exception):
    """A side failed, and its process has ended."""

    @property
    def is_out_of_memory(self) -> bool:
        return bool(_OUT_OF_MEMORY.search(str(self)))


class Runner:
    """Times work on one side, in a process that is started whenever none is running."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self._pipe: Connection | None = None

    def time(self, work: Work) -> Timing:
        if self.side.flat and isinstance(work, Episode):
            work = Train([work.flat])
        return self._call(_time, work, self.side.concurrency)

    def peak(self) -> int:
        """Returns the peak memory so far. Only the `served` and `direct` sides can tell."""
        return self._call(_peak)

    def stop(self) -> int | None:
        """Ends the process, and returns its peak memory if it was running."""
        if self._pipe is None:
            return None
        pipe = self._pipe
        self._pipe = None
        peak = None
        with pipe, contextlib.suppress(EOFError, OSError):
            pipe.send(None)
            peak = pipe.recv()
        self._process.join()
        return peak

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        if self._pipe is None:
            self._pipe, far_end = _SPAWN.Pipe()
            self._process = _SPAWN.Process(target=_serve, args=(self.side, far_end))
            with far_end:
                self._process.start()
        try:
            self._pipe.send((function, arguments))
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            killed = self._process.exitcode == -signal.SIGKILL
            answer = SideError(
                "killed, as the system does when out of memory" if killed else "its process ended"
            )
        if isinstance(answer, SideError):
            self.stop()
            raise answer
        return answer


def call_in_subprocess(function: Callable[..., T], *arguments: object) -> T:
    """Calls a function in a new process.

    The calling process must stay small, as its children's peak memory starts from its own.
    """
    with ProcessPoolExecutor(1, _SPAWN) as child:
        return child.submit(function, *arguments).result()


def _serve(side: Side, pipe: Connection) -> None:
    """Answers calls until it is sent None.

    However it ends, it closes the side, so that no server is left behind.
    """
    program = None
    try:
        for function, arguments in iter(pipe.recv, None):
            try:
                program = program or pkgutil.resolve_name(f"benchmarks.sides.{side.program}")(
                    side.setup
                )
                answer = function(program, *arguments)
            except Exception:
                answer = SideError(traceback.format_exc())
            pipe.send(answer)
    finally:
        peak = program.close() if program else None
    pipe.send(peak)


def _peak(program: Any) -> int:
    return program.peak()


def _time(program: Any, work: Work, concurrency: int | None) -> Timing:
    compilations = getattr(program, "compilations", int)
    before = compilations()
    if isinstance(work, Grpo):
        seconds, done = program.grpo_step(work.rollout)
    else:
        seconds, done = timed(lambda: asyncio.run(_do(program, work, concurrency)))
    return Timing(seconds, done, compilations() > before)


async def _do(program: Any, work: Work, concurrency: int | None) -> float:
    if isinstance(work, Train):
        return await program.train(0, work.examples)
    if isinstance(work, Rollout):
        return sum(map(len, await program.sample(0, work)))
    if isinstance(work, Queued):
        return sum(await asyncio.gather(*(program.train(0, each.examples) for each in work.steps)))
    if isinstance(work, Crowd):
        sample = await program.sampler(0)
        jobs = [
            _episode(sample, observations, work.max_tokens) for observations in work.observations
        ]
    else:
        jobs = [_rl_step(program, tenant, rollout) for tenant, rollout in enumerate(work.rollouts)]
    places = asyncio.Semaphore(concurrency or len(jobs))

    async def when_admitted(job: Awaitable[int]) -> int:
        async with places:
            return await job

    return sum(await asyncio.gather(*map(when_admitted, jobs)))


async def _episode(sample: SampleCall, observations: list[list[int]], max_tokens: int) -> int:
    history: list[int] = []
    for observation in observations:
        history += observation
        (reply,) = await sample(Rollout([history], 1, max_tokens))
        history += reply
    return len(history)


async def _rl_step(program: Any, tenant: int, work: Rollout) -> int:
    (prompt,), replies = work.prompts, await program.sample(tenant, work)
    await program.train(tenant, [Example(prompt + reply, len(prompt)) for reply in replies])
    return sum(map(len, replies))
