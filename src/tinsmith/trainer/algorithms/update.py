"""One RL step's learning: from groups of rollouts to new weights for the policy and the critic.

A *step* trains on one batch. It makes an *update*, which is one optimizer step, for each minibatch
of each epoch. The *gap* is the absolute difference between the trainer's log-probability of a token
and the sampler's.
"""

import copy
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.service import SamplingClient, TrainingClient
from tinsmith.core.training import AdamParams, Array, LossSpec
from tinsmith.rollout.trajectory import Group, Trajectory
from tinsmith.system import plugins
from tinsmith.system.tasks import gather_or_cancel
from tinsmith.trainer.algorithms import advantages, model_calls
from tinsmith.trainer.algorithms.advantages import Groups, PerToken
from tinsmith.trainer.algorithms.objective import LossInputs, Objective, reduction_weights
from tinsmith.trainer.algorithms.settings import AlgorithmSettings


@dataclass
class _StepState:
    """What has been computed so far during one step."""

    groups: Groups
    # Only for trajectories that have a loss. The reduction is not yet in their weights.
    loss_inputs: dict[Trajectory, LossInputs] = field(default_factory=dict)
    values: PerToken = field(default_factory=dict)  # The critic's predictions, before any update.
    returns: PerToken = field(default_factory=dict)  # What the critic is trained to predict.
    # The trainer's log-probabilities before any update, for the trajectories that it ran by then.
    initial_logprobs: PerToken = field(default_factory=dict)
    policy_has_changed: bool = False
    # Each metric's readings, of which the step reports the mean.
    readings: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def trajectories(self) -> list[Trajectory]:
        return [trajectory for group in self.groups for trajectory in group]

    def record(self, metric: str, reading: float | None) -> None:
        """Adds a reading. None says that the metric applies, but the server does not report it."""
        readings = self.readings[metric]  # This makes the key, by which `_step_metrics` can tell.
        if reading is not None:
            readings.append(reading)


def check_algorithm(settings: AlgorithmSettings, max_tokens: int) -> None:
    """Raises `UserError` for settings that cannot work. `max_tokens` limits one turn."""
    errors = ErrorCollector()
    if settings.overlong_buffer_len > max_tokens:
        message = (
            f"algorithm: overlong_buffer_len ({settings.overlong_buffer_len}) "
            f"is more than a turn's max_tokens ({max_tokens})"
        )
        errors.add(UserError(message))
    if settings.has_custom_estimator:
        with errors.collect():
            plugins.load_function(
                settings.advantage_estimator, "algorithm.advantage_estimator", "group"
            )
    with errors.collect():
        Objective(settings)  # This loads the user's own loss.
    errors.raise_if_any()


