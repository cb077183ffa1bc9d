"""Turns an environment's rewards into a reward, and then an advantage, for each sampled token."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.system import plugins
from tinsmith.system.tracebacks import cause_of
from tinsmith.trainer.algorithms import estimators
from tinsmith.trainer.algorithms.settings import AlgorithmSettings

Groups: TypeAlias = Sequence[Sequence[Trajectory]]  # No group is empty.
PerToken: TypeAlias = Mapping[Trajectory, Array]  # Each array has shape [sampled tokens].

_GROUP_ESTIMATORS = {"grpo": estimators.grpo, "rloo": estimators.rloo, "maxrl": estimators.maxrl}


def token_rewards(settings: AlgorithmSettings, trajectory: Trajectory, max_tokens: int) -> Array:
    """Returns a reward for each sampled token. A turn's reward is on its last token.

    `max_tokens` limits one turn, so the overlong penalty falls on the longest turn.
    """
    turn_lengths = np.array([len(turn.tokens) for turn in trajectory.turns])
    last_tokens = turn_lengths.cumsum() - 1
    rewards = np.zeros(len(trajectory))
    if not settings.forfeits_reward(trajectory):
        np.add.at(rewards, last_tokens, [turn.reward for turn in trajectory.turns])
    buffer_len = settings.overlong_buffer_len
    if buffer_len:
        excess = turn_lengths.max() - (max_tokens - buffer_len)
        penalty = settings.overlong_buffer_penalty_factor * np.clip(excess / buffer_len, 0, 1)
        rewards[last_tokens[turn_lengths.argmax()]] -= penalty
    return rewards


async def estimate(
    settings: AlgorithmSettings, groups: Groups, rewards: PerToken, values: PerToken
) -> tuple[PerToken, PerToken]:
    """Returns the advantages, and the returns that a critic should learn.

    Only GAE reads the critic's `values`, and only GAE gives returns.
    """
    estimator = settings.advantage_estimator
    advantages = {}
    returns = {}
    if estimator == "gae":
        for trajectory in rewards:
            advantages[trajectory] = estimators.gae(
                rewards[trajectory], values[trajectory], settings.gamma, settings.lambd
            )
            returns[trajectory] = advantages[trajectory] + values[trajectory]
    elif estimator == "reinforce++":
        for trajectory, reward in rewards.items():
            advantages[trajectory] = estimators.discounted_returns(reward, settings.gamma)
    else:
        for group in groups:
            group_advantages = await _group_advantages(settings, group, rewards)
            for trajectory, advantage in zip(group, group_advantages, strict=True):
                advantages[trajectory] = np.full(len(trajectory), advantage, np.float64)
    if estimator in ("gae", "reinforce++") or settings.advantage_batch_normalize:
        whitened = estimators.whiten(list(advantages.values()))
        advantages = dict(zip(advantages, whitened, strict=True))
    return advantages, returns


async def _group_advantages(
    settings: AlgorithmSettings, group: Sequence[Trajectory], rewards: PerToken
) -> Sequence[Any]:
    """Returns each trajectory's advantage: a number, or an array of shape [sampled tokens]."""
    estimator = settings.advantage_estimator
    if settings.has_custom_estimator:
        penalised = [_with_turn_rewards(trajectory, rewards[trajectory]) for trajectory in group]
        return await _call_custom_estimator(estimator, penalised)
    if estimator == "none":
        return [0.0] * len(group)
    total_rewards = np.array([math.fsum(rewards[trajectory]) for trajectory in group])
    if not settings.grpo_norm_by_std:  # The settings allow this only with "grpo".
        return list(estimators.subtract_mean(total_rewards))
    return list(_GROUP_ESTIMATORS[str(estimator)](total_rewards))


def _with_turn_rewards(trajectory: Trajectory, rewards: Array) -> Trajectory:
    """Returns a copy in which each turn earns its tokens' rewards, penalties included."""
    turns = [
        dataclasses.replace(turn, reward=math.fsum(turn_rewards))
        for turn, turn_rewards in zip(trajectory.turns, trajectory.by_turn(rewards), strict=True)
    ]
    return dataclasses.replace(trajectory, turns=turns)


async def _call_custom_estimator(
    plugin: plugins.Plugin, group: Sequence[Trajectory]
) -> list[Array]:
    """Calls the user's estimator on a group, and raises `UserError` if its result is unusable."""
    function = plugins.load(plugin, "algorithm.advantage_estimator")
    subject = f"the estimator {plugins.name_of(plugin)}"
    try:
        result = await plugins.call(function, group)
    except Exception as error:
        raise UserError(f"{subject} raised {cause_of(error)}") from error
    try:
        advantages = [np.asarray(advantage, np.float64) for advantage in result]
    except (TypeError, ValueError):
        raise UserError(
            f"{subject} must return a number or an array for each trajectory, not {result!r:.80}"
        ) from None
    if len(advantages) != len(group):
        raise UserError(
            f"{subject} returned {len(advantages)} advantages for {len(group)} trajectories"
        )
    for trajectory, advantage in zip(group, advantages, strict=True):
        if advantage.shape not in ((), (len(trajectory),)):
            raise UserError(
                f"{subject} returned the shape {list(advantage.shape)} "
                f"for {len(trajectory)} sampled tokens"
            )
        if not (np.abs(advantage) <= limits.FLOAT32_MAX).all():
            raise UserError(f"{subject} returned an advantage that is not a finite number")
    return advantages
