"""The `[algorithm]` table: how rewards become advantages, and advantages a loss."""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tinsmith.core.errors import describe_unknown
from tinsmith.core.settings import Settings, reject_conflicts
from tinsmith.rollout.trajectory import Group, Trajectory
from tinsmith.system.plugins import Plugin
from tinsmith.trainer.algorithms.corrections import CorrectionSettings
from tinsmith.trainer.algorithms.estimators import are_equal

_Fraction = Annotated[float, Field(ge=0, le=1)]
_CUSTOM = "module:name"  # The choice that stands for any function of the user's own.
_CLIP_KEYS = ("eps_clip_low", "eps_clip_high")
_REWARD_SHAPING_KEYS = ("zero_reward_on_non_stop", "overlong_buffer_len", "use_kl_in_reward")

# For each choice of these two settings, the keys that it reads. Keys that every choice reads are
# not listed.
_KEYS_BY_CHOICE: Mapping[str, Mapping[str, Collection[str]]] = {
    "advantage_estimator": {
        "grpo": (*_REWARD_SHAPING_KEYS, "advantage_batch_normalize", "grpo_norm_by_std"),
        "rloo": (*_REWARD_SHAPING_KEYS, "advantage_batch_normalize"),
        "maxrl": (*_REWARD_SHAPING_KEYS, "advantage_batch_normalize"),
        "reinforce++": (*_REWARD_SHAPING_KEYS, "gamma"),
        "gae": (*_REWARD_SHAPING_KEYS, "gamma", "lambd", "value_clip"),
        "none": (),
        _CUSTOM: (*_REWARD_SHAPING_KEYS, "advantage_batch_normalize"),
    },
    "policy_loss_type": {
        "regular": _CLIP_KEYS,
        "dual_clip": (*_CLIP_KEYS, "clip_ratio_c"),
        "gspo": _CLIP_KEYS,
        "cispo": ("cispo",),
        "sapo": ("sapo",),
        "dppo": ("dppo",),
        "importance_sampling": (),
        _CUSTOM: _CLIP_KEYS,
    },
}

_DAPO = (
    'the default "regular" loss with eps_clip_high = 0.28, '
    'dynamic_sampling.type = "filter" and an overlong_buffer_len'
)
_DR_GRPO = (
    'the defaults with grpo_norm_by_std = false and loss_reduction = "seq_mean_token_sum_norm"'
)

# For each key, the names from SkyRL, verl, TRL and the Tinker API that are not choices here, each
# with the nearest settings that are.
_NEAREST_CHOICES = {
    "policy_loss_type": {
        "ppo": '"regular", which is the same loss',
        "vanilla": '"dual_clip", which is the same loss',
        "grpo": '"regular" with loss_reduction = "sequence_mean"',
        "bnpo": '"regular", with the default loss_reduction',
        "dapo": _DAPO,
        "dr_grpo": _DR_GRPO,
        "clip_cov": '"regular" with use_entropy_loss or a larger eps_clip_high, '
        "which also keep the entropy up",
        "kl_cov": '"regular" with use_entropy_loss or use_kl_loss, which also keep the entropy up',
        "rollout_is": '"importance_sampling" with off_policy_correction\'s token '
        "tis_ratio_type and token mask",
        "cross_entropy": 'method = "sft"',
    },
    "advantage_estimator": {
        "dapo": _DAPO,
        "dr_grpo": _DR_GRPO,
        "ppo": '"gae"',
        **{
            loss: f'the default "grpo" with policy_loss_type = "{loss}"'
            for loss in ("gspo", "cispo", "sapo", "dppo")
        },
    },
    "loss_reduction": {
        "token_mean_legacy": '"token_mean", which does not depend on the size of a micro-batch'
    },
    "type": {"replace": '"filter"'},
}


def _reject_foreign_name(value: Any, info: ValidationInfo) -> Any:
    """Validates a choice, and answers another library's name with the nearest settings here."""
    if isinstance(value, str):
        nearest = _NEAREST_CHOICES[str(info.field_name)].get(value.lower())
        if nearest:
            raise ValueError(f"{value!r} is not offered. The nearest is {nearest}")
    return value


def _choice_name(plugin: Plugin) -> str:
    """Returns a built-in's name, or `_CUSTOM` for the user's own function."""
    return plugin if isinstance(plugin, str) and ":" not in plugin else _CUSTOM


