"""Diagnoses the usual silent failures of a run from its metrics.

The terminal and the dashboard both use these diagnostics.
"""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Metrics: TypeAlias = Mapping[str, float]

# A diagnostic is reported once it has triggered in `_MIN_TRIGGERS` of `_WINDOW_STEPS` steps.
_MIN_TRIGGERS = 3
_WINDOW_STEPS = 5

# The largest healthy mean gap between the sampler's and the trainer's log-probabilities, in nats a
# token. Stale samples also differ by what has been learned since, so they are allowed more.
_MAX_GAP = 0.05
_MAX_STALE_GAP = 0.5


@dataclass(frozen=True)
class Diagnostic:
    """One way in which a run goes wrong, and a test for it on a single step's metrics."""

    title: str
    advice: str
    is_triggered: Callable[[Metrics], bool]


def _has_equal_rewards(metrics: Metrics) -> bool:
    """Returns whether every group's rewards were constant, and nothing else gave an advantage.

    A critic or a teacher can give advantages all the same. In runs that did not log
    `advantage/abs`, those show in the gradient's norm.
    """
    all_constant = metrics.get("groups/constant", 0) == metrics.get("groups/sampled")
    return all_constant and not metrics.get("advantage/abs", metrics.get("grad_norm"))


def _is_mostly_truncated(metrics: Metrics) -> bool:
    return metrics.get("truncated", 0) > 0.5


def _has_logprob_gap(metrics: Metrics) -> bool:
    max_gap = _MAX_STALE_GAP if metrics.get("staleness/max") else _MAX_GAP
    return metrics.get("gap/mean", 0) > max_gap


def _has_raising_rollouts(metrics: Metrics) -> bool:
    return metrics.get("rollouts/failed", 0) > metrics.get("rollouts/timed_out", 0)


def _has_no_update(metrics: Metrics) -> bool:
    is_rl = "groups/sampled" in metrics
    return is_rl and metrics.get("grad_norm") == 0 and not _has_equal_rewards(metrics)


DIAGNOSTICS = (
    Diagnostic(
        "Every group has equal rewards",
        "No reply is better than another, so the rewards teach nothing. If they are low, check the "
        "grader against a trajectory, give partial credit, or start with SFT. If they are high, "
        "use harder rows. More rollout.n_samples_per_prompt or a higher rollout.temperature makes "
        "replies differ.",
        _has_equal_rewards,
    ),
    Diagnostic(
        "Most samples are cut off",
        "They reach a limit before they end, so the grader may see no answer. Raise "
        "rollout.max_tokens or rollout.max_context, or ask for shorter replies. If they run on "
        "past their answer, check the chat template.",
        _is_mostly_truncated,
    ),
    Diagnostic(
        "The sampler and the trainer disagree",
        "They give the same tokens different probabilities, which biases the gradient. Check that "
        "the sampler has the trainer's model and dtype, unquantised. Lower max_staleness, or set "
        "algorithm.off_policy_correction.",
        _has_logprob_gap,
    ),
    Diagnostic(
        "The grader or the environment keeps raising",
        "Those rollouts count as wrong, or are left out after a fault of a service. The "
        "trajectories have each cause with its line. If the replies are malformed, return a low "
        "reward for them. If not, mend the code.",
        _has_raising_rollouts,
    ),
    Diagnostic(
        "Steps change nothing",
        "Every reply whose reward differed was left out of the loss. See "
        "algorithm.apply_overlong_filtering, zero_reward_on_non_stop and off_policy_correction, "
        "and whether rollouts fail.",
        _has_no_update,
    ),
)


@dataclass
class Finding:
    """A diagnostic that has triggered in `count` of the steps from `first` to `last`."""

    diagnostic: Diagnostic
    first: int
    last: int
    count: int
    ongoing: bool = True  # until a whole window of steps has passed without a trigger

    def __str__(self) -> str:
        if self.count == 1:
            when = f"step {self.last}"
        else:
            when = f"{self.count} of steps {self.first} to {self.last}"
        return f"{self.diagnostic.title}, in {when}. {self.diagnostic.advice}"

    def as_json(self) -> dict[str, Any]:
        """Returns the finding as the dashboard's API sends it."""
        return {
            "symptom": self.diagnostic.title,
            "first": self.first,
            "last": self.last,
            "count": self.count,
            "ongoing": self.ongoing,
            "advice": self.diagnostic.advice,
        }


class DiagnosticsMonitor:
    """Follows a run's steps in order, and keeps a finding for each diagnostic that persists.

    `steps` is the run's length. In a very short run, a diagnostic must trigger in every step.
    """

    def __init__(self, steps: int | None = None) -> None:
        self.findings: dict[str, Finding] = {}  # by the diagnostic's title
        self._min_triggers = min(_MIN_TRIGGERS, steps or _MIN_TRIGGERS)
        # For each diagnostic, the latest steps at which it triggered that no finding counts yet.
        self._recent_steps = {
            diagnostic: collections.deque[int](maxlen=_MIN_TRIGGERS) for diagnostic in DIAGNOSTICS
        }

    def observe(self, step: int, metrics: Metrics) -> list[Finding]:
        """Takes in one step's metrics. Returns the findings that begin, or begin again, here."""
        new_findings = []
        for diagnostic, recent_steps in self._recent_steps.items():
            finding = self.findings.get(diagnostic.title)
            if not diagnostic.is_triggered(metrics):
                if finding and step - finding.last >= _WINDOW_STEPS:
                    finding.ongoing = False
            elif finding and finding.ongoing:
                finding.last = step
                finding.count += 1
            else:
                recent_steps.append(step)
                is_within_window = step - recent_steps[0] < _WINDOW_STEPS
                if len(recent_steps) >= self._min_triggers and is_within_window:
                    new_findings.append(self._begin_finding(diagnostic))
        return new_findings

    def _begin_finding(self, diagnostic: Diagnostic) -> Finding:
        """Makes a finding of the recent triggers, which continues any earlier one's count."""
        recent_steps = self._recent_steps[diagnostic]
        finding = Finding(diagnostic, recent_steps[0], recent_steps[-1], len(recent_steps))
        earlier = self.findings.get(diagnostic.title)
        if earlier:
            finding.first = earlier.first
            finding.count += earlier.count
        self.findings[diagnostic.title] = finding
        recent_steps.clear()
        return finding
