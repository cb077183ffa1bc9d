"""Scores failed attempts and decides which attempts pass, from the rewards that a run has seen."""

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

# A reward that is a sum of shares may fall this far short of the value that it stands for.
_ROUNDING = 1e-6


def record_rewards(record: RewardRecord, groups: Iterable[Group]) -> RewardRecord:
    """Returns the record, updated with the rewards of these groups.

    A run adds groups in the data's order and not as they finish, so that the record is repeatable.
    """
    lowest = record.lowest
    non_binary = set(record.non_binary)
    for group in groups:
        for trajectory in group.trajectories:
            lowest = min(lowest, trajectory.reward)
            if trajectory.graded and not trajectory.built_in and not _is_binary(trajectory):
                non_binary.add(_environment_name(group))
    return RewardRecord(lowest=lowest, non_binary=tuple(sorted(non_binary)))


def load_reward_record(config: Config) -> RewardRecord:
    """Returns the newest record of the run that made `checkpoint`, or else of the one in `run_dir`.

    A run with another grader says nothing of this config's rewards, and is passed over.
    """
    grader = _grader_settings(as_table(config))
    for path in filter(None, (config.checkpoint, config.run_dir)):
        # A run may have no checkpoint yet, or be damaged where an evaluation does not need it.
        with contextlib.suppress(UserError):
            policies = sibling_checkpoints(Path(find_policy(path) or path))
            if not policies:
                continue
            newest_checkpoint = policies[-1].parent
            run_dir = newest_checkpoint.parents[1]
            if _grader_settings(read_toml(run_dir / CONFIG)) == grader:
                return read_state(newest_checkpoint).rewards
    return RewardRecord()


def score_ungraded(group: Group, record: RewardRecord) -> Group:
    """Returns the group with the run's lowest reward for each attempt that was not graded.

    A built-in environment defines its own reward for such an attempt, which stays.
    """
    if all(map(_has_own_reward, group.trajectories)):
        return group
    trajectories = []
    for trajectory in group.trajectories:
        if _has_own_reward(trajectory):
            trajectories.append(trajectory)
        else:
            trajectories.append(trajectory.as_wrong(min(trajectory.reward, record.lowest)))
    return dataclasses.replace(group, trajectories=trajectories)


def has_pass_rate(group: Group, record: RewardRecord) -> bool:
    """Returns whether passing is defined with no threshold: by a built-in, or a 0/1 reward."""
    if _environment_name(group) in record.non_binary:
        return False
    return all(trajectory.can_pass for trajectory in group.trajectories)


def is_pass(trajectory: Trajectory, threshold: float | None) -> bool:
    """Returns whether the answer is right or, given a threshold, the total reward reaches it.

    A built-in's right answer passes whatever the threshold, which may be meant for the scale of
    another data source.
    """
    if not trajectory.graded:
        return False
    # The last turn decides, so that partial credit cannot add up to a pass.
    is_right = trajectory.turns[-1].reward >= 1 - _ROUNDING
    if threshold is None:
        return is_right
    reaches_threshold = trajectory.reward >= threshold - _ROUNDING * abs(threshold)
    return (trajectory.built_in and is_right) or reaches_threshold


def _has_own_reward(trajectory: Trajectory) -> bool:
    return trajectory.graded or trajectory.built_in


def _is_binary(trajectory: Trajectory) -> bool:
    """Returns whether the last turn earns 0 or 1, and no earlier turn earns anything."""
    *earlier, last = (turn.reward for turn in trajectory.turns)
    return not any(earlier) and (last == 0 or math.isclose(last, 1, abs_tol=_ROUNDING))


def _grader_settings(table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a config that decide how replies are graded."""
    environment = table.get("environment", {})
    return {
        "reward": environment.get("reward"),
        "env_class": environment.get("env_class"),
        "agent": table.get("agent", {}),
    }


def _environment_name(group: Group) -> str:
    return group.row.env_class or ""
