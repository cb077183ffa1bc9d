"""The losses by name, with the inputs and settings that each takes."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tinsmith.core import limits
from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.training import Array, Datum, LossSpec
from tinsmith.losses import formulas
from tinsmith.losses.formulas import KL_ESTIMATORS, Config, Formula, Inputs, Ops, Tensor
from tinsmith.system.tracebacks import cause_of

_TERM_KEYS = (
    "kl_loss_coef",
    "kl_estimator_type",
    "entropy_loss_coef",
)  # of every loss that takes advantages
_POSITIVE_KEYS = ("clip_ratio_c", "tau_pos", "tau_neg")


@dataclass(frozen=True)
class Loss:
    formula: Formula
    config: Config = field(default_factory=dict)
    required: tuple[str, ...] = ("target_tokens", "logprobs", "advantages")
    optional: tuple[str, ...] = ("weights",)
    reads: Literal["logprobs", "values"] = (
        "logprobs"  # the model's output that the formula is a function of
    )
    many_targets: bool = False  # whether the inputs may be [T, K]
    notice: str | None = None  # logged on first use
    metrics: Mapping[str, float] = field(default_factory=dict)  # added to every reply
    kl_loss_coef: float = 0.0
    kl_estimator_type: str = "k3"
    entropy_loss_coef: float = 0.0
    # Where one of these inputs is zero, the position has no slope. Nothing is known of a user's formula.
    gates: tuple[str, ...] | None = ("weights", "advantages")

    @property
    def reads_entropy(self) -> bool:
        return self.entropy_loss_coef != 0

    @property
    def reads_only_logprobs(self) -> bool:
        """Whether a client could compute it from what a forward pass returns on any Tinker server."""
        return self.reads == "logprobs" and not self.reads_entropy

    def gradient_mask(self, data: Sequence[Datum]) -> Array | None:
        """Which targets may have a slope, with the data end to end, if their inputs alone can tell."""
        if self.gates is None:
            return None
        parts = []
        for datum in data:
            reached = np.ones(datum.inputs["target_tokens"].size, bool)
            for name in datum.inputs.keys() & self.gates:
                reached &= datum.inputs[name].ravel() != 0
            parts.append(reached)
        return np.concatenate(parts)

    def __call__(
        self, ops: Ops, output: Tensor, inputs: Inputs, entropy: Tensor | None = None
    ) -> Tensor:
        """One sequence's loss: a sum, never a mean. `weights` scales each position's part of it."""
        if "logprobs" in self.optional:
            inputs = {"logprobs": ops.stop_gradient(output), **inputs}
        if "weights" not in inputs:
            return self.formula(ops, output, inputs, self.config).sum()
        kept = inputs["weights"] != 0
        if "advantages" in inputs:
            inputs = {**inputs, "advantages": ops.where(kept, inputs["advantages"], 0.0)}
        parts = self.formula(ops, output, inputs, self.config)
        if self.kl_loss_coef:
            divergence = KL_ESTIMATORS[self.kl_estimator_type](
                ops, output - inputs["reference_logprobs"]
            )
            parts = parts + self.kl_loss_coef * divergence
        if self.reads_entropy:
            assert entropy is not None, "a backend gives the entropy to a loss that reads it"
            parts = parts - self.entropy_loss_coef * entropy
        return (ops.where(kept, parts, 0.0) * inputs["weights"]).sum()


def _clip(low: float, high: float) -> Config:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


_LOSSES = {
    "cross_entropy": Loss(
        formulas.cross_entropy, {}, ("target_tokens", "weights"), (), many_targets=True
    ),
    "reinforce": Loss(formulas.reinforce, required=("target_tokens", "advantages")),
    "importance_sampling": Loss(formulas.importance_sampling),
    "ppo": Loss(formulas.ppo, _clip(0.8, 1.2)),
    "dual_clip": Loss(formulas.dual_clip, {**_clip(0.8, 1.2), "clip_ratio_c": 3.0}),
    "sapo": Loss(formulas.sapo, {"tau_pos": 1.0, "tau_neg": 1.05}),
    "dppo": Loss(formulas.dppo, {"delta_low": 0.2, "delta_high": 0.2}),
    "cispo": Loss(formulas.cispo, _clip(0.0, 4.0)),
    "dro": Loss(formulas.dro, {"beta": 0.05}, gates=("weights",)),
    "gspo": Loss(
        formulas.gspo, _clip(1 - 3e-4, 1 + 4e-4), optional=("weights", "sequence_ratio_mask")
    ),
    "ppo_critic": Loss(
        formulas.ppo_critic,
        {"value_clip": 0.2},
        ("target_tokens", "values", "returns"),
        reads="values",
    ),
    "stable_reinforce": Loss(
        formulas.stable_reinforce,
        {"clip_high_threshold": 2.0, "kl_coeff": 0.0},
        notice="stable_reinforce has no published formula. "
        "It runs here as truncated importance-sampled REINFORCE, "
        "which has the same gradient on policy.",
        metrics={"stable_reinforce_is_truncated_importance_sampling:max": 1.0},
    ),
}


def resolve_loss(spec: LossSpec) -> Loss:
    """The named loss with its settings filled in. Raises `UserError` for a name or a value that it cannot honour."""
    if spec.formula is None:
        reject_unknown("loss_fn", [spec.name], _LOSSES)
    loss = _LOSSES[spec.name] if spec.formula is None else _users_loss(spec.name, spec.formula)
    term_keys = _TERM_KEYS if "advantages" in loss.required else ()
    reject_unknown(f"{spec.name} loss_fn_config key", spec.config, [*loss.config, *term_keys])
    config, given = dict(loss.config), dict(spec.config)
    estimator = str(given.pop("kl_estimator_type", loss.kl_estimator_type))
    reject_unknown("kl_estimator_type", [estimator], KL_ESTIMATORS)
    for key, value in given.items():
        if isinstance(value, str) or not value >= 0:
            raise UserError(
                f"loss_fn_config: {key} must be a number that is not negative, not {value!r}"
            )
        if value > limits.FLOAT32_MAX and key != "clip_high_threshold":
            raise UserError(f"loss_fn_config: {key} must be finite in float32, not {value!r}")
        if value == 0 and key in _POSITIVE_KEYS:
            raise UserError(f"loss_fn_config: {key} must be positive")
        config[key] = min(value, limits.FLOAT32_MAX)
    low, high = config.get("clip_low_threshold", 0.0), config.get("clip_high_threshold", 1.0)
    if high <= 0 or low > high:
        raise UserError(
            f"loss_fn_config: clip_high_threshold ({high}) must be positive and at least "
            f"clip_low_threshold ({low}). "
            "They are bounds on the ratio itself, such as 0.8 and 1.2."
        )
    kl, entropy = config.pop("kl_loss_coef", 0.0), config.pop("entropy_loss_coef", 0.0)
    # Without weights, the two terms would count the prompt's positions too.
    needed = ("weights", "reference_logprobs") if kl else ("weights",) if entropy else ()
    return dataclasses.replace(
        loss,
        config=config,
        required=loss.required + needed,
        optional=tuple(name for name in loss.optional if name not in needed),
        kl_loss_coef=kl,
        kl_estimator_type=estimator,
        entropy_loss_coef=entropy,
        gates=("weights",) if loss.gates and (kl or entropy) else loss.gates,
    )


def _users_loss(name: str, formula: Formula) -> Loss:
    """Given no `logprobs`, it sees the model's own, so that its ratio is exactly 1."""

    def checked(ops: Ops, p: Tensor, inputs: Inputs, config: Config) -> Tensor:
        try:
            parts = formula(ops, p, inputs, config)
        except Exception as error:
            raise UserError(f"the loss {name} raised {cause_of(error)}") from error
        if not isinstance(parts, type(p)) or parts.shape != p.shape:
            raise UserError(
                f"the loss {name} must return a tensor with an entry for each position, "
                f"not {parts!r:.80}"
            )
        return parts

    return Loss(
        checked,
        _clip(0.8, 1.2),
        ("target_tokens", "advantages"),
        ("weights", "logprobs"),
        gates=None,
    )
