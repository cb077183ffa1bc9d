"""Writes the `[algorithm]` table's loss as a `LossSpec`, with weights whose plain sum is the chosen reduction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tinsmith.core.training import Array, LossSpec
from tinsmith.losses.formulas import KL_ESTIMATORS, NUMPY_OPS
from tinsmith.losses.registry import resolve_loss
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.system import plugins
from tinsmith.trainer.algorithms.advantages import Groups
from tinsmith.trainer.algorithms.model_calls import TrajectoryOutputs
from tinsmith.trainer.algorithms.settings import AlgorithmSettings

_UNCLIPPED = {
    "clip_low_threshold": 0.0,
    "clip_high_threshold": math.inf,
    "clip_ratio_c": math.inf,
    "delta_low": math.inf,
    "delta_high": math.inf,
}


@dataclass(frozen=True, eq=False)
class LossInputs:
    """What one trajectory brings to an update, for each of its sampled tokens."""

    advantages: Array
    weights: Array
    old: Array | None  # the ratio's denominator; None where that is the policy as it is now
    reference: Array | None


def reduction_weights(
    settings: AlgorithmSettings, groups: Groups, max_tokens: int
) -> dict[Trajectory, float]:
    """The weight of each of a trajectory's tokens in this minibatch's loss."""
    count, weights = sum(map(len, groups)), {}
    kept = [[each for each in group if settings.trains_on(each)] for group in groups]
    tokens = [sum(map(len, group)) for group in kept]
    for group, own_tokens in zip(kept, tokens, strict=True):
        for trajectory in group:
            divisors = {
                "token_mean": sum(tokens),
                "sequence_mean": count * len(trajectory),
                "seq_mean_token_sum_norm": count * (settings.max_seq_len or max_tokens),
                "prompt_mean": len(groups) * own_tokens,
            }
            weights[trajectory] = 1 / divisors[settings.loss_reduction]
    return weights


class Objective:
    def __init__(self, settings: AlgorithmSettings) -> None:
        self._settings = settings
        self._surrogate = _surrogate(settings)
        self._terms: dict[str, float | str] = {}
        if settings.use_kl_loss:
            self._terms |= {
                "kl_loss_coef": settings.kl_loss_coef,
                "kl_estimator_type": settings.kl_estimator_type,
            }
        if settings.use_entropy_loss:
            self._terms["entropy_loss_coef"] = settings.entropy_loss_coef

    @property
    def is_linear(self) -> bool:
        """Whether a token's loss scales with its advantage: then weights fold into it, and a zero need not be run."""
        return not (self._terms or self._settings.own_loss)

    def spec(self, *, with_ratio: bool) -> LossSpec:
        """The plainest that has the right gradient. At a ratio of 1, every built-in loss has that of -A log p."""
        if with_ratio or self._settings.own_loss:
            return LossSpec(
                self._surrogate.name,
                {**self._surrogate.config, **self._terms},
                self._surrogate.formula,
            )
        return LossSpec("reinforce", self._terms) if self._terms else LossSpec("cross_entropy")

    def inputs(self, lesson: LossInputs) -> dict[str, Array]:
        if not self.is_linear:
            inputs = {"advantages": lesson.advantages, "weights": lesson.weights}
        else:
            inputs = {
                "weights" if lesson.old is None else "advantages": lesson.advantages
                * lesson.weights
            }
        if lesson.old is not None:
            inputs["logprobs"] = lesson.old
            if self._surrogate.name == "gspo":
                inputs["sequence_ratio_mask"] = np.ones(len(lesson.old))
        if lesson.reference is not None:
            inputs["reference_logprobs"] = lesson.reference
        return inputs

    def metrics(
        self, lessons: Mapping[Trajectory, LossInputs], found: TrajectoryOutputs, tokens: int
    ) -> dict[str, float]:
        """`loss/policy` leaves out the KL and entropy terms. `tokens` counts those that were not run, too."""
        settings, metrics = self._settings, {}
        entropy = found.metrics["entropy:sum"] if settings.use_entropy_loss else 0.0
        if settings.use_entropy_loss:
            metrics["entropy"] = entropy / sum(lesson.weights.sum() for lesson in lessons.values())
        if settings.own_loss:
            divergence = sum(
                self.divergence(found.logprobs[each], lesson.reference) @ lesson.weights
                for each, lesson in lessons.items()
                if lesson.reference is not None
            )
            terms = settings.kl_loss_coef * divergence - settings.entropy_loss_coef * entropy
            return metrics | {"loss/policy": found.metrics["loss:sum"] - terms}
        loss, clipped = np.sum(
            [self._measure(lesson, found.logprobs[each]) for each, lesson in lessons.items()], 0
        )
        return metrics | {"loss/policy": loss, "clip_fraction": clipped / tokens}

    def divergence(self, logprobs: Array, reference: Array) -> Array:
        estimate: Array = KL_ESTIMATORS[self._settings.kl_estimator_type](
            NUMPY_OPS, logprobs - reference
        )
        return estimate

    def _measure(self, lesson: LossInputs, logprobs: Array) -> tuple[float, int]:
        """A built-in loss's value, whichever spec stood for it, and the number of tokens that it clipped."""
        loss, old = resolve_loss(self._surrogate), logprobs if lesson.old is None else lesson.old
        inputs = {
            "logprobs": old,
            "advantages": lesson.advantages,
            "sequence_ratio_mask": np.ones(len(old)),
        }
        parts = loss.formula(NUMPY_OPS, logprobs, inputs, loss.config)
        with np.errstate(over="ignore"):
            unclipped = loss.formula(NUMPY_OPS, logprobs, inputs, {**loss.config, **_UNCLIPPED})
        kept = lesson.weights != 0
        return float(parts[kept] @ lesson.weights[kept]), int((parts != unclipped)[kept].sum())


def _surrogate(settings: AlgorithmSettings) -> LossSpec:
    def clip(low: float, high: float) -> Mapping[str, float]:
        return {"clip_low_threshold": 1 - low, "clip_high_threshold": 1 + high}

    chosen, bounds = settings.policy_loss_type, clip(settings.eps_clip_low, settings.eps_clip_high)
    if settings.own_loss:
        formula = plugins.load_function(
            chosen, "algorithm.policy_loss_type", "ops", "p", "inputs", "config"
        )
        return LossSpec(plugins.name_of(chosen), bounds, formula)
    return {
        "regular": LossSpec("ppo", bounds),
        "dual_clip": LossSpec("dual_clip", {**bounds, "clip_ratio_c": settings.clip_ratio_c}),
        "gspo": LossSpec("gspo", bounds),
        "cispo": LossSpec(
            "cispo", clip(settings.cispo.cispo_eps_clip_low, settings.cispo.cispo_eps_clip_high)
        ),
        "sapo": LossSpec("sapo", settings.sapo.model_dump()),
        "dppo": LossSpec("dppo", settings.dppo.model_dump()),
        "importance_sampling": LossSpec("importance_sampling"),
    }[str(chosen)]
