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

# Every loss that takes advantages also takes these keys, which add a KL and an entropy term.
_REGULARIZER_KEYS = ("kl_loss_coef", "kl_estimator_type", "entropy_loss_coef")
_POSITIVE_KEYS = ("clip_ratio_c", "tau_pos", "tau_neg")


@dataclass(frozen=True)
class Loss:
    """A loss formula with its settings, and what it needs from the data and the model."""

    formula: Formula
    config: Config = field(default_factory=dict)
    required: tuple[str, ...] = ("target_tokens", "logprobs", "advantages")
    """The keys that every datum's inputs must have."""
    optional: tuple[str, ...] = ("weights",)
    """The further keys that a datum's inputs may have."""
    reads: Literal["logprobs", "values"] = "logprobs"
    """The model's output that the formula is a function of."""
    many_targets: bool = False
    """Whether the inputs may be [tokens, targets], with several targets at each position."""
    notice: str | None = None
    """A line to log when the loss is first used."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Constant metrics, which are added to every result."""
    kl_loss_coef: float = 0.0
    kl_estimator_type: str = "k3"
    entropy_loss_coef: float = 0.0
    masking_inputs: tuple[str, ...] | None = ("weights", "advantages")
    """A position has no gradient where one of these inputs is zero. None if that is not known."""

    @property
    def reads_entropy(self) -> bool:
        return self.entropy_loss_coef != 0

    @property
    def reads_only_logprobs(self) -> bool:
        """Whether a client could compute this loss from any Tinker server's `forward` result."""
        return self.reads == "logprobs" and not self.reads_entropy

    def gradient_mask(self, data: Sequence[Datum]) -> Array | None:
        """Returns which targets may get a gradient, for all the data concatenated.

        Returns None for a user's formula, where the inputs alone cannot tell.
        """
        if self.masking_inputs is None:
            return None
        masks = []
        for datum in data:
            mask = np.ones(datum.inputs["target_tokens"].size, bool)
            for name in datum.inputs.keys() & self.masking_inputs:
                mask &= datum.inputs[name].ravel() != 0
            masks.append(mask)
        return np.concatenate(masks)

    def __call__(
        self, ops: Ops, output: Tensor, inputs: Inputs, entropy: Tensor | None = None
    ) -> Tensor:
        """Returns one sequence's loss: the sum over its positions, each scaled by `weights`.

        `output` is the model's output that `reads` names.
        """
        if "logprobs" in self.optional:
            inputs = {"logprobs": ops.stop_gradient(output), **inputs}
        if "weights" not in inputs:
            return self.formula(ops, output, inputs, self.config).sum()
        is_trained = inputs["weights"] != 0
        if "advantages" in inputs:
            inputs = {**inputs, "advantages": ops.where(is_trained, inputs["advantages"], 0.0)}
        token_losses = self.formula(ops, output, inputs, self.config)
        if self.kl_loss_coef:
            estimate_kl = KL_ESTIMATORS[self.kl_estimator_type]
            kl = estimate_kl(ops, output - inputs["reference_logprobs"])
            token_losses = token_losses + self.kl_loss_coef * kl
        if self.reads_entropy:
            assert entropy is not None, "a backend gives the entropy to a loss that reads it"
            token_losses = token_losses - self.entropy_loss_coef * entropy
        return (ops.where(is_trained, token_losses, 0.0) * inputs["weights"]).sum()


def _clip_bounds(low: float, high: float) -> Config:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


