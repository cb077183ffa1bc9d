"""The losses by name, with the inputs and settings that each takes."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tinsmith.core import limits
from tinsmith.core.errors import UserError, refuse_unknown
from tinsmith.core.training import LossSpec
from tinsmith.losses import formulas
from tinsmith.losses.formulas import Config, Inputs, Ops, Tensor


@dataclass(frozen=True)
class Loss:
    formula: Callable[[Ops, Tensor, Inputs, Config], Tensor]
    config: Config = field(default_factory=dict)
    required: tuple[str, ...] = ("target_tokens", "logprobs", "advantages")
    optional: tuple[str, ...] = ("weights",)
    reads: Literal["logprobs", "values"] = "logprobs"  # the model's output that it is a function of
    many_targets: bool = False  # whether the inputs may be [T, K]
    notice: str | None = None  # logged on first use
    metrics: Mapping[str, float] = field(default_factory=dict)  # added to every reply

    def __call__(self, ops: Ops, output: Tensor, inputs: Inputs) -> Tensor:
        """One sequence's loss: a sum, never a mean. `weights` scales each position's part of it."""
        if "weights" not in inputs:
            return self.formula(ops, output, inputs, self.config).sum()
        kept = inputs["weights"] != 0
        if "advantages" in inputs:
            inputs = {**inputs, "advantages": ops.where(kept, inputs["advantages"], 0.0)}
        return (ops.where(kept, self.formula(ops, output, inputs, self.config), 0.0) * inputs["weights"]).sum()


def _clip(low: float, high: float) -> Config:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


_LOSSES = {
    "cross_entropy": Loss(formulas.cross_entropy, {}, ("target_tokens", "weights"), (), many_targets=True),
    "importance_sampling": Loss(formulas.importance_sampling),
    "ppo": Loss(formulas.ppo, _clip(0.8, 1.2)),
    "cispo": Loss(formulas.cispo, _clip(0.0, 4.0)),
    "dro": Loss(formulas.dro, {"beta": 0.05}),
    "gspo": Loss(formulas.gspo, _clip(1 - 3e-4, 1 + 4e-4), optional=("weights", "sequence_ratio_mask")),
    "ppo_critic": Loss(
        formulas.ppo_critic, {"value_clip": 0.2}, ("target_tokens", "values", "returns"), reads="values"
    ),
    "stable_reinforce": Loss(
        formulas.stable_reinforce,
        {"clip_high_threshold": 2.0, "kl_coeff": 0.0},
        notice="stable_reinforce has no published formula. It runs here as truncated importance-sampled REINFORCE, "
        "which has the same gradient on policy.",
        metrics={"stable_reinforce_is_truncated_importance_sampling:max": 1.0},
    ),
}


def resolve_loss(spec: LossSpec) -> Loss:
    """The named loss with its settings filled in. Raises `UserError` for a name or a value that it cannot honour."""
    refuse_unknown("loss_fn", [spec.name], _LOSSES)
    loss = _LOSSES[spec.name]
    refuse_unknown(f"{spec.name} loss_fn_config key", spec.config, loss.config)
    config = dict(loss.config)
    for key, value in spec.config.items():
        if isinstance(value, str) or not value >= 0:
            raise UserError(f"loss_fn_config: {key} must be a number that is not negative, not {value!r}")
        if value > limits.FLOAT32_MAX and key != "clip_high_threshold":
            raise UserError(f"loss_fn_config: {key} must be finite in float32, not {value!r}")
        config[key] = min(value, limits.FLOAT32_MAX)
    low, high = config.get("clip_low_threshold", 0.0), config.get("clip_high_threshold", 1.0)
    if high <= 0 or low > high:
        raise UserError(
            f"loss_fn_config: clip_high_threshold ({high}) must be positive and at least clip_low_threshold ({low}). "
            "They are bounds on the ratio itself, such as 0.8 and 1.2."
        )
    return dataclasses.replace(loss, config=config)
