"""Writes the `[algorithm]` table's loss as a `LossSpec` and its inputs.

Backends only sum losses. So the reduction is written as a weight for each token, and the plain
weighted sum is the chosen mean.
"""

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

# With these settings, no built-in loss clips any token.
_NO_CLIPPING = {
    "clip_low_threshold": 0.0,
    "clip_high_threshold": math.inf,
    "clip_ratio_c": math.inf,
    "delta_low": math.inf,
    "delta_high": math.inf,
}


@dataclass(frozen=True, eq=False)
class LossInputs:
    """What the policy loss needs of one trajectory. Each array has shape [sampled tokens]."""

    advantages: Array
    weights: Array  # Each token's loss is multiplied by its weight, and 0 masks it.
    old_logprobs: Array | None  # The ratio's denominator. None stands for the current policy.
    reference_logprobs: Array | None  # None unless the loss has a KL term.


def reduction_weights(
    settings: AlgorithmSettings, groups: Groups, max_tokens: int
) -> dict[Trajectory, float]:
    """Returns the weight that each token of a trajectory has in this minibatch's loss.

    Trajectories that overlong filtering leaves out have no entry.
    """
    trajectory_count = sum(map(len, groups))
    trained_groups = [list(filter(settings.trains_on, group)) for group in groups]
    group_token_counts = [sum(map(len, group)) for group in trained_groups]
    token_count = sum(group_token_counts)
    weights = {}
    for group, group_token_count in zip(trained_groups, group_token_counts, strict=True):
        for trajectory in group:
            divisors = {
                "token_mean": token_count,
                "sequence_mean": trajectory_count * len(trajectory),
                "seq_mean_token_sum_norm": trajectory_count * (settings.max_seq_len or max_tokens),
                "prompt_mean": len(groups) * group_token_count,
            }
            weights[trajectory] = 1 / divisors[settings.loss_reduction]
    return weights