class CispoSettings(Settings):
    """The `[algorithm.cispo]` table."""

    cispo_eps_clip_low: _Fraction = 1.0
    """For `cispo`: a token's weight is at least 1 less this."""
    cispo_eps_clip_high: NonNegativeFloat = 4.0
    """For `cispo`: a token's weight is at most 1 plus this."""


class SapoSettings(Settings):
    """The `[algorithm.sapo]` table."""

    tau_pos: PositiveFloat = 1.0
    """For `sapo`: the gate's steepness where the advantage is positive."""
    tau_neg: PositiveFloat = 1.05
    """For `sapo`: the gate's steepness elsewhere."""


class DppoSettings(Settings):
    """The `[algorithm.dppo]` table."""

    delta_low: _Fraction = 0.2
    """For `dppo`: a token with a negative advantage is dropped once its probability has fallen by
    more.
    """
    delta_high: _Fraction = 0.2
    """For `dppo`: a token with a positive advantage is dropped once its probability has risen by
    more.
    """


class DynamicSamplingSettings(Settings):
    """The `[algorithm.dynamic_sampling]` table."""

    type: Literal["filter"] | None = None
    """Drops groups whose rewards are all equal, before any penalty for length or KL, and samples
    others.
    """
    max_sample_batches: PositiveInt = 30
    """The most batches that are sampled to fill one.

    The step then warns, and trains on what it has.
    """

    _reject_foreign_names = field_validator("type", mode="before")(_reject_foreign_name)

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.type is None:
            self.reject_ineffective(["max_sample_batches"], 'type is "filter"')
        return self


