"""Counts the failed attempts of a step or an evaluation, and puts their causes in words."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

from tinsmith.rollout.trajectory import Failure, Group
from tinsmith.system.terminal import printable

logger = logging.getLogger(__name__)


def count_failures(groups: Sequence[Group]) -> dict[str, float]:
    """Returns how many attempts failed, and how many of those timed out or were left out."""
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
    """Says how many of all the attempts `select` picks, and gives their commonest cause.

    `select` must pick at least one failure.
    """
    causes: Counter[str] = Counter()
    first_origins: dict[str, str] = {}
    for group in groups:
        for failure in select(group):
            causes[failure.cause] += 1
            first_origins.setdefault(failure.cause, group.row.origin)
    commonest, _ = causes.most_common(1)[0]
    text = f"{causes.total()} of {sum(group.attempts for group in groups)}"
    if len(causes) > 1:
        text += f". The commonest of {len(causes)} causes"
    if first_origins[commonest]:
        text += f", first at {first_origins[commonest]}"
    return printable(f"{text}: {commonest}")


def log_failures(groups: Sequence[Group], subject: str) -> None:
    """Logs a warning for each way in which failures were treated.

    `subject` begins each warning, and names the step or the evaluation.
    """
    treatments: dict[str, Callable[[Group], Sequence[Failure]]] = {
        "counts failed rollouts as wrong": _ungraded_failures,
        "leaves out failed rollouts": lambda group: group.left_out,
        "keeps the rewards of rollouts that failed after grading": _graded_failures,
    }
    for treatment, select in treatments.items():
        if any(map(select, groups)):
            logger.warning("%s %s: %s", subject, treatment, describe_failures(groups, select))


def _ungraded_failures(group: Group) -> list[Failure]:
    return [each.failure for each in group.trajectories if each.failure and not each.graded]


def _graded_failures(group: Group) -> list[Failure]:
    return [each.failure for each in group.trajectories if each.failure and each.graded]