class Updater:
    """Trains the policy, and the critic if there is one, on each batch of groups.

    `on_policy` says that every batch is sampled from the weights that it updates. `max_tokens`
    limits one turn.
    """

    def __init__(
        self,
        settings: AlgorithmSettings,
        policy: TrainingClient,
        *,
        critic: TrainingClient | None,
        reference: SamplingClient | None,
        teacher: SamplingClient | None,
        on_policy: bool,
        max_tokens: int,
    ) -> None:
        assert (critic is not None) == settings.needs_critic
        assert (reference is not None) == settings.needs_reference
        assert teacher is not None or not settings.needs_teacher
        check_algorithm(settings, max_tokens)
        self._settings = settings
        self._objective = Objective(settings)
        self._max_tokens = max_tokens
        self._policy = policy
        self._critic = critic
        self._reference = reference
        self._teacher = teacher
        self._value_loss = LossSpec("ppo_critic", {"value_clip": settings.value_clip})
        # The old policy is the denominator of the loss's ratio. If it is the trainer's at the start
        # of the step, the first update's ratio is 1. Otherwise it is the sampler's, and the ratio
        # is itself the correction for stale samples.
        self._old_policy_is_trainer = on_policy or settings.off_policy_correction.is_on

    async def prepare(self) -> None:
        """Raises `UserError` if the models cannot run a loss that the run will need."""
        may_update_again = (
            self._settings.update_epochs_per_batch > 1
            or self._settings.policy_mini_batch_size is not None
        )
        if self._old_policy_is_trainer:
            await self._policy.prepare(self._objective.spec(with_ratio=False))
        if may_update_again or not self._old_policy_is_trainer:
            await self._policy.prepare(self._objective.spec(with_ratio=True))
        if self._critic:
            await self._critic.prepare(self._value_loss)

    async def update(
        self,
        groups: Sequence[Group],
        adam: AdamParams,
        critic_adam: AdamParams | None,
        rng: np.random.Generator,
    ) -> tuple[dict[str, float], dict[Trajectory, LossInputs]]:
        """Trains on one batch of groups. `rng` shuffles them into minibatches.

        Returns the step's metrics, and the loss's inputs for each trajectory that had a loss.
        """
        start_time = time.perf_counter()
        # A trajectory is hashed by its identity. Copying gives one that appears twice two keys.
        state = _StepState(
            [list(map(copy.copy, group.trajectories)) for group in groups if group.trajectories]
        )
        minibatches = list(self._minibatches(state.groups, rng))
        if state.groups:
            await self._compute_loss_inputs(state)
            await self._recompute_old_logprobs(state, several_updates=len(minibatches) > 1)
        score_end_time = time.perf_counter()

        for minibatch in minibatches:
            loss_weights = reduction_weights(self._settings, minibatch, self._max_tokens)
            await self._update_policy(state, loss_weights, adam)
            if self._critic and loss_weights:
                assert critic_adam is not None
                await self._update_critic(self._critic, state, loss_weights, critic_adam)
        if not state.initial_logprobs:
            # No trajectory had a gradient, so the policy never ran. Run one to measure the gap.
            outputs = await model_calls.forward(self._policy, state.trajectories[:1])
            state.initial_logprobs = outputs.logprobs

        metrics = self._step_metrics(state)
        metrics["time/score"] = score_end_time - start_time
        metrics["time/train"] = time.perf_counter() - score_end_time
        originals = [trajectory for group in groups for trajectory in group.trajectories]
        loss_inputs = {
            original: state.loss_inputs[copied]
            for original, copied in zip(originals, state.trajectories, strict=True)
            if copied in state.loss_inputs
        }
        return metrics, loss_inputs

    def _minibatches(self, groups: Groups, rng: np.random.Generator) -> Iterator[Groups]:
        """Yields each epoch's minibatches: whole groups, shuffled and split near evenly."""
        if not groups:
            return
        max_size = self._settings.policy_mini_batch_size or len(groups)
        count = math.ceil(len(groups) / max_size)
        for _ in range(self._settings.update_epochs_per_batch):
            order = rng.permutation(len(groups)) if count > 1 else np.arange(len(groups))
            for indices in np.array_split(order, count):
                yield [groups[index] for index in indices]

    async def _compute_loss_inputs(self, state: _StepState) -> None:
        """Runs the reference, the teacher and the critic, and turns rewards into advantages."""
        settings = self._settings
        trajectories = state.trajectories
        reference_logprobs, teacher_logprobs, state.values = await gather_or_cancel(
            [
                _score(self._reference, trajectories),
                _score(self._teacher, trajectories),
                _predict_values(self._critic, trajectories),
            ]
        )
        kls = {
            trajectory: self._objective.kl(trajectory.logprobs, logprobs)
            for trajectory, logprobs in reference_logprobs.items()
        }
        rewards = {}
        for trajectory in trajectories:
            reward = advantages.token_rewards(settings, trajectory, self._max_tokens)
            if settings.use_kl_in_reward:
                reward = reward - settings.kl_loss_coef * kls[trajectory]
            rewards[trajectory] = reward
        estimates, state.returns = await advantages.estimate(
            settings, state.groups, rewards, state.values
        )

        magnitudes = []
        for trajectory in trajectories:
            advantage = estimates[trajectory]
            if teacher_logprobs:
                teacher_log_ratio = teacher_logprobs[trajectory] - trajectory.logprobs
                advantage = advantage + settings.distillation_coef * teacher_log_ratio
            magnitudes.append(np.abs(advantage))
            has_gradient = advantage.any() or not self._objective.is_linear
            if settings.trains_on(trajectory) and has_gradient:
                kl_target = reference_logprobs[trajectory] if settings.use_kl_loss else None
                state.loss_inputs[trajectory] = LossInputs(
                    advantages=advantage,
                    weights=np.ones(len(trajectory)),
                    old_logprobs=trajectory.logprobs,
                    reference_logprobs=kl_target,
                )

        state.record("advantage/abs", _token_mean(magnitudes))
        if reference_logprobs:
            state.record("kl/reference", _token_mean(kls.values()))
        if teacher_logprobs:
            log_ratios = [each.logprobs - teacher_logprobs[each] for each in trajectories]
            state.record("kl/teacher", _token_mean(log_ratios))
        if state.values:
            _record_critic_accuracy(state)

    async def _recompute_old_logprobs(self, state: _StepState, *, several_updates: bool) -> None:
        """Replaces the sampler's log-probabilities with the trainer's, where a loss needs those.

        They are needed for an off-policy correction, and as the old policy of any update after the
        first. The correction, if there is one, then weights and masks each token by the ratio of
        the two.
        """
        correction = self._settings.off_policy_correction
        if not (correction.is_on or (self._old_policy_is_trainer and several_updates)):
            return
        outputs = await model_calls.forward(self._policy, list(state.loss_inputs))
        state.initial_logprobs = outputs.logprobs
        unmasked_weights = []
        for trajectory, old_logprobs in state.initial_logprobs.items():
            log_ratio = old_logprobs - trajectory.logprobs
            importance_weights = correction.weights(log_ratio)
            mask = correction.mask(log_ratio)
            unmasked_weights.append(importance_weights[mask])
            inputs = state.loss_inputs[trajectory]
            state.loss_inputs[trajectory] = dataclasses.replace(
                inputs,
                advantages=inputs.advantages * importance_weights,
                weights=mask,
                old_logprobs=old_logprobs,
            )
        if correction.is_on and state.loss_inputs:
            masks = [inputs.weights for inputs in state.loss_inputs.values()]
            state.record("correction/weight", _token_mean(unmasked_weights))
            state.record("correction/masked", 1 - _token_mean(masks))

    async def _update_policy(
        self, state: _StepState, loss_weights: Mapping[Trajectory, float], adam: AdamParams
    ) -> None:
        """Makes one optimizer step of the policy. The keys of `loss_weights` are the minibatch."""
        with_ratio = state.policy_has_changed or not self._old_policy_is_trainer
        minibatch = {}
        for trajectory, weight in loss_weights.items():
            inputs = state.loss_inputs.get(trajectory)
            if inputs and inputs.weights.any():
                old_logprobs = inputs.old_logprobs if with_ratio else None
                minibatch[trajectory] = dataclasses.replace(
                    inputs, weights=inputs.weights * weight, old_logprobs=old_logprobs
                )
        if not minibatch:
            return

        to_send = await self._share_gspo_ratio(minibatch) if with_ratio else minibatch
        named_inputs = {
            trajectory: self._objective.named_inputs(inputs)
            for trajectory, inputs in to_send.items()
        }
        loss = self._objective.spec(with_ratio=with_ratio)
        outputs = await model_calls.forward_backward(
            self._policy, named_inputs, loss, backward=True
        )
        state.record("grad_norm", await model_calls.optim_step(self._policy, adam))
        state.initial_logprobs = state.initial_logprobs or outputs.logprobs
        state.policy_has_changed = True
        token_count = sum(map(len, loss_weights))
        for name, value in self._objective.metrics(minibatch, outputs, token_count).items():
            state.record(name, value)

    async def _share_gspo_ratio(
        self, minibatch: Mapping[Trajectory, LossInputs]
    ) -> Mapping[Trajectory, LossInputs]:
        """Returns inputs with which each segment has the GSPO ratio of its whole trajectory.

        GSPO averages the log-ratio over a datum, which is one segment. So in a trajectory of
        several, the old log-probabilities are shifted until each token has the trajectory's mean.
        """
        if self._settings.policy_loss_type != "gspo":
            return minibatch
        multi_segment = [trajectory for trajectory in minibatch if len(trajectory.segments) > 1]
        outputs = await model_calls.forward(self._policy, multi_segment)
        shifted = dict(minibatch)
        for trajectory, logprobs in outputs.logprobs.items():
            inputs = minibatch[trajectory]
            mean_log_ratio = np.mean(logprobs - inputs.old_logprobs)
            shifted[trajectory] = dataclasses.replace(
                inputs, old_logprobs=logprobs - mean_log_ratio
            )
        return shifted

    async def _update_critic(
        self,
        critic: TrainingClient,
        state: _StepState,
        loss_weights: Mapping[Trajectory, float],
        adam: AdamParams,
    ) -> None:
        """Makes one optimizer step of the critic. The keys of `loss_weights` are the minibatch."""
        inputs = {
            trajectory: {
                "values": state.values[trajectory],
                "returns": state.returns[trajectory],
                "weights": np.full(len(trajectory), weight),
            }
            for trajectory, weight in loss_weights.items()
        }
        outputs = await model_calls.forward_backward(
            critic, inputs, self._value_loss, backward=True
        )
        state.record("critic/grad_norm", await model_calls.optim_step(critic, adam))
        state.record("critic/loss", outputs.metrics["loss:sum"])

    def _step_metrics(self, state: _StepState) -> dict[str, float]:
        """Returns the mean of each metric's readings, with zeros for a step with no update."""
        metrics = {"loss/policy": 0.0}
        if "grad_norm" not in state.readings:
            metrics["grad_norm"] = 0.0
        # This estimate from the sampled tokens stands unless the loss has computed the entropy.
        metrics["entropy"] = _token_mean(-trajectory.logprobs for trajectory in state.trajectories)
        if not self._settings.has_custom_loss:
            metrics["clip_fraction"] = 0.0
        for name, readings in state.readings.items():
            if readings:
                metrics[name] = float(np.mean(readings))
        gaps = _concatenate(
            np.abs(logprobs - trajectory.logprobs)
            for trajectory, logprobs in state.initial_logprobs.items()
        )
        metrics["gap/mean"] = _token_mean([gaps])
        metrics["gap/max"] = float(gaps.max(initial=0))
        return metrics


async def _score(client: SamplingClient | None, trajectories: Sequence[Trajectory]) -> PerToken:
    return await model_calls.score(client, trajectories) if client else {}


async def _predict_values(
    critic: TrainingClient | None, trajectories: Sequence[Trajectory]
) -> PerToken:
    if not critic:
        return {}
    outputs = await model_calls.forward(critic, trajectories)
    return outputs.values


def _record_critic_accuracy(state: _StepState) -> None:
    values = _concatenate(state.values[trajectory] for trajectory in state.trajectories)
    returns = _concatenate(state.returns[trajectory] for trajectory in state.trajectories)
    explained_variance = 0.0
    if returns.var() > 1e-12:
        explained_variance = 1 - (returns - values).var() / returns.var()
    state.record("critic/value", values.mean())
    state.record("critic/explained_variance", explained_variance)


def _concatenate(arrays: Iterable[Array]) -> Array:
    """Joins any number of arrays, even none, into one of float64."""
    return np.concatenate([np.zeros(0), *arrays])


def _token_mean(arrays: Iterable[Array]) -> float:
    """Returns the mean over all the arrays' entries, or 0 if they have none."""
    flat = _concatenate(arrays)
    return float(flat.mean()) if len(flat) else 0.0
