"""The losses, per position of one sequence. `p` is the log-probability of each target under the model in training."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Tensor: TypeAlias = Any
Inputs: TypeAlias = Mapping[str, Tensor]
Config: TypeAlias = Mapping[str, float]

_LARGEST_EXPONENT = 20.0


@dataclass(frozen=True)
class Ops:
    """All that a loss needs of a backend, beyond arithmetic, comparison and `.sum()`."""

    exp: Callable[[Tensor], Tensor]
    where: Callable[[Tensor, Tensor, Tensor], Tensor]
    clip: Callable[[Tensor, float | None, float | None], Tensor]
    stop_gradient: Callable[[Tensor], Tensor]


Formula: TypeAlias = Callable[[Ops, Tensor, Inputs, Config], Tensor]
NUMPY_OPS = Ops(
    exp=np.exp, where=np.where, clip=np.clip, stop_gradient=np.asarray
)  # for values, with no gradient


def cross_entropy(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    return -p


def reinforce(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    return -p * inputs["advantages"]


def importance_sampling(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    return _surrogate(ops, p - inputs["logprobs"], inputs["advantages"])


def ppo(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    return _clipped_surrogate(ops, p - inputs["logprobs"], inputs["advantages"], config)


def dual_clip(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    log_ratio, advantages = p - inputs["logprobs"], inputs["advantages"]
    capped = ops.clip(log_ratio, None, math.log(config["clip_ratio_c"]))
    return _clipped_surrogate(ops, ops.where(advantages < 0, capped, log_ratio), advantages, config)


def sapo(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """The ratio goes through a sigmoid whose slope at 1 is 1."""
    ratio = ops.exp(ops.clip(p - inputs["logprobs"], None, _LARGEST_EXPONENT))

    def gate(tau: float) -> Tensor:
        return 4 / tau / (1 + ops.exp(ops.clip(tau * (1 - ratio), None, _LARGEST_EXPONENT)))

    return (
        -ops.where(inputs["advantages"] > 0, gate(config["tau_pos"]), gate(config["tau_neg"]))
        * inputs["advantages"]
    )


def dppo(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """A token is dropped once its probability has moved far enough the way that its advantage points."""
    rise, advantages = (
        ops.exp(ops.stop_gradient(p)) - ops.exp(inputs["logprobs"]),
        inputs["advantages"],
    )
    beyond = ops.where(advantages > 0, rise > config["delta_high"], -rise > config["delta_low"])
    return _surrogate(ops, p - inputs["logprobs"], ops.where(beyond, 0.0, advantages))


def gspo(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    counted = inputs.get("sequence_ratio_mask", inputs["advantages"]) != 0
    mean = ops.where(counted, p - inputs["logprobs"], 0.0).sum() / ops.clip(counted.sum(), 1, None)
    # Every position has the sequence's ratio as its value, and its own log-probability as its gradient.
    log_ratio = ops.stop_gradient(mean) + (p - ops.stop_gradient(p))
    return _clipped_surrogate(ops, log_ratio, inputs["advantages"], config)


def cispo(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    ratio = ops.exp(
        ops.where(inputs["advantages"] != 0, ops.stop_gradient(p) - inputs["logprobs"], 0.0)
    )
    return (
        -ops.clip(ratio, config["clip_low_threshold"], config["clip_high_threshold"])
        * p
        * inputs["advantages"]
    )


def dro(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """Clients pad the positions of prompts and observations with zeros, which are not the sampler's to stay near."""
    is_sampled = (inputs["advantages"] != 0) | (inputs["logprobs"] != 0)
    drift = ops.where(is_sampled, p - inputs["logprobs"], 0.0)
    return -p * inputs["advantages"] + 0.5 * config["beta"] * drift**2


def stable_reinforce(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """Truncated importance-sampled REINFORCE, with an optional pull towards the sampler on the sampled tokens."""
    loss = cispo(
        ops,
        p,
        inputs,
        {"clip_low_threshold": 0.0, "clip_high_threshold": config["clip_high_threshold"]},
    )
    drift = ops.where(inputs["advantages"] != 0, p - inputs["logprobs"], 0.0)
    return loss + 0.5 * config["kl_coeff"] * drift**2


def ppo_critic(ops: Ops, values: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """The squared error, with no reward for moving further than `value_clip` from the old values."""
    old, reach = inputs["values"], config["value_clip"]
    error, clipped = (
        values - inputs["returns"],
        old + ops.clip(values - old, -reach, reach) - inputs["returns"],
    )
    return 0.5 * ops.where(error**2 >= clipped**2, error, clipped) ** 2


def _k3(ops: Ops, log_ratio: Tensor) -> Tensor:
    """Capped at 10, so that one token which the policy finds far less likely cannot swamp a batch."""
    bounded = ops.clip(log_ratio, -_LARGEST_EXPONENT, None)
    return ops.clip(ops.exp(-bounded) + bounded - 1, None, 10.0)


# Estimates of KL(policy, other) from a token that the policy drew, given log(policy / other).
KL_ESTIMATORS: Mapping[str, Callable[[Ops, Tensor], Tensor]] = {
    "k1": lambda ops, log_ratio: log_ratio,
    "abs": lambda ops, log_ratio: abs(log_ratio),
    "k2": lambda ops, log_ratio: 0.5 * log_ratio**2,
    "k3": _k3,
}


def _surrogate(ops: Ops, log_ratio: Tensor, advantages: Tensor) -> Tensor:
    # Masked before the exponential: afterwards, an overflow times zero would be NaN in the gradient.
    return -ops.exp(ops.where(advantages != 0, log_ratio, 0.0)) * advantages


def _clipped_surrogate(ops: Ops, log_ratio: Tensor, advantages: Tensor, config: Config) -> Tensor:
    """-min(r A, clip(r) A), clipped as a logarithm so that a ratio which is cut off cannot overflow first."""
    low, high = config["clip_low_threshold"], config["clip_high_threshold"]
    capped = ops.clip(log_ratio, None, math.log(high))
    floored = ops.clip(log_ratio, math.log(low), None) if low > 0 else log_ratio
    return _surrogate(ops, ops.where(advantages > 0, capped, floored), advantages)
