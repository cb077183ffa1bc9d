"""The metrics of groups of episodes: those of an evaluation, and those of a training step."""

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
from tinsmith.trainer.rewards import defines_passing, passed, record_rewards, score_ungraded

OVERALL = "all"


async def evaluate(
    rollouts: RolloutRunner,
    rows: Sequence[Row],
    source: SamplingClient,
    seed: Sequence[int],
    *,
    dropped: Sequence[Row] = (),
    pass_threshold: float | None = None,
    record: RewardRecord | None = None,
    in_a_run: bool = False,
) -> tuple[dict[str, float], list[Group]]:
    """Returns the metrics by data source and over all, and a group for each row.

    The `dropped` rows are too long to be tried, and are no pass. `record` has the rewards that training has seen.
    A run goes on if the grader raises on every reply here, since it may learn better.
    """
    groups = await gather_or_cancel(
        rollouts.group(row, source, (*seed, index)) for index, row in enumerate(rows)
    )
    if not _episodes(groups) or (not in_a_run and _seems_broken(groups)):
        raise UserError(f"every episode of the evaluation failed: {describe_failures(groups)}")
    record = record_rewards(record or RewardRecord(), groups)
    groups = [score_ungraded(group, record) for group in groups]
    by_source: dict[str, list[Group]] = defaultdict(list)
    for group in (*groups, *(Group(row, []) for row in dropped)):
        by_source[OVERALL].append(group)
        by_source[label_of(group.row.data_source)].append(group)
    metrics: dict[str, float] = {}
    for name, part in by_source.items():
        scores = _mean_reward(part)
        if pass_threshold is not None or all(defines_passing(group, record) for group in part):
            scores |= _pass_rates(part, rollouts.settings.n_samples_per_prompt, pass_threshold)
        scores |= _description(part) | count_failures(part)
        if dropped:
            scores["dropped_rows"] = sum(not group.attempts for group in part)
        metrics |= {f"eval/{name}/{measure}": value for measure, value in scores.items()}
    return metrics, groups


def label_of(source: str) -> str:
    """Its name among the metrics."""
    return f"{source}_" if source == OVERALL else source


def summarise(groups: Sequence[Group]) -> dict[str, float]:
    """Returns a training step's metrics. Every attempt that is not left out counts the same."""
    metrics = {f"rollouts/{name}": count for name, count in count_failures(groups).items()}
    rewards = [episode.reward for episode in _episodes(groups)]
    if not rewards:
        return metrics
    return (
        {"reward/mean": fmean(rewards), "reward/std": pstdev(rewards)}
        | _description(groups)
        | metrics
    )


def pass_at_k(attempts: int, passes: int, k: int) -> float:
    """The chance that k of the attempts, drawn without replacement, include a pass."""
    return 1 - math.comb(attempts - passes, k) / math.comb(attempts, k)


def _seems_broken(groups: Sequence[Group]) -> bool:
    """Returns whether the user's grader has failed on every reply. A built-in is known to work."""
    return all(group.all_failed for group in groups) and not any(
        each.built_in for each in _episodes(groups)
    )


def _mean_reward(groups: Sequence[Group]) -> dict[str, float]:
    """Every row that has an episode counts the same."""
    means = [
        fmean(episode.reward for episode in group.trajectories)
        for group in groups
        if group.trajectories
    ]
    return {"reward": fmean(means)} if means else {}


def _pass_rates(
    groups: Sequence[Group], attempts: int, threshold: float | None
) -> dict[str, float]:
    """Every row counts the same, with all of its `attempts`. One that was left out or never made is no pass."""
    passes = [sum(passed(episode, threshold) for episode in group.trajectories) for group in groups]
    sizes = sorted({attempts, *(2**power for power in range(attempts.bit_length()))})
    return {f"pass@{k}": fmean(pass_at_k(attempts, count, k) for count in passes) for k in sizes}


def _episodes(groups: Sequence[Group]) -> list[Trajectory]:
    return [episode for group in groups for episode in group.trajectories]


def _description(groups: Sequence[Group]) -> dict[str, float]:
    episodes = _episodes(groups)
    if not episodes:
        return {}
    return {
        "length/mean": fmean(map(len, episodes)),
        "length/max": max(map(len, episodes)),
        "length/prompt": fmean(len(episode.turns[0].context) for episode in episodes),
        "turns/mean": fmean(len(episode.turns) for episode in episodes),
        "truncated": fmean(episode.truncated for episode in episodes),
    } | _environment_metrics(groups)


def _environment_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """An ungraded episode has 0 for what others of its environment report, or `env/correct` would pass over it."""
    by_environment: dict[str | None, list[Trajectory]] = defaultdict(list)
    for group in groups:
        by_environment[group.row.env_class] += group.trajectories
    reported = defaultdict(list)
    for episodes in by_environment.values():
        zeros = {name: 0.0 for episode in episodes for name in episode.metrics}
        for episode in episodes:
            metrics = episode.metrics if episode.graded else {**zeros, **episode.metrics}
            for name, value in metrics.items():
                reported[f"env/{name}"].append(value)
    return {name: fmean(values) for name, values in sorted(reported.items())}