_LOSSES = {
    "cross_entropy": Loss(
        formulas.cross_entropy,
        required=("target_tokens", "weights"),
        optional=(),
        many_targets=True,
    ),
    "reinforce": Loss(formulas.reinforce, required=("target_tokens", "advantages")),
    "importance_sampling": Loss(formulas.importance_sampling),
    "ppo": Loss(formulas.ppo, _clip_bounds(0.8, 1.2)),
    "dual_clip": Loss(formulas.dual_clip, {**_clip_bounds(0.8, 1.2), "clip_ratio_c": 3.0}),
    "sapo": Loss(formulas.sapo, {"tau_pos": 1.0, "tau_neg": 1.05}),
    "dppo": Loss(formulas.dppo, {"delta_low": 0.2, "delta_high": 0.2}),
    "cispo": Loss(formulas.cispo, _clip_bounds(0.0, 4.0)),
    "dro": Loss(formulas.dro, {"beta": 0.05}, masking_inputs=("weights",)),
    "gspo": Loss(
        formulas.gspo, _clip_bounds(1 - 3e-4, 1 + 4e-4), optional=("weights", "sequence_ratio_mask")
    ),
    "ppo_critic": Loss(
        formulas.ppo_critic,
        {"value_clip": 0.2},
        required=("target_tokens", "values", "returns"),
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
    """Returns the loss that `spec` names, with its settings filled in.

    Raises `UserError` for an unknown name or key, or a value that the loss cannot honour.
    """
    if spec.formula is None:
        reject_unknown("loss_fn", [spec.name], _LOSSES)
        loss = _LOSSES[spec.name]
    else:
        loss = _custom_loss(spec.name, spec.formula)
    regularizer_keys = _REGULARIZER_KEYS if "advantages" in loss.required else ()
    known_keys = [*loss.config, *regularizer_keys]
    reject_unknown(f"{spec.name} loss_fn_config key", spec.config, known_keys)

    overrides = dict(spec.config)
    kl_estimator = str(overrides.pop("kl_estimator_type", loss.kl_estimator_type))
    reject_unknown("kl_estimator_type", [kl_estimator], KL_ESTIMATORS)
    config = dict(loss.config)
    for key, value in overrides.items():
        config[key] = _checked_setting(key, value)
    _check_clip_bounds(config)
    kl_coef = config.pop("kl_loss_coef", 0.0)
    entropy_coef = config.pop("entropy_loss_coef", 0.0)

    extra_inputs: tuple[str, ...] = ()
    masking_inputs = loss.masking_inputs
    if kl_coef or entropy_coef:
        # Without weights, these terms would count the prompt's positions too.
        extra_inputs = ("weights", "reference_logprobs") if kl_coef else ("weights",)
        if masking_inputs:
            masking_inputs = ("weights",)
    return dataclasses.replace(
        loss,
        config=config,
        required=loss.required + extra_inputs,
        optional=tuple(name for name in loss.optional if name not in extra_inputs),
        kl_loss_coef=kl_coef,
        kl_estimator_type=kl_estimator,
        entropy_loss_coef=entropy_coef,
        masking_inputs=masking_inputs,
    )


def _checked_setting(key: str, value: float | str) -> float:
    """Returns a numeric setting, limited to what float32 holds, or raises `UserError`."""
    if isinstance(value, str) or not value >= 0:
        raise UserError(
            f"loss_fn_config: {key} must be a number that is not negative, not {value!r}"
        )
    if value > limits.FLOAT32_MAX and key != "clip_high_threshold":
        raise UserError(f"loss_fn_config: {key} must be finite in float32, not {value!r}")
    if value == 0 and key in _POSITIVE_KEYS:
        raise UserError(f"loss_fn_config: {key} must be positive")
    return min(value, limits.FLOAT32_MAX)


def _check_clip_bounds(config: Config) -> None:
    low = config.get("clip_low_threshold", 0.0)
    high = config.get("clip_high_threshold", 1.0)
    if high <= 0 or low > high:
        raise UserError(
            f"loss_fn_config: clip_high_threshold ({high}) must be positive and at least "
            f"clip_low_threshold ({low}). "
            "They are bounds on the ratio itself, such as 0.8 and 1.2."
        )


def _custom_loss(name: str, formula: Formula) -> Loss:
    """Wraps a user's formula, so that its faults become a `UserError` that names it.

    If a datum has no `logprobs` input, the formula gets the model's own, so its ratio is exactly 1.
    """

    def checked_formula(ops: Ops, logprobs: Tensor, inputs: Inputs, config: Config) -> Tensor:
        try:
            token_losses = formula(ops, logprobs, inputs, config)
        except Exception as error:
            raise UserError(f"the loss {name} raised {cause_of(error)}") from error
        # Under NumPy's autograd, a constant and a traced array have different types.
        tensor_types = (type(logprobs), type(inputs["advantages"]))
        if not isinstance(token_losses, tensor_types) or token_losses.shape != logprobs.shape:
            raise UserError(
                f"the loss {name} must return a tensor with an entry for each position, "
                f"not {token_losses!r:.80}"
            )
        return token_losses

    return Loss(
        checked_formula,
        _clip_bounds(0.8, 1.2),
        required=("target_tokens", "advantages"),
        optional=("weights", "logprobs"),
        masking_inputs=None,
    )
