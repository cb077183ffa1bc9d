"""The advantage estimators, on plain arrays.

`grpo`, `rloo` and `maxrl` take a group's total rewards, with shape [trajectories]. The others take
values for each sampled token of a trajectory, with shape [tokens].
"""

from collections.abc import Sequence

import numpy as np

from tinsmith.core.training import Array

_EPSILON = 1e-6


def are_equal(values: Array) -> bool:
    """Returns whether the values differ by no more than the rounding of a sum.

    Division by their standard deviation would blow such a difference up into a signal.
    """
    return len(values) < 2 or bool(np.ptp(values) <= 1e-12 * np.abs(values).max())


def subtract_mean(values: Array) -> Array:
    """Returns the values less their mean, and exact zeros if they are equal."""
    return np.zeros(len(values)) if are_equal(values) else values - values.mean()


def grpo(rewards: Array) -> Array:
    """Returns each reward less the mean, over the group's standard deviation."""
    return subtract_mean(rewards) / (_sample_std(rewards) + _EPSILON)


def rloo(rewards: Array) -> Array:
    """Returns each reward less the mean of the others."""
    return subtract_mean(rewards) * (len(rewards) / max(len(rewards) - 1, 1))


def maxrl(rewards: Array) -> Array:
    """Returns each reward less the mean, over the mean of the rewards' magnitudes.

    Negative rewards could bring the plain mean to zero, or below it and flip the sign.
    """
    return subtract_mean(rewards) / (float(np.abs(rewards).mean()) + _EPSILON)


def discounted_returns(rewards: Array, gamma: float) -> Array:
    """Returns, for each token, the discounted sum of its reward and all later ones."""
    returns = []
    running_return = 0.0
    for reward in reversed(rewards.tolist()):
        running_return = reward + gamma * running_return
        returns.append(running_return)
    return np.array(returns[::-1])


def gae(rewards: Array, values: Array, gamma: float, lambd: float) -> Array:
    """Returns each token's generalised advantage estimate.

    `values[i]` is the value of the state in which token i was sampled. The value after the last
    token is zero.
    """
    next_values = np.append(values[1:], 0.0)
    td_errors = rewards + gamma * next_values - values
    return discounted_returns(td_errors, gamma * lambd)


def whiten(arrays: Sequence[Array]) -> list[Array]:
    """Returns the arrays, shifted and scaled to mean 0 and variance 1 over all their entries."""
    flat = np.concatenate(arrays)
    whitened = subtract_mean(flat) / np.sqrt(_sample_std(flat) ** 2 + 1e-8)
    ends = np.cumsum([len(array) for array in arrays])
    return np.split(whitened, ends[:-1])


def _sample_std(values: Array) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else 0.0