class AlgorithmSettings(Settings):
    """The `[algorithm]` table, whose keys have SkyRL's names."""

    advantage_estimator: Plugin = "grpo"
    """`grpo`, `rloo`, `maxrl`, `reinforce++`, `gae`, `none`, or your own as `module:name`."""
    grpo_norm_by_std: bool = True
    """For `grpo`: divides by the group's standard deviation."""
    gamma: _Fraction = 1.0
    """For `reinforce++` and `gae`: the discount for each sampled token."""
    lambd: _Fraction = 1.0
    """For `gae`: 0 trusts the critic's next value, and 1 the rewards alone."""
    value_clip: PositiveFloat = 0.2
    """For `gae`: how far an update may move a value before its loss is clipped."""
    advantage_batch_normalize: bool = False
    """Whitens advantages over the batch's tokens, as `reinforce++` and `gae` always do."""
    distillation_coef: PositiveFloat = 1.0
    """With a teacher: the weight of `log teacher - log sampler` in each token's advantage."""

    policy_loss_type: Plugin = "regular"
    """`regular`, `dual_clip`, `gspo`, `cispo`, `sapo`, `dppo`, `importance_sampling`, or your own
    as `module:name`.
    """
    eps_clip_low: _Fraction = 0.2
    """The ratio is clipped at 1 less this."""
    eps_clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped at 1 plus this."""
    clip_ratio_c: float = Field(3.0, gt=1)
    """For `dual_clip`: the cap on the ratio where the advantage is negative."""
    cispo: CispoSettings = CispoSettings()
    sapo: SapoSettings = SapoSettings()
    dppo: DppoSettings = DppoSettings()
    loss_reduction: Literal[
        "token_mean", "sequence_mean", "seq_mean_token_sum_norm", "prompt_mean"
    ] = "token_mean"
    """What a token's loss is divided by."""
    max_seq_len: PositiveInt | None = None
    """The divisor of `seq_mean_token_sum_norm`. Unset, `rollout.max_tokens`."""

    use_entropy_loss: bool = False
    """Subtracts a bonus for entropy from each token's loss."""
    entropy_loss_coef: PositiveFloat = 0.01
    """The weight of that bonus."""
    use_kl_loss: bool = False
    """Adds the KL to the reference to each token's loss."""
    use_kl_in_reward: bool = False
    """Subtracts that KL from each token's reward instead."""
    kl_loss_coef: PositiveFloat = 0.001
    """The weight of the KL, in either place."""
    kl_estimator_type: Literal["k1", "abs", "k2", "k3"] = "k3"
    """How the KL is estimated from a sampled token."""

    off_policy_correction: CorrectionSettings = CorrectionSettings()
    """Weights and masks for tokens on which the sampler and the trainer differ."""
    policy_mini_batch_size: PositiveInt | None = None
    """The most groups in one update. Unset, all of the batch."""
    update_epochs_per_batch: PositiveInt = 1
    """Passes over each batch."""

    dynamic_sampling: DynamicSamplingSettings = DynamicSamplingSettings()
    zero_reward_on_non_stop: bool = False
    """A trajectory that is cut short earns 0."""
    apply_overlong_filtering: bool = False
    """A trajectory that is cut short counts in its group's baseline, but its tokens are in neither
    the loss nor a count of tokens.
    """
    overlong_buffer_len: NonNegativeInt = 0
    """A penalty rises linearly over this many tokens before `max_tokens`, for a trajectory's
    longest turn.
    """
    overlong_buffer_penalty_factor: PositiveFloat = 1.0
    """That penalty at `max_tokens`."""

    _reject_foreign_names = field_validator(
        "advantage_estimator", "policy_loss_type", "loss_reduction", mode="before"
    )(_reject_foreign_name)

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        reject_conflicts(self._conflicts())
        return self

    def _conflicts(self) -> Iterator[str]:
        """Yields a message for each key that is unknown, has no effect, or contradicts another."""
        for setting in _KEYS_BY_CHOICE:
            yield from self._choice_conflicts(setting)
        if self.use_kl_loss and self.use_kl_in_reward:
            yield "use_kl_loss and use_kl_in_reward would count the KL twice: choose one"
        if not self.needs_reference:
            yield from self.ineffective_keys(
                ["kl_loss_coef", "kl_estimator_type"], "use_kl_loss or use_kl_in_reward is true"
            )
        if not self.use_entropy_loss:
            yield from self.ineffective_keys(["entropy_loss_coef"], "use_entropy_loss is true")
        if self.loss_reduction != "seq_mean_token_sum_norm":
            yield from self.ineffective_keys(
                ["max_seq_len"], 'loss_reduction is "seq_mean_token_sum_norm"'
            )
        if not self.overlong_buffer_len:
            yield from self.ineffective_keys(
                ["overlong_buffer_penalty_factor"], "overlong_buffer_len is set"
            )

    def _choice_conflicts(self, setting: str) -> Iterator[str]:
        """Yields the conflicts of one setting in `_KEYS_BY_CHOICE`.

        Either its choice is unknown, or keys are set that only its other choices read.
        """
        keys_by_choice = _KEYS_BY_CHOICE[setting]
        choice = _choice_name(getattr(self, setting))
        if choice not in keys_by_choice:
            yield describe_unknown(setting, choice, keys_by_choice)
            return
        for key in type(self).model_fields:
            readers = [f'"{name}"' for name, keys in keys_by_choice.items() if key in keys]
            if readers and key not in keys_by_choice[choice]:
                yield from self.ineffective_keys([key], f"{setting} is {' or '.join(readers)}")

    @property
    def needs_critic(self) -> bool:
        return self.advantage_estimator == "gae"

    @property
    def needs_reference(self) -> bool:
        return self.use_kl_loss or self.use_kl_in_reward

    @property
    def needs_teacher(self) -> bool:
        """Whether these settings require a teacher. With any others, a teacher is optional."""
        return self.advantage_estimator == "none" or self.distillation_coef != 1

    @property
    def has_custom_estimator(self) -> bool:
        return _choice_name(self.advantage_estimator) == _CUSTOM

    @property
    def has_custom_loss(self) -> bool:
        return _choice_name(self.policy_loss_type) == _CUSTOM

    def keeps_group(self, group: Group) -> bool:
        """Returns whether dynamic sampling keeps the group, as it does if the rewards differ.

        The penalties for length and KL do not count.
        """
        if self.dynamic_sampling.type is None:
            return True
        rewards = [
            0.0 if self.forfeits_reward(trajectory) else trajectory.reward
            for trajectory in group.trajectories
        ]
        return not are_equal(np.array(rewards))

    def trains_on(self, trajectory: Trajectory) -> bool:
        """Returns whether the trajectory's tokens are in the loss, after overlong filtering."""
        return not (self.apply_overlong_filtering and trajectory.truncated)

    def forfeits_reward(self, trajectory: Trajectory) -> bool:
        """Returns whether the environment's reward counts as zero, because it was cut short."""
        return self.zero_reward_on_non_stop and trajectory.truncated
