"""Runs one side in a process of its own, so that its peak memory is its own."""

import asyncio
import contextlib
import multiprocessing
import pkgutil
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.models import Setup
from benchmarks.workloads import Example, Rollout, Train, Work

_side: Any = None  # in the child


class Runner:
    def __init__(self, child: ProcessPoolExecutor, vocabulary: int) -> None:
        self._child = child
        self.vocabulary = vocabulary
        self.peak_bytes = 0  # known once it has closed
        self._compilations = 0

    def time(self, work: Work, *, together: bool) -> tuple[float, float]:
        """Seconds, and a figure that shows the work was done: the loss, or the number of tokens sampled."""
        return self._child.submit(_time, work, together).result()

    def has_compiled(self) -> bool:
        """Since this was last asked."""
        before, self._compilations = self._compilations, self._child.submit(_compilations).result()
        return self._compilations > before


@contextlib.contextmanager
def start(side: str, setup: Setup) -> Iterator[Runner]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        runner = Runner(child, child.submit(_open, side, setup).result())
        try:
            yield runner
        finally:
            runner.peak_bytes = child.submit(_close).result()


def _open(side: str, setup: Setup) -> int:
    global _side
    _side = pkgutil.resolve_name(side)(setup)
    return _side.vocabulary


def _compilations() -> int:
    return _side.compilations() if hasattr(_side, "compilations") else 0


def _close() -> int:
    return _side.close()


def _time(work: Work, together: bool) -> tuple[float, float]:
    begun = time.perf_counter()
    done = asyncio.run(_do(work, together))
    return time.perf_counter() - begun, done


async def _do(work: Work, together: bool) -> float:
    if isinstance(work, Train):
        return await _side.train(0, work.examples)
    if isinstance(work, Rollout):
        return sum(map(len, await _side.sample(0, work)))
    steps = [_rl_step(tenant, rollout) for tenant, rollout in enumerate(work.rollouts)]
    return sum(await asyncio.gather(*steps) if together else [await step for step in steps])


async def _rl_step(tenant: int, work: Rollout) -> int:
    (prompt,), replies = work.prompts, await _side.sample(tenant, work)
    await _side.train(tenant, [Example(prompt + reply, len(prompt)) for reply in replies])
    return sum(map(len, replies))