class Objective:
    """The policy's loss: a surrogate such as PPO's, and optional terms for KL and entropy."""

    def __init__(self, settings: AlgorithmSettings) -> None:
        self._settings = settings
        self._surrogate = _surrogate_spec(settings)
        self._regularisers: dict[str, float | str] = {}
        if settings.use_kl_loss:
            self._regularisers["kl_loss_coef"] = settings.kl_loss_coef
            self._regularisers["kl_estimator_type"] = settings.kl_estimator_type
        if settings.use_entropy_loss:
            self._regularisers["entropy_loss_coef"] = settings.entropy_loss_coef

    @property
    def is_linear(self) -> bool:
        """Whether a token's loss scales with its advantage.

        Weights can then be folded into the advantages, and a trajectory whose advantages are all
        zero need not be run.
        """
        return not (self._regularisers or self._settings.has_custom_loss)

    def spec(self, *, with_ratio: bool) -> LossSpec:
        """Returns the plainest loss that has the right gradient.

        The ratio is the policy's probability of a token over its old one. Pass `with_ratio=False`
        if it is known to be 1. Every built-in surrogate then has the gradient of
        `-advantage * logprob`, which is cross-entropy with the advantages as its weights.
        """
        if with_ratio or self._settings.has_custom_loss:
            config = {**self._surrogate.config, **self._regularisers}
            return LossSpec(self._surrogate.name, config, self._surrogate.formula)
        if self._regularisers:
            return LossSpec("reinforce", self._regularisers)
        return LossSpec("cross_entropy")

    def named_inputs(self, inputs: LossInputs) -> dict[str, Array]:
        """Returns a trajectory's inputs under the names that the loss from `spec` reads."""
        if not self.is_linear:
            named = {"advantages": inputs.advantages, "weights": inputs.weights}
        elif inputs.old_logprobs is None:  # The loss is cross-entropy.
            named = {"weights": inputs.advantages * inputs.weights}
        else:
            named = {"advantages": inputs.advantages * inputs.weights}
        if inputs.old_logprobs is not None:
            named["logprobs"] = inputs.old_logprobs  # This is the Tinker API's name for them.
            if self._surrogate.name == "gspo":
                # A datum is padded with zeros, so this marks its sampled tokens.
                named["sequence_ratio_mask"] = np.ones(len(inputs.old_logprobs))
        if inputs.reference_logprobs is not None:
            named["reference_logprobs"] = inputs.reference_logprobs
        return named

    def metrics(
        self,
        loss_inputs: Mapping[Trajectory, LossInputs],
        outputs: TrajectoryOutputs,
        token_count: int,
    ) -> dict[str, float]:
        """Returns a minibatch's metrics. `loss/policy` leaves out the KL and entropy terms.

        `token_count` includes the tokens of trajectories that did not need to be run.
        """
        settings = self._settings
        metrics = {}
        entropy = 0.0
        if settings.use_entropy_loss:
            entropy = outputs.metrics["entropy:sum"]
            total_weight = sum(inputs.weights.sum() for inputs in loss_inputs.values())
            metrics["entropy"] = entropy / total_weight
        if settings.has_custom_loss:
            kl = self._weighted_kl(loss_inputs, outputs)
            regularisation = settings.kl_loss_coef * kl - settings.entropy_loss_coef * entropy
            metrics["loss/policy"] = outputs.metrics["loss:sum"] - regularisation
            return metrics
        measurements = [
            self._measure_surrogate(inputs, outputs.logprobs[trajectory])
            for trajectory, inputs in loss_inputs.items()
        ]
        loss, clipped_count = np.sum(measurements, axis=0)
        metrics["loss/policy"] = loss
        metrics["clip_fraction"] = clipped_count / token_count
        return metrics

    def kl(self, logprobs: Array, reference_logprobs: Array) -> Array:
        """Returns each token's estimate of the KL divergence to the reference."""
        estimator = KL_ESTIMATORS[self._settings.kl_estimator_type]
        estimate: Array = estimator(NUMPY_OPS, logprobs - reference_logprobs)
        return estimate

    def _weighted_kl(
        self, loss_inputs: Mapping[Trajectory, LossInputs], outputs: TrajectoryOutputs
    ) -> float:
        total = 0.0
        for trajectory, inputs in loss_inputs.items():
            if inputs.reference_logprobs is not None:
                kl = self.kl(outputs.logprobs[trajectory], inputs.reference_logprobs)
                total += float(kl @ inputs.weights)
        return total

    def _measure_surrogate(self, inputs: LossInputs, logprobs: Array) -> tuple[float, int]:
        """Returns a built-in surrogate's value, and the number of tokens that it clipped.

        Both are computed here, since the model may have run a plainer loss in its place.
        """
        loss = resolve_loss(self._surrogate)
        old_logprobs = logprobs if inputs.old_logprobs is None else inputs.old_logprobs
        named = {
            "logprobs": old_logprobs,
            "advantages": inputs.advantages,
            "sequence_ratio_mask": np.ones(len(old_logprobs)),
        }
        token_losses = loss.formula(NUMPY_OPS, logprobs, named, loss.config)
        with np.errstate(over="ignore"):
            unclipped = loss.formula(NUMPY_OPS, logprobs, named, {**loss.config, **_NO_CLIPPING})
        is_weighted = inputs.weights != 0
        value = token_losses[is_weighted] @ inputs.weights[is_weighted]
        is_clipped = token_losses != unclipped
        return float(value), int(is_clipped[is_weighted].sum())


def _surrogate_spec(settings: AlgorithmSettings) -> LossSpec:
    """Returns the loss that `policy_loss_type` names. A user's own is loaded here."""
    loss_type = settings.policy_loss_type
    bounds = _clip_bounds(settings.eps_clip_low, settings.eps_clip_high)
    if settings.has_custom_loss:
        formula = plugins.load_function(
            loss_type, "algorithm.policy_loss_type", "ops", "p", "inputs", "config"
        )
        return LossSpec(plugins.name_of(loss_type), bounds, formula)
    cispo = settings.cispo
    cispo_bounds = _clip_bounds(cispo.cispo_eps_clip_low, cispo.cispo_eps_clip_high)
    built_ins = {
        "regular": LossSpec("ppo", bounds),
        "dual_clip": LossSpec("dual_clip", {**bounds, "clip_ratio_c": settings.clip_ratio_c}),
        "gspo": LossSpec("gspo", bounds),
        "cispo": LossSpec("cispo", cispo_bounds),
        "sapo": LossSpec("sapo", settings.sapo.model_dump()),
        "dppo": LossSpec("dppo", settings.dppo.model_dump()),
        "importance_sampling": LossSpec("importance_sampling"),
    }
    return built_ins[str(loss_type)]


def _clip_bounds(eps_low: float, eps_high: float) -> dict[str, float]:
    return {"clip_low_threshold": 1 - eps_low, "clip_high_threshold": 1 + eps_high}
