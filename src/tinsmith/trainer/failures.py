"""Counts the failed attempts of a step or an evaluation, and puts their causes in words."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

from tinsmith.rollout.trajectory import Failure, Group
from tinsmith.system.terminal import printable

logger = logging.getLogger(__name__)


def count_failures(groups: Sequence[Group]) -> dict[str, float]:
    failures = [failure for group in groups for failure in group.failures]
    return {
        "failed": len(failures),
        "timed_out": sum(failure.timed_out for failure in failures),
        "left_out": sum(failure.left_out for failure in failures),
    }


def describe_failures(
    groups: Sequence[Group],
    select: Callable[[Group], Sequence[Failure]] = lambda group: group.failures,
) -> str:
    """Returns how many of all the attempts `select` picks, and their commonest cause. It must pick one."""
    causes: Counter[str] = Counter()
    origins: dict[str, str] = {}
    for group in groups:
        for failure in select(group):
            causes[failure.cause] += 1
            origins.setdefault(failure.cause, group.row.origin)
    cause = max(causes, key=causes.__getitem__)
    text = f"{causes.total()} of {sum(group.attempts for group in groups)}"
    if len(causes) > 1:
        text += f". The commonest of {len(causes)} causes"
    if origins[cause]:
        text += f", first at {origins[cause]}"
    return printable(f"{text}: {cause}")


def log_failures(groups: Sequence[Group], subject: str) -> None:
    """Logs a warning for each way in which failures were dealt with. `subject` names the step or the evaluation."""
    selections: dict[str, Callable[[Group], Sequence[Failure]]] = {
        "counts failed rollouts as wrong": lambda group: _trained_failures(group, graded=False),
        "leaves out failed rollouts": lambda group: group.left_out,
        "keeps the rewards of rollouts that failed after grading": lambda group: _trained_failures(
            group, graded=True
        ),
    }
    for treatment, select in selections.items():
        if any(map(select, groups)):
            logger.warning("%s %s: %s", subject, treatment, describe_failures(groups, select))


def _trained_failures(group: Group, *, graded: bool) -> list[Failure]:
    return [each.failure for each in group.trajectories if each.failure and each.graded == graded]
