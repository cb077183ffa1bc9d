"""Keeps sampling ahead of training by at most `max_staleness` steps.

Groups are trained in the order in which they were started. Beyond those that the current step is
sure to use, at most `max_staleness` batches are started, and every step uses up at least one
batch. So no group waits for more than `max_staleness` steps, none is thrown away for its age, and
a single count of rows says where to resume.
"""

import asyncio
import collections
import dataclasses
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.rollout.trajectory import Group
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.system.tasks import gather_or_cancel
from tinsmith.trainer.failures import describe_failures
from tinsmith.trainer.rewards import record_rewards, score_ungraded

# So many groups in a row must fail before a run gives up, however small its batch.
_MIN_FAILED_GROUPS = 4
# A run gives up after so many steps in a row in which most rollouts were left out.
_MAX_FAILING_STEPS = 5
# A grader that can read 2% of replies raises on so many in a row with a chance of 0.6%.
_MAX_TRIAL_ATTEMPTS = 256


@dataclass(frozen=True)
class SampledGroup:
    """The rollouts of one training row."""

    row_index: int  # The row's position in the stream of training rows.
    version: int  # The number of steps that were complete when sampling started.
    group: Group


@dataclass(frozen=True)
class RolloutBatch:
    """The groups that one step uses up."""

    trained: list[SampledGroup]
    # Those, the groups that failed, and the groups that dynamic sampling filtered out.
    sampled: list[SampledGroup]
    rewards: RewardRecord  # The run's record, to the end of this batch.


@dataclass(frozen=True)
class _RunningGroup:
    row_index: int
    version: int
    task: asyncio.Task[Group]


@dataclass
class RolloutBuffer:
    """Starts groups of rollouts ahead of the steps that train on them, and hands out batches."""

    sample_group: Callable[[int], Coroutine[Any, Any, Group]]  # Takes a row's index.
    keeps_group: Callable[[Group], bool]  # Dynamic sampling's filter.
    batch_size: int
    max_staleness: int
    max_sample_batches: int
    steps: int
    next_row_index: int = 0
    rewards: RewardRecord = field(default_factory=RewardRecord)

    def __post_init__(self) -> None:
        self._running: collections.deque[_RunningGroup] = collections.deque()
        self._failing_steps = 0

    async def next_batch(self, version: int) -> RolloutBatch:
        """Returns the batch for the step that follows `version` others.

        By now, `sample_group` must sample from the weights of that version. Raises `UserError` if
        so many rollouts fail that the run cannot learn.
        """
        sampled, kept_indices = await self._collect_groups(version)
        # Only now is the lowest reward known that this batch's ungraded attempts are to get.
        sampled = [
            dataclasses.replace(each, group=score_ungraded(each.group, self.rewards))
            for each in sampled
        ]
        groups = [each.group for each in sampled]
        if all(group.all_failed for group in groups):
            await self._check_grader_works(groups, version + 1, sampled[-1].row_index + 1)
        self._check_failure_rate(groups)
        trained = [
            each for each in sampled if each.row_index in kept_indices and each.group.trajectories
        ]
        return RolloutBatch(trained, sampled, self.rewards)

    async def close(self) -> None:
        """Cancels the groups that are still running, and waits for them to end."""
        tasks = [running.task for running in self._running]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _collect_groups(self, version: int) -> tuple[list[SampledGroup], set[int]]:
        """Returns the groups that this step uses up, and the row indices of those to be kept."""
        later_steps = self.steps - version - 1
        lookahead = min(self.max_staleness, later_steps) * self.batch_size
        sampled: list[SampledGroup] = []
        kept_indices: set[int] = set()

        async def collect_one(still_needed: int) -> None:
            finished = await self._next_group(version, window=still_needed + lookahead)
            sampled.append(finished)
            self.rewards = record_rewards(self.rewards, [finished.group])
            if self.keeps_group(score_ungraded(finished.group, self.rewards)):
                kept_indices.add(finished.row_index)

        max_groups = self.max_sample_batches * self.batch_size
        while len(kept_indices) < self.batch_size and len(sampled) < max_groups:
            await collect_one(min(self.batch_size - len(kept_indices), max_groups - len(sampled)))
        while len(sampled) < _MIN_FAILED_GROUPS:
            if any(each.group.trajectories for each in sampled):
                break
            await collect_one(1)
        return sampled, kept_indices

    async def _next_group(self, version: int, window: int) -> SampledGroup:
        """Starts groups until `window` of them are running, and waits for the oldest."""
        while len(self._running) < window:
            task = asyncio.create_task(self.sample_group(self.next_row_index))
            self._running.append(_RunningGroup(self.next_row_index, version, task))
            self.next_row_index += 1
        oldest = self._running.popleft()
        return SampledGroup(oldest.row_index, oldest.version, await oldest.task)

    async def _check_grader_works(
        self, failed: Sequence[Group], step: int, first_row_index: int
    ) -> None:
        """Raises `UserError` unless some reply to the rows from `first_row_index` on is graded.

        A whole step can fail by chance, if the model seldom writes what the grader can read. The
        trial's rollouts are thrown away, so the trial changes nothing that the run learns.
        """
        trial: list[Group] = []
        while _merits_another_trial(failed, trial):
            start = first_row_index + len(trial)
            row_indices = range(start, start + self.batch_size)
            trial += await gather_or_cancel(self.sample_group(index) for index in row_indices)
            if not all(group.all_failed for group in trial):
                return
        message = f"every rollout of step {step} failed: {describe_failures(failed)}"
        if trial:
            attempts = sum(group.attempts for group in trial)
            message += f". So did {attempts} more, at the rows that follow"
        raise UserError(message)

    def _check_failure_rate(self, groups: Sequence[Group]) -> None:
        """Raises `UserError` once most rollouts have been left out for too many steps in a row."""
        left_out = sum(len(group.left_out) for group in groups)
        usable = sum(len(group.trajectories) for group in groups)
        self._failing_steps = self._failing_steps + 1 if left_out > 3 * usable else 0
        if self._failing_steps == _MAX_FAILING_STEPS:
            causes = describe_failures(groups, lambda group: group.left_out)
            raise UserError(
                f"over three quarters of the rollouts failed for {_MAX_FAILING_STEPS} steps: "
                f"{causes}"
            )


def _merits_another_trial(failed: Sequence[Group], trial: Sequence[Group]) -> bool:
    """Returns whether to sample another batch in search of a reply that can be graded.

    Only a grader that raises gets a long trial. Time-outs are slow, and a service's faults do not
    come by chance.
    """
    groups = [*failed, *trial]
    if len(groups) < _MIN_FAILED_GROUPS:
        return True
    failures = [failure for group in groups for failure in group.failures]
    raised = sum(not (failure.timed_out or failure.left_out) for failure in failures)
    trial_attempts = sum(group.attempts for group in trial)
    return raised > len(failures) / 2 and trial_attempts < _MAX_TRIAL_ATTEMPTS
