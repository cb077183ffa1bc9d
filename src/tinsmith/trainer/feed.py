"""Keeps sampling ahead of training by at most `max_staleness` steps.

Groups are trained in the order they were started. Beyond those that this step is sure to use, at most `max_staleness`
batches are started, and every step uses up at least one batch. So no group waits for more than `max_staleness`
updates, none is thrown away for its age, and one count says where to resume.
"""

import asyncio
import collections
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NamedTuple

from tinsmith.core.errors import UserError
from tinsmith.rollout.trajectory import Group
from tinsmith.trainer.evaluation import commonest_failure

_FAILED_GROUPS = 4  # in a row before a run gives up, however small its batch
_AILING_STEPS = 5


class Drawn(NamedTuple):
    number: int  # its place in the order of the data
    version: int  # the updates that had been made when it started
    group: Group


@dataclass(frozen=True)
class Batch:
    """`seen` also has the groups that failed, and those that dynamic sampling passed over."""

    kept: list[Drawn]
    seen: list[Drawn]


@dataclass
class Feed:
    sample: Callable[[int], Coroutine[Any, Any, Group]]
    keeps: Callable[[Group], bool]
    batch_size: int
    max_staleness: int
    max_sample_batches: int
    steps: int
    started: int = 0

    def __post_init__(self) -> None:
        self._running: collections.deque[tuple[int, int, asyncio.Task[Group]]] = collections.deque()
        self._ailing = 0

    async def take(self, version: int) -> Batch:
        """The batch for the update that follows `version` others. `sample` must draw from those weights by now."""
        ahead = min(self.max_staleness, self.steps - version - 1) * self.batch_size
        kept: list[Drawn] = []
        seen: list[Drawn] = []
        while wanted := min(self.batch_size - len(kept), self.max_sample_batches * self.batch_size - len(seen)):
            seen.append(await self._next(version, wanted + ahead))
            if self.keeps(seen[-1].group):
                kept.append(seen[-1])
        while not any(each.group.trajectories for each in seen):
            if len(seen) >= _FAILED_GROUPS:
                raise UserError(f"every rollout of step {version + 1} failed. {_cause(seen)}")
            seen.append(await self._next(version, 1 + ahead))
            if self.keeps(seen[-1].group):
                kept.append(seen[-1])
        failed = sum(len(each.group.failures) for each in seen)
        self._ailing = self._ailing + 1 if failed > 3 * sum(len(each.group.trajectories) for each in seen) else 0
        if self._ailing == _AILING_STEPS:
            raise UserError(f"over three quarters of the rollouts failed for {_AILING_STEPS} steps. {_cause(seen)}")
        return Batch([each for each in kept if each.group.trajectories], seen)

    async def close(self) -> None:
        tasks = [task for _, _, task in self._running]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _next(self, version: int, room: int) -> Drawn:
        while len(self._running) < room:
            self._running.append((self.started, version, asyncio.create_task(self.sample(self.started))))
            self.started += 1
        number, begun_at, task = self._running.popleft()
        return Drawn(number, begun_at, await task)


def _cause(seen: list[Drawn]) -> str:
    return commonest_failure([each.group for each in seen])
