"""One step's learning: from a batch of groups to new weights for the policy, and for the critic if there is one."""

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
class _Batch:
    """All that is known during one step."""

    groups: Groups
    lessons: dict[Trajectory, LossInputs] = field(
        default_factory=dict
    )  # only those with a loss; not yet reduced
    values: PerToken = field(default_factory=dict)
    returns: PerToken = field(default_factory=dict)
    before: PerToken = field(
        default_factory=dict
    )  # the trainer's log-probabilities, where seen before any update
    moved: bool = False  # whether the policy has been updated
    readings: defaultdict[str, list[float]] = field(
        default_factory=lambda: defaultdict(list)
    )  # each to be averaged

    @property
    def trajectories(self) -> list[Trajectory]:
        return [each for group in self.groups for each in group]


def check_algorithm(settings: AlgorithmSettings, max_tokens: int) -> None:
    """Raises `UserError` for settings that no model could be updated with. `max_tokens` limits one turn."""
    problems = ErrorCollector()
    buffer = settings.overlong_buffer_len
    if buffer > max_tokens:
        message = (
            f"algorithm: overlong_buffer_len ({buffer}) is more than a turn's max_tokens "
            f"({max_tokens})"
        )
        problems.add(UserError(message))
    if settings.own_estimator:
        with problems.collect():
            plugins.load_function(
                settings.advantage_estimator, "algorithm.advantage_estimator", "group"
            )
    with problems.collect():
        Objective(settings)  # loads the user's own loss
    problems.raise_if_any()


