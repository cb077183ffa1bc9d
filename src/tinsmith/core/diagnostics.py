"""The usual silent failures of a run, as its metrics show them. The terminal and the dashboard both read them here."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

Metrics: TypeAlias = Mapping[str, float]

_NEEDED, _WINDOW = 3, 5  # a symptom counts once it has shown in so many of the last so many steps
_GAP, _STALE_GAP = (
    0.05,
    0.5,
)  # nats a token. Stale samples differ by what has been learned since, too.


@dataclass(frozen=True)
class Symptom:
    title: str
    advice: str
    shows: Callable[[Metrics], bool]


def _equal_rewards(step: Metrics) -> bool:
    """A critic or a teacher can still give advantages. Runs that lack `advantage/abs` show those in the gradient."""
    is_constant = step.get("groups/constant", 0) == step.get("groups/sampled")
    return is_constant and not step.get("advantage/abs", step.get("grad_norm"))


def _no_update(step: Metrics) -> bool:
    return "groups/sampled" in step and step.get("grad_norm") == 0 and not _equal_rewards(step)


SYMPTOMS = (
    Symptom(
        "Every group has equal rewards",
        "No reply is better than another, so the rewards teach nothing. If they are low, "
        "check the grader against a "
        "trajectory, give partial credit, or start with SFT. If they are high, "
        "use harder rows. More "
        "rollout.n_samples_per_prompt or a higher rollout.temperature makes replies differ.",
        _equal_rewards,
    ),
    Symptom(
        "Most samples are cut off",
        "They reach a limit before they end, so the grader may see no answer. "
        "Raise rollout.max_tokens or "
        "rollout.max_context, or ask for shorter replies. If they run on past their answer, "
        "check the chat template.",
        lambda step: step.get("truncated", 0) > 0.5,
    ),
    Symptom(
        "The sampler and the trainer disagree",
        "They give the same tokens different probabilities, which biases the gradient. "
        "Check that the sampler has the "
        "trainer's model and dtype, unquantised. Lower max_staleness, "
        "or set algorithm.off_policy_correction.",
        lambda step: step.get("gap/mean", 0) > (_STALE_GAP if step.get("staleness/max") else _GAP),
    ),
    Symptom(
        "The grader or the environment keeps raising",
        "Those rollouts count as wrong, or are left out after a fault of a service. "
        "The trajectories have each cause "
        "with its line. If the replies are malformed, return a low reward for them. If not, "
        "mend the code.",
        lambda step: step.get("rollouts/failed", 0) > step.get("rollouts/timed_out", 0),
    ),
    Symptom(
        "Steps change nothing",
        "Every reply whose reward differed was left out of the loss. "
        "See algorithm.apply_overlong_filtering, "
        "zero_reward_on_non_stop and off_policy_correction, and whether rollouts fail.",
        _no_update,
    ),
)


@dataclass
class Finding:
    """`first` and `last` are steps. It is `ongoing` until a whole window has passed without it."""

    symptom: Symptom
    first: int
    last: int
    count: int
    ongoing: bool = True

    def __str__(self) -> str:
        when = (
            f"step {self.last}"
            if self.count == 1
            else (f"{self.count} of steps {self.first} to {self.last}")
        )
        return f"{self.symptom.title}, in {when}. {self.symptom.advice}"


@dataclass
class Watch:
    """Give it a run's steps in order. A run that will have very few needs a symptom in all of them."""

    steps: int | None = None
    findings: dict[str, Finding] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._needed = min(_NEEDED, self.steps or _NEEDED)
        self._recent = [
            collections.deque[int](maxlen=_NEEDED) for _ in SYMPTOMS
        ]  # the last steps that showed each

    def see(self, step: int, metrics: Metrics) -> list[Finding]:
        """Returns those that begin here, or begin again."""
        begun = []
        for symptom, recent in zip(SYMPTOMS, self._recent, strict=True):
            found = self.findings.get(symptom.title)
            if not symptom.shows(metrics):
                if found and step - found.last >= _WINDOW:
                    found.ongoing = False
            elif found and found.ongoing:
                found.last, found.count = step, found.count + 1
            else:
                recent.append(step)
                if len(recent) >= self._needed and step - recent[0] < _WINDOW:
                    first, before = (found.first, found.count) if found else (recent[0], 0)
                    begun.append(found := Finding(symptom, first, step, before + len(recent)))
                    self.findings[symptom.title] = found
                    recent.clear()
        return begun
