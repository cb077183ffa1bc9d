"""The metrics of groups of episodes: those of an evaluation, and those of a training step."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.core.service import Source
from tinsmith.core.tasks import all_of
from tinsmith.core.terminal import printable
from tinsmith.rollout.groups import Rollouts
from tinsmith.rollout.trajectory import Group, Trajectory

OVERALL = "all"
_FULL_MARKS = 1 - 1e-6  # a reward that is a sum of shares may fall just short of 1


async def evaluate(
    rollouts: Rollouts, rows: Sequence[Row], source: Source, seed: Sequence[int]
) -> tuple[dict[str, float], list[Group]]:
    """The metrics by data source and over all, and a group for each row."""
    groups = await all_of(rollouts.group(row, source, (*seed, index)) for index, row in enumerate(rows))
    if not any(group.trajectories for group in groups):
        raise UserError(f"every episode of the evaluation failed. {commonest_failure(groups)}")
    by_source = defaultdict(list, {OVERALL: groups})
    for group in groups:
        by_source[label_of(group.row.data_source)].append(group)
    n = rollouts.settings.n_samples_per_prompt
    metrics = {f"eval/{name}/{k}": v for name, part in by_source.items() for k, v in _scores(part, n).items()}
    return metrics, groups


def label_of(source: str) -> str:
    """Its name among the metrics."""
    return f"{source}_" if source == OVERALL else source


def summarise(groups: Sequence[Group]) -> dict[str, float]:
    """A training step's metrics. Every episode counts the same, and failures are left out of every mean."""
    metrics = {f"rollouts/{name}": count for name, count in _failures(groups).items()}
    if not (episodes := _episodes(groups)):
        return metrics
    rewards = [episode.reward for episode in episodes]
    return {"reward/mean": fmean(rewards), "reward/std": pstdev(rewards)} | _description(episodes) | metrics


def commonest_failure(groups: Sequence[Group]) -> str:
    """A sentence on the groups' failures, of which there must be one."""
    causes = Counter(failure.cause for group in groups for failure in group.failures)
    cause, count = causes.most_common(1)[0]
    origin = next(group.row.origin for group in groups if any(each.cause == cause for each in group.failures))
    return printable(f"The cause for {count} of {causes.total()}{f', first at {origin}' if origin else ''}: {cause}")


def pass_at_k(attempts: int, passes: int, k: int) -> float:
    """The chance that k of the attempts, drawn without replacement, include a pass."""
    return 1 - math.comb(attempts - passes, k) / math.comb(attempts, k)


def _passed(episode: Trajectory) -> bool:
    """The last turn decides, so that partial credit cannot add up to a pass, nor an earlier penalty undo one."""
    return episode.turns[-1].reward >= _FULL_MARKS


def _scores(groups: Sequence[Group], n: int) -> dict[str, float]:
    """Every row counts the same. A row's failures are left out, and so is a row with too few episodes left."""
    if not (finished := [group.trajectories for group in groups if group.trajectories]):
        return _failures(groups)
    scores = {"reward": fmean(fmean(episode.reward for episode in episodes) for episodes in finished)}
    for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
        if chances := [pass_at_k(len(each), sum(map(_passed, each)), k) for each in finished if len(each) >= k]:
            scores[f"pass@{k}"] = fmean(chances)
    return scores | _description(_episodes(groups)) | _failures(groups)


def _episodes(groups: Sequence[Group]) -> list[Trajectory]:
    return [episode for group in groups for episode in group.trajectories]


def _description(episodes: Sequence[Trajectory]) -> dict[str, float]:
    reported = defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            reported[f"env/{name}"].append(value)
    return {
        "length/mean": fmean(map(len, episodes)),
        "length/max": max(map(len, episodes)),
        "length/prompt": fmean(len(episode.turns[0].context) for episode in episodes),
        "turns/mean": fmean(len(episode.turns) for episode in episodes),
        "truncated": fmean(episode.truncated for episode in episodes),
    } | {name: fmean(values) for name, values in sorted(reported.items())}


def _failures(groups: Sequence[Group]) -> dict[str, float]:
    failures = [failure for group in groups for failure in group.failures]
    return {"failed": len(failures), "timed_out": sum(failure.timed_out for failure in failures)}