class Updater:
    """`on_policy` says that every batch was sampled from the weights that it updates. `max_tokens` limits one turn."""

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
        self._settings, self._objective, self._max_tokens = (
            settings,
            Objective(settings),
            max_tokens,
        )
        self._policy, self._critic, self._reference, self._teacher = (
            policy,
            critic,
            reference,
            teacher,
        )
        self._value_loss = LossSpec("ppo_critic", {"value_clip": settings.value_clip})
        # Otherwise the ratio is against the sampler, and is itself the correction for stale samples.
        self._anchored_on_trainer = on_policy or settings.off_policy_correction.is_on

    async def prepare(self) -> None:
        """Raises `UserError` if a loss that the run will need cannot be had."""
        may_repeat = (
            self._settings.update_epochs_per_batch > 1
            or self._settings.policy_mini_batch_size is not None
        )
        if self._anchored_on_trainer:
            await self._policy.prepare(self._objective.spec(with_ratio=False))
        if may_repeat or not self._anchored_on_trainer:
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
        """The metrics, and the lesson of each trajectory that had a loss."""
        started = time.perf_counter()
        # Trajectories are keys, by identity. The copies keep apart one that is given twice.
        batch = _Batch(
            [list(map(copy.copy, group.trajectories)) for group in groups if group.trajectories]
        )
        minibatches = list(self._minibatches(batch.groups, rng))
        if batch.groups:
            await self._find_lessons(batch)
            await self._anchor(batch, several_updates=len(minibatches) > 1)
        scored = time.perf_counter()
        for minibatch in minibatches:
            weights = reduction_weights(self._settings, minibatch, self._max_tokens)
            await self._update_policy(batch, weights, adam)
            if self._critic and weights:
                assert critic_adam is not None
                await self._update_critic(self._critic, batch, weights, critic_adam)
        if not batch.before:  # nothing was run, so one trajectory is, to keep watch on the gap
            batch.before = (
                await model_calls.forward(self._policy, batch.trajectories[:1])
            ).logprobs
        gaps = _flat(np.abs(logprobs - each.logprobs) for each, logprobs in batch.before.items())
        metrics = {
            "loss/policy": 0.0,
            **({} if "grad_norm" in batch.readings else {"grad_norm": 0.0}),
            "entropy": _mean(-each.logprobs for each in batch.trajectories),
            **({} if self._settings.own_loss else {"clip_fraction": 0.0}),
            **{
                name: float(np.mean(readings))
                for name, readings in batch.readings.items()
                if readings
            },
            "gap/mean": _mean([gaps]),
            "gap/max": float(gaps.max(initial=0)),
            "time/score": scored - started,
            "time/train": time.perf_counter() - scored,
        }
        copies = zip(
            (each for group in groups for each in group.trajectories),
            batch.trajectories,
            strict=True,
        )
        return metrics, {
            given: batch.lessons[each] for given, each in copies if each in batch.lessons
        }

    def _minibatches(self, groups: Groups, rng: np.random.Generator) -> Iterator[Groups]:
        """Whole groups, shuffled for each epoch and dealt as evenly as they go."""
        count = math.ceil(len(groups) / (self._settings.policy_mini_batch_size or len(groups) or 1))
        for _ in range(self._settings.update_epochs_per_batch if groups else 0):
            order = rng.permutation(len(groups)) if count > 1 else np.arange(len(groups))
            for indices in np.array_split(order, count):
                yield [groups[index] for index in indices]

    async def _find_lessons(self, batch: _Batch) -> None:
        settings, trajectories = self._settings, batch.trajectories

        async def score(source: SamplingClient | None) -> PerToken:
            return await model_calls.score(source, trajectories) if source else {}

        async def values() -> PerToken:
            return (
                (await model_calls.forward(self._critic, trajectories)).values
                if self._critic
                else {}
            )

        reference, teacher, batch.values = await gather_or_cancel(
            [score(self._reference), score(self._teacher), values()]
        )
        divergences = {
            each: self._objective.divergence(each.logprobs, reference[each]) for each in reference
        }
        rewards = {
            each: advantages.token_rewards(settings, each, self._max_tokens)
            for each in trajectories
        }
        if settings.use_kl_in_reward:
            rewards = {
                each: rewards[each] - settings.kl_loss_coef * divergences[each]
                for each in trajectories
            }
        found, batch.returns = await advantages.estimate(
            settings, batch.groups, rewards, batch.values
        )
        sizes = []
        for each in trajectories:
            advantage = found[each]
            if teacher:
                advantage = advantage + settings.distillation_coef * (teacher[each] - each.logprobs)
            sizes.append(np.abs(advantage))
            if settings.trains_on(each) and (advantage.any() or not self._objective.is_linear):
                pull = reference[each] if settings.use_kl_loss else None
                batch.lessons[each] = LossInputs(advantage, np.ones(len(each)), each.logprobs, pull)
        batch.readings["advantage/abs"].append(_mean(sizes))
        if reference:
            batch.readings["kl/reference"].append(_mean(divergences.values()))
        if teacher:
            batch.readings["kl/teacher"].append(
                _mean(each.logprobs - teacher[each] for each in trajectories)
            )
        if batch.values:
            predicted, returns = (
                _flat(arrays[each] for each in trajectories)
                for arrays in (batch.values, batch.returns)
            )
            explained = (
                1 - (returns - predicted).var() / returns.var() if returns.var() > 1e-12 else 0.0
            )
            batch.readings["critic/value"].append(predicted.mean())
            batch.readings["critic/explained_variance"].append(explained)

    async def _anchor(self, batch: _Batch, *, several_updates: bool) -> None:
        """Puts the trainer's own log-probabilities in place of the sampler's, and corrects for the difference."""
        correction = self._settings.off_policy_correction
        if not (correction.is_on or (self._anchored_on_trainer and several_updates)):
            return
        batch.before = (await model_calls.forward(self._policy, list(batch.lessons))).logprobs
        scales = []
        for each, old in batch.before.items():
            lesson, log_ratio = batch.lessons[each], old - each.logprobs
            scale = correction.weights(log_ratio)
            mask = correction.mask(log_ratio)
            scales.append(scale[mask])
            batch.lessons[each] = LossInputs(lesson.advantages * scale, mask, old, lesson.reference)
        if correction.is_on and batch.lessons:
            batch.readings["correction/weight"].append(_mean(scales))
            batch.readings["correction/masked"].append(
                1 - _mean(each.weights for each in batch.lessons.values())
            )

    async def _update_policy(
        self, batch: _Batch, weights: Mapping[Trajectory, float], adam: AdamParams
    ) -> None:
        with_ratio = batch.moved or not self._anchored_on_trainer
        lessons = {
            each: dataclasses.replace(
                lesson, weights=lesson.weights * weight, old=lesson.old if with_ratio else None
            )
            for each, weight in weights.items()
            if (lesson := batch.lessons.get(each)) and lesson.weights.any()
        }
        if not lessons:
            return
        sent = await self._across_segments(lessons) if with_ratio else lessons
        inputs = {each: self._objective.inputs(lesson) for each, lesson in sent.items()}
        found = await model_calls.forward_backward(
            self._policy, inputs, self._objective.spec(with_ratio=with_ratio), backward=True
        )
        norm = await model_calls.optim_step(self._policy, adam)
        batch.readings["grad_norm"] += [] if norm is None else [norm]
        batch.before, batch.moved = batch.before or found.logprobs, True
        for name, value in self._objective.metrics(
            lessons, found, tokens=sum(map(len, weights))
        ).items():
            batch.readings[name].append(value)

    async def _across_segments(
        self, lessons: Mapping[Trajectory, LossInputs]
    ) -> Mapping[Trajectory, LossInputs]:
        """gspo averages the log-ratio over a datum. With these old log-probabilities, each has its trajectory's."""
        split = [
            each
            for each in lessons
            if len(each.segments) > 1 and self._settings.policy_loss_type == "gspo"
        ]
        shifted = dict(lessons)
        for each, now in (await model_calls.forward(self._policy, split)).logprobs.items():
            shifted[each] = dataclasses.replace(
                lessons[each], old=now - np.mean(now - lessons[each].old)
            )
        return shifted

    async def _update_critic(
        self,
        critic: TrainingClient,
        batch: _Batch,
        weights: Mapping[Trajectory, float],
        adam: AdamParams,
    ) -> None:
        inputs = {
            each: {
                "values": batch.values[each],
                "returns": batch.returns[each],
                "weights": np.full(len(each), weight),
            }
            for each, weight in weights.items()
        }
        found = await model_calls.forward_backward(critic, inputs, self._value_loss, backward=True)
        norm = await model_calls.optim_step(critic, adam)
        batch.readings["critic/grad_norm"] += [] if norm is None else [norm]
        batch.readings["critic/loss"].append(found.metrics["loss:sum"])


def _flat(arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.zeros(0), *arrays])


def _mean(arrays: Iterable[Array]) -> float:
    flat = _flat(arrays)
    return float(flat.mean()) if len(flat) else 0.0
