"""Computes metrics from groups of rollouts, for an evaluation and for a training step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.core.service import SamplingClient
from tinsmith.rollout.groups import RolloutRunner
from tinsmith.rollout.trajectory import Group, Trajectory
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.system.tasks import gather_or_cancel
from tinsmith.trainer.failures import count_failures, describe_failures
from tinsmith.trainer.rewards import has_pass_rate, is_pass, record_rewards, score_ungraded

OVERALL = "all"  # Stands in a metric's name for all data sources together.


async def evaluate(
    runner: RolloutRunner,
    rows: Sequence[Row],
    sampling_client: SamplingClient,
    seed: Sequence[int],
    *,
    dropped: Sequence[Row] = (),
    pass_threshold: float | None = None,
    record: RewardRecord | None = None,
    during_training: bool = False,
) -> tuple[dict[str, float], list[Group]]:
    """Rolls out every row. Returns the metrics by data source and overall, and each row's group.

    The `dropped` rows are too long to be tried, and count as not passed. `record` has the rewards
    that training has seen. A user's grader that raises on every reply is an error, except
    `during_training`, since the model may yet learn to write what the grader can read.
    """
    groups = await gather_or_cancel(
        runner.group(row, sampling_client, (*seed, index)) for index, row in enumerate(rows)
    )
    if not _trajectories(groups) or (not during_training and _is_grader_broken(groups)):
        raise UserError(f"every episode of the evaluation failed: {describe_failures(groups)}")
    record = record_rewards(record or RewardRecord(), groups)
    groups = [score_ungraded(group, record) for group in groups]

    dropped_groups = [Group(row, []) for row in dropped]
    groups_by_source: dict[str, list[Group]] = defaultdict(list)
    for group in groups + dropped_groups:
        groups_by_source[OVERALL].append(group)
        groups_by_source[source_label(group.row.data_source)].append(group)

    metrics: dict[str, float] = {}
    for source, source_groups in groups_by_source.items():
        scores = _mean_reward(source_groups)
        can_pass = all(has_pass_rate(group, record) for group in source_groups)
        if pass_threshold is not None or can_pass:
            attempts = runner.settings.n_samples_per_prompt
            scores |= _pass_rates(source_groups, attempts, pass_threshold)
        scores |= _trajectory_metrics(source_groups) | count_failures(source_groups)
        if dropped:
            scores["dropped_rows"] = sum(not group.attempts for group in source_groups)
        metrics |= {f"eval/{source}/{name}": value for name, value in scores.items()}
    return metrics, groups


def source_label(source: str) -> str:
    """Returns a data source's name as it appears in metrics, where it must not be `OVERALL`."""
    return f"{source}_" if source == OVERALL else source


def summarise(groups: Sequence[Group]) -> dict[str, float]:
    """Returns a training step's metrics. Every attempt that is not left out counts the same."""
    failure_metrics = {f"rollouts/{name}": count for name, count in count_failures(groups).items()}
    rewards = [trajectory.reward for trajectory in _trajectories(groups)]
    if not rewards:
        return failure_metrics
    reward_metrics = {"reward/mean": fmean(rewards), "reward/std": pstdev(rewards)}
    return reward_metrics | _trajectory_metrics(groups) | failure_metrics


def pass_at_k(attempts: int, passes: int, k: int) -> float:
    """Returns the chance that k of the attempts, chosen without replacement, include a pass."""
    return 1 - math.comb(attempts - passes, k) / math.comb(attempts, k)


def _is_grader_broken(groups: Sequence[Group]) -> bool:
    """Returns whether the user's grader has failed on every reply. A built-in is known to work."""
    has_built_in = any(trajectory.built_in for trajectory in _trajectories(groups))
    return all(group.all_failed for group in groups) and not has_built_in


def _mean_reward(groups: Sequence[Group]) -> dict[str, float]:
    """Returns the `reward` metric, in which every row that has a trajectory counts the same."""
    row_means = [
        fmean(trajectory.reward for trajectory in group.trajectories)
        for group in groups
        if group.trajectories
    ]
    return {"reward": fmean(row_means)} if row_means else {}


def _pass_rates(
    groups: Sequence[Group], attempts: int, threshold: float | None
) -> dict[str, float]:
    """Returns `pass@k` for k equal to `attempts`, and to each power of two below that.

    Every row counts the same. An attempt that was left out, or never made, has not passed.
    """
    passes_by_row = []
    for group in groups:
        passes_by_row.append(sum(is_pass(each, threshold) for each in group.trajectories))
    powers_of_two = [2**power for power in range(attempts.bit_length())]
    rates = {}
    for k in sorted({attempts, *powers_of_two}):
        rates[f"pass@{k}"] = fmean(pass_at_k(attempts, passes, k) for passes in passes_by_row)
    return rates


def _trajectories(groups: Sequence[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def _trajectory_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Returns the metrics on lengths and turns, and those that the environments report."""
    trajectories = _trajectories(groups)
    if not trajectories:
        return {}
    return {
        "length/mean": fmean(map(len, trajectories)),
        "length/max": max(map(len, trajectories)),
        "length/prompt": fmean(len(trajectory.turns[0].context) for trajectory in trajectories),
        "turns/mean": fmean(len(trajectory.turns) for trajectory in trajectories),
        "truncated": fmean(trajectory.truncated for trajectory in trajectories),
        **_environment_metrics(groups),
    }


def _environment_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Returns the mean of each metric that an environment reports.

    An ungraded trajectory counts as 0 for whatever others of its environment report. Otherwise a
    metric such as `env/correct` would pass over the failures.
    """
    by_environment: dict[str | None, list[Trajectory]] = defaultdict(list)
    for group in groups:
        by_environment[group.row.env_class] += group.trajectories
    values_by_name = defaultdict(list)
    for trajectories in by_environment.values():
        zeros = {name: 0.0 for trajectory in trajectories for name in trajectory.metrics}
        for trajectory in trajectories:
            metrics = trajectory.metrics if trajectory.graded else {**zeros, **trajectory.metrics}
            for name, value in metrics.items():
                values_by_name[f"env/{name}"].append(value)
    return {name: fmean(values) for name, values in sorted(values_by_name.items())}
