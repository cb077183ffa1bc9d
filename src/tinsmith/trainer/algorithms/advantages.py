"""Turns what the environment paid into a reward, and then an advantage, for each sampled token."""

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

Groups: TypeAlias = Sequence[Sequence[Trajectory]]  # none of them empty
PerToken: TypeAlias = Mapping[Trajectory, Array]

_OF_A_GROUP = {"grpo": estimators.grpo, "rloo": estimators.rloo, "maxrl": estimators.maxrl}


def token_rewards(settings: AlgorithmSettings, trajectory: Trajectory, max_tokens: int) -> Array:
    """Each turn's reward is on its last token. `max_tokens` limits a turn, so the longest is the one to be punished."""
    lengths = np.array([len(turn.tokens) for turn in trajectory.turns])
    rewards, ends = np.zeros(len(trajectory)), lengths.cumsum() - 1
    if not settings.forfeits(trajectory):
        np.add.at(rewards, ends, [turn.reward for turn in trajectory.turns])
    if buffer := settings.overlong_buffer_len:
        used = np.clip((lengths.max() - (max_tokens - buffer)) / buffer, 0, 1)
        rewards[ends[lengths.argmax()]] -= settings.overlong_buffer_penalty_factor * used
    return rewards


async def estimate(
    settings: AlgorithmSettings, groups: Groups, rewards: PerToken, values: PerToken
) -> tuple[PerToken, PerToken]:
    """The advantages, and the returns that a critic should learn. Only gae reads `values` or gives returns."""
    name, returns = settings.advantage_estimator, {}
    if name == "gae":
        found = {
            each: estimators.gae(rewards[each], values[each], settings.gamma, settings.lambd)
            for each in rewards
        }
        returns = {each: found[each] + values[each] for each in found}
    elif name == "reinforce++":
        found = {each: estimators.discounted(rewards[each], settings.gamma) for each in rewards}
    else:
        found = {}
        for group in groups:
            for each, advantage in zip(
                group, await _of_group(settings, group, rewards), strict=True
            ):
                found[each] = np.full(len(each), advantage, np.float64)
    if name in ("gae", "reinforce++") or settings.advantage_batch_normalize:
        found = dict(zip(found, estimators.whitened(list(found.values())), strict=True))
    return found, returns


async def _of_group(
    settings: AlgorithmSettings, group: Sequence[Trajectory], rewards: PerToken
) -> Sequence[Any]:
    """A number, or an array for each token, for each trajectory."""
    name = settings.advantage_estimator
    if settings.own_estimator:
        return await _users(name, [_paid(each, rewards[each]) for each in group])
    if name == "none":
        return [0.0] * len(group)
    estimator = _OF_A_GROUP[str(name)] if settings.grpo_norm_by_std else estimators.centred
    return list(estimator(np.array([math.fsum(rewards[each]) for each in group])))


def _paid(trajectory: Trajectory, rewards: Array) -> Trajectory:
    """With the penalties in each turn's reward."""
    pairs = zip(trajectory.turns, trajectory.by_turn(rewards), strict=True)
    turns = [dataclasses.replace(turn, reward=math.fsum(part)) for turn, part in pairs]
    return dataclasses.replace(trajectory, turns=turns)


async def _users(plugin: plugins.Plugin, group: Sequence[Trajectory]) -> list[Array]:
    function, who = (
        plugins.load(plugin, "algorithm.advantage_estimator"),
        f"the estimator {plugins.name_of(plugin)}",
    )
    try:
        given = await plugins.call(function, group)
    except Exception as error:
        raise UserError(f"{who} raised {cause_of(error)}") from error
    try:
        advantages = [np.asarray(each, np.float64) for each in given]
    except (TypeError, ValueError):
        raise UserError(
            f"{who} must return a number or an array for each trajectory, not {given!r:.80}"
        ) from None
    if len(advantages) != len(group):
        raise UserError(
            f"{who} returned {len(advantages)} advantages for {len(group)} trajectories"
        )
    for trajectory, advantage in zip(group, advantages, strict=True):
        if advantage.shape not in ((), (len(trajectory),)):
            raise UserError(
                f"{who} returned the shape {list(advantage.shape)} for {len(trajectory)} sampled "
                "tokens"
            )
        if not (np.abs(advantage) <= limits.FLOAT32_MAX).all():
            raise UserError(f"{who} returned an advantage that is not a finite number")
    return advantages
