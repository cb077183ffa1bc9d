"""Scores failed attempts, and says which attempts pass, by what a run has seen of its rewards."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.rollout.trajectory import Group, Trajectory
from tinsmith.store.run_folder.layout import CONFIG, find_policy, sibling_checkpoints
from tinsmith.store.run_folder.state import RewardRecord, read_state
from tinsmith.trainer.config.loading import as_table, read_toml
from tinsmith.trainer.config.schema import Config

_ROUNDING = 1e-6  # a reward that is a sum of shares may fall just short of its mark


def record_rewards(record: RewardRecord, groups: Iterable[Group]) -> RewardRecord:
    """Returns the record with these groups in it. A run adds them in the data's order, and not as they end."""
    lowest = record.lowest
    non_binary = set(record.non_binary)
    for group in groups:
        for trajectory in group.trajectories:
            lowest = min(lowest, trajectory.reward)
            if trajectory.graded and not trajectory.built_in and not _is_binary(trajectory):
                non_binary.add(_environment_of(group))
    return RewardRecord(lowest=lowest, non_binary=tuple(sorted(non_binary)))


def stored_rewards(config: Config) -> RewardRecord:
    """Returns the newest record of the run that made `checkpoint`, or else of the one in `run_dir`.

    A run with another grader says nothing of this one's rewards.
    """
    grader = _grader_in(as_table(config))
    for named in filter(None, (config.checkpoint, config.run_dir)):
        with contextlib.suppress(
            UserError
        ):  # a run may have no checkpoint yet, or be damaged where it is not needed
            saved = sibling_checkpoints(Path(find_policy(named) or named))
            if saved and _grader_in(read_toml(saved[-1].parents[2] / CONFIG)) == grader:
                return read_state(saved[-1].parent).rewards
    return RewardRecord()


def score_ungraded(group: Group, record: RewardRecord) -> Group:
    """Gives the lowest reward to each attempt that has none from its grader, nor one that a built-in defines."""
    if all(each.graded or each.built_in for each in group.trajectories):
        return group
    trajectories = [
        each if each.graded or each.built_in else each.as_wrong(min(each.reward, record.lowest))
        for each in group.trajectories
    ]
    return dataclasses.replace(group, trajectories=trajectories)


def defines_passing(group: Group, record: RewardRecord) -> bool:
    """Returns whether a built-in or a 0/1 reward grades the group."""
    return _environment_of(group) not in record.non_binary and all(
        each.can_pass for each in group.trajectories
    )


def passed(trajectory: Trajectory, threshold: float | None) -> bool:
    """A built-in's right answer passes whatever the threshold, which may be meant for another source's scale."""
    if not trajectory.graded:
        return False
    is_right = (
        trajectory.turns[-1].reward >= 1 - _ROUNDING
    )  # the last turn decides, so partial credit cannot add up
    if threshold is None:
        return is_right
    return (trajectory.built_in and is_right) or trajectory.reward >= threshold - _ROUNDING * abs(
        threshold
    )


def _is_binary(trajectory: Trajectory) -> bool:
    """A point for an earlier turn makes the reward a sum, even where the total is 1."""
    *earlier, last = (turn.reward for turn in trajectory.turns)
    return not any(earlier) and (last == 0 or math.isclose(last, 1, abs_tol=_ROUNDING))


def _grader_in(config: Mapping[str, Any]) -> tuple[Any, ...]:
    environment = config.get("environment", {})
    return environment.get("reward"), environment.get("env_class"), config.get("agent", {})


def _environment_of(group: Group) -> str:
    return group.row.env_class or ""
