"""Keeps sampling ahead of training by at most `max_staleness` steps.

Groups are trained in the order they were started. Beyond those that this step is sure to use, at most `max_staleness`
batches are started, and every step uses up at least one batch. So no group waits for more than `max_staleness`
updates, none is thrown away for its age, and one count says where to resume.
"""

import asyncio
import collections
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tinsmith.core.errors import UserError
from tinsmith.rollout.trajectory import Group
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.system.tasks import gather_or_cancel
from tinsmith.trainer.failures import describe_failures
from tinsmith.trainer.rewards import record_rewards, score_ungraded

_FAILED_GROUPS = 4  # in a row before a run gives up, however small its batch
_AILING_STEPS = 5
_TRIAL_ATTEMPTS = (
    256  # a grader that can read 2% of replies raises on so many in a row with a chance of 0.6%
)


class Drawn(NamedTuple):
    number: int  # its place in the order of the data
    version: int  # the updates that had been made when it started
    group: Group


@dataclass(frozen=True)
class Batch:
    """`seen` also has the groups that failed, and those that dynamic sampling passed over."""

    kept: list[Drawn]
    seen: list[Drawn]
    rewards: RewardRecord  # of the run, to the end of this batch


@dataclass
class RolloutBuffer:
    sample: Callable[[int], Coroutine[Any, Any, Group]]
    keeps: Callable[[Group], bool]
    batch_size: int
    max_staleness: int
    max_sample_batches: int
    steps: int
    started: int = 0
    rewards: RewardRecord = field(default_factory=RewardRecord)

    def __post_init__(self) -> None:
        self._running: collections.deque[tuple[int, int, asyncio.Task[Group]]] = collections.deque()
        self._ailing = 0

    async def take(self, version: int) -> Batch:
        """The batch for the update that follows `version` others. `sample` must draw from those weights by now."""
        ahead = min(self.max_staleness, self.steps - version - 1) * self.batch_size
        kept: set[int] = set()  # by their numbers
        seen: list[Drawn] = []

        async def draw(wanted: int) -> None:
            drawn = await self._next(version, wanted + ahead)
            seen.append(drawn)
            self.rewards = record_rewards(self.rewards, [drawn.group])
            if self.keeps(score_ungraded(drawn.group, self.rewards)):
                kept.add(drawn.number)

        most = self.max_sample_batches * self.batch_size
        while len(kept) < self.batch_size and len(seen) < most:
            await draw(min(self.batch_size - len(kept), most - len(seen)))
        while not any(each.group.trajectories for each in seen) and len(seen) < _FAILED_GROUPS:
            await draw(1)
        seen = [each._replace(group=score_ungraded(each.group, self.rewards)) for each in seen]
        groups = [each.group for each in seen]
        if all(group.all_failed for group in groups):
            await self._refuse_broken_grader(groups, version + 1, seen[-1].number + 1)
        left_out = sum(len(group.left_out) for group in groups)
        self._ailing = (
            self._ailing + 1
            if left_out > 3 * sum(len(group.trajectories) for group in groups)
            else 0
        )
        if self._ailing == _AILING_STEPS:
            causes = describe_failures(groups, lambda group: group.left_out)
            raise UserError(
                f"over three quarters of the rollouts failed for {_AILING_STEPS} steps: {causes}"
            )
        return Batch(
            [each for each in seen if each.number in kept and each.group.trajectories],
            seen,
            self.rewards,
        )

    async def _refuse_broken_grader(self, failed: Sequence[Group], step: int, number: int) -> None:
        """Raises unless the grader can grade a reply to the rows from `number` on.

        A step can fail whole by chance, if the model seldom writes what the grader can read. The trial's rollouts are
        thrown away, so it changes nothing that the run learns.
        """
        trial: list[Group] = []
        while _merits_another_trial(failed, trial):
            first = number + len(trial)
            trial += await gather_or_cancel(
                self.sample(each) for each in range(first, first + self.batch_size)
            )
            if not all(group.all_failed for group in trial):
                return
        message = f"every rollout of step {step} failed: {describe_failures(failed)}"
        if trial:
            message += (
                f". So did {sum(group.attempts for group in trial)} more, at the rows that follow"
            )
        raise UserError(message)

    async def close(self) -> None:
        tasks = [task for _, _, task in self._running]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _next(self, version: int, room: int) -> Drawn:
        while len(self._running) < room:
            self._running.append(
                (self.started, version, asyncio.create_task(self.sample(self.started)))
            )
            self.started += 1
        number, begun_at, task = self._running.popleft()
        return Drawn(number, begun_at, await task)


def _merits_another_trial(failed: Sequence[Group], trial: Sequence[Group]) -> bool:
    """Only a grader that raises gets a long trial. Time-outs are slow, and a service's faults are not by chance."""
    groups = [*failed, *trial]
    if len(groups) < _FAILED_GROUPS:
        return True
    failures = [failure for group in groups for failure in group.failures]
    raised = sum(not (failure.timed_out or failure.left_out) for failure in failures)
    return raised > len(failures) / 2 and sum(group.attempts for group in trial) < _TRIAL_ATTEMPTS
