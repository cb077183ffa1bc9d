"""The formula of each loss, written over `Ops` so that every backend can run it.

A formula gets one sequence and returns a loss for each position. Its argument `logprobs` holds the
log-probability of each target under the model in training. `inputs["logprobs"]` holds those of the
policy that sampled the tokens, and the *ratio* is the first probability over the second.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Tensor: TypeAlias = Any
Inputs: TypeAlias = Mapping[str, Tensor]
Config: TypeAlias = Mapping[str, float]

_MAX_EXPONENT = 20.0


@dataclass(frozen=True)
class Ops:
    """The operations that a loss needs beyond arithmetic, comparison and `.sum()`."""

    exp: Callable[[Tensor], Tensor]
    where: Callable[[Tensor, Tensor, Tensor], Tensor]
    clip: Callable[[Tensor, float | None, float | None], Tensor]
    stop_gradient: Callable[[Tensor], Tensor]


Formula: TypeAlias = Callable[[Ops, Tensor, Inputs, Config], Tensor]

# These compute a loss's value, but no gradient.
NUMPY_OPS = Ops(exp=np.exp, where=np.where, clip=np.clip, stop_gradient=np.asarray)


def cross_entropy(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """The negative log-likelihood of the targets."""
    return -logprobs


def reinforce(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """The plain policy gradient, with no correction for sampling off policy."""
    return -logprobs * inputs["advantages"]


def importance_sampling(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """The policy gradient, weighted by the unclipped ratio."""
    return _surrogate(ops, logprobs - inputs["logprobs"], inputs["advantages"])


def ppo(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """PPO's clipped surrogate objective."""
    return _clipped_surrogate(ops, logprobs - inputs["logprobs"], inputs["advantages"], config)


def dual_clip(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """PPO, with the ratio also capped at `clip_ratio_c` where the advantage is negative."""
    advantages = inputs["advantages"]
    log_ratio = logprobs - inputs["logprobs"]
    capped = ops.clip(log_ratio, None, math.log(config["clip_ratio_c"]))
    log_ratio = ops.where(advantages < 0, capped, log_ratio)
    return _clipped_surrogate(ops, log_ratio, advantages, config)


def sapo(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """SAPO, which replaces PPO's clip by a sigmoid of the ratio whose derivative at 1 is 1."""
    advantages = inputs["advantages"]
    ratio = ops.exp(ops.clip(logprobs - inputs["logprobs"], None, _MAX_EXPONENT))

    def gate(tau: float) -> Tensor:
        exponent = ops.clip(tau * (1 - ratio), None, _MAX_EXPONENT)
        return 4 / tau / (1 + ops.exp(exponent))

    gated_ratio = ops.where(advantages > 0, gate(config["tau_pos"]), gate(config["tau_neg"]))
    return -gated_ratio * advantages


def dppo(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """DPPO, which drops a token once its probability has moved far enough with its advantage."""
    advantages = inputs["advantages"]
    increase = ops.exp(ops.stop_gradient(logprobs)) - ops.exp(inputs["logprobs"])
    has_risen_enough = increase > config["delta_high"]
    has_fallen_enough = -increase > config["delta_low"]
    is_dropped = ops.where(advantages > 0, has_risen_enough, has_fallen_enough)
    return _surrogate(ops, logprobs - inputs["logprobs"], ops.where(is_dropped, 0.0, advantages))


def gspo(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """GSPO, which clips the geometric mean of the sequence's ratios."""
    is_counted = inputs.get("sequence_ratio_mask", inputs["advantages"]) != 0
    log_ratios = ops.where(is_counted, logprobs - inputs["logprobs"], 0.0)
    mean_log_ratio = log_ratios.sum() / ops.clip(is_counted.sum(), 1, None)
    # Each position gets the sequence's log-ratio as its value, and its own token's gradient.
    log_ratio = ops.stop_gradient(mean_log_ratio) + (logprobs - ops.stop_gradient(logprobs))
    return _clipped_surrogate(ops, log_ratio, inputs["advantages"], config)


def cispo(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """CISPO, which uses the clipped ratio as a constant weight, so every token keeps a gradient."""
    advantages = inputs["advantages"]
    log_ratio = ops.stop_gradient(logprobs) - inputs["logprobs"]
    ratio = ops.exp(ops.where(advantages != 0, log_ratio, 0.0))
    weight = ops.clip(ratio, config["clip_low_threshold"], config["clip_high_threshold"])
    return -weight * logprobs * advantages


def dro(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """REINFORCE with a quadratic penalty on the log-ratio of each sampled token."""
    # Clients pad the positions of prompts and observations with zeros. Those get no penalty.
    is_sampled = (inputs["advantages"] != 0) | (inputs["logprobs"] != 0)
    log_ratio = ops.where(is_sampled, logprobs - inputs["logprobs"], 0.0)
    return -logprobs * inputs["advantages"] + 0.5 * config["beta"] * log_ratio**2


def stable_reinforce(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """Truncated importance-sampled REINFORCE, with an optional penalty on the log-ratio."""
    bounds = {"clip_low_threshold": 0.0, "clip_high_threshold": config["clip_high_threshold"]}
    loss = cispo(ops, logprobs, inputs, bounds)
    log_ratio = ops.where(inputs["advantages"] != 0, logprobs - inputs["logprobs"], 0.0)
    return loss + 0.5 * config["kl_coeff"] * log_ratio**2


def ppo_critic(ops: Ops, values: Tensor, inputs: Inputs, config: Config) -> Tensor:
    """The critic's squared error, with no gain from moving an old value by over `value_clip`."""
    old_values = inputs["values"]
    max_change = config["value_clip"]
    error = values - inputs["returns"]
    clipped_values = old_values + ops.clip(values - old_values, -max_change, max_change)
    clipped_error = clipped_values - inputs["returns"]
    return 0.5 * ops.where(error**2 >= clipped_error**2, error, clipped_error) ** 2


def _k3(ops: Ops, log_ratio: Tensor) -> Tensor:
    """Schulman's k3 estimator, capped at 10 so that one unlikely token cannot swamp a batch."""
    log_ratio = ops.clip(log_ratio, -_MAX_EXPONENT, None)
    return ops.clip(ops.exp(-log_ratio) + log_ratio - 1, None, 10.0)


# Each estimates KL(policy, reference) from log(policy / reference) at a token the policy sampled.
KL_ESTIMATORS: Mapping[str, Callable[[Ops, Tensor], Tensor]] = {
    "k1": lambda ops, log_ratio: log_ratio,
    "abs": lambda ops, log_ratio: abs(log_ratio),
    "k2": lambda ops, log_ratio: 0.5 * log_ratio**2,
    "k3": _k3,
}


def _surrogate(ops: Ops, log_ratio: Tensor, advantages: Tensor) -> Tensor:
    """Returns `-ratio * advantages`."""
    # The mask comes before the exponential. After it, an overflow times zero would be NaN.
    return -ops.exp(ops.where(advantages != 0, log_ratio, 0.0)) * advantages


def _clipped_surrogate(ops: Ops, log_ratio: Tensor, advantages: Tensor, config: Config) -> Tensor:
    """Returns `-min(ratio * advantages, clip(ratio) * advantages)`.

    The logarithm is what is clipped, so that a ratio which is cut off cannot overflow first.
    """
    low = config["clip_low_threshold"]
    high = config["clip_high_threshold"]
    capped = ops.clip(log_ratio, None, math.log(high))
    floored = ops.clip(log_ratio, math.log(low), None) if low > 0 else log_ratio
    return _surrogate(ops, ops.where(advantages > 0, capped, floored), advantages)
