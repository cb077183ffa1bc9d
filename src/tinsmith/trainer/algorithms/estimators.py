"""The advantage estimators, on plain arrays: of a group's total rewards, or of one trajectory's sampled tokens."""

from collections.abc import Sequence

import numpy as np

from tinsmith.core.training import Array

_EPSILON = 1e-6


def are_equal(values: Array) -> bool:
    """But for the rounding of a sum, which division by a spread would blow up into a signal."""
    return len(values) < 2 or bool(np.ptp(values) <= 1e-12 * np.abs(values).max())


def centred(values: Array) -> Array:
    return np.zeros(len(values)) if are_equal(values) else values - values.mean()


def grpo(rewards: Array) -> Array:
    return centred(rewards) / (_deviation(rewards) + _EPSILON)


def rloo(rewards: Array) -> Array:
    """Each reward less the mean of the others."""
    return centred(rewards) * (len(rewards) / max(len(rewards) - 1, 1))


def maxrl(rewards: Array) -> Array:
    """Over the mean magnitude, since a mean that negative rewards bring to zero or below would flip the sign."""
    return centred(rewards) / (float(np.abs(rewards).mean()) + _EPSILON)


def discounted(rewards: Array, gamma: float) -> Array:
    """Each token's return."""
    returns, later = [], 0.0
    for reward in reversed(rewards.tolist()):
        later = reward + gamma * later
        returns.append(later)
    return np.array(returns[::-1])


def gae(rewards: Array, values: Array, gamma: float, lambd: float) -> Array:
    """`values[i]` is that of the state in which token i was drawn. Nothing follows the last token."""
    return discounted(rewards + gamma * np.append(values[1:], 0.0) - values, gamma * lambd)


def whitened(arrays: Sequence[Array]) -> list[Array]:
    """With mean 0 and variance 1 over all their entries."""
    flat = np.concatenate(arrays)
    flat = centred(flat) / np.sqrt(_deviation(flat) ** 2 + 1e-8)
    return np.split(flat, np.cumsum([len(array) for array in arrays])[:-1])


def _deviation(values: Array) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else 0.0
