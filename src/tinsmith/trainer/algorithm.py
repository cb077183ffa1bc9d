"""The `[algorithm]` table: how rewards become advantages, and advantages a loss."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tinsmith.core.errors import UserError, refuse_unknown
from tinsmith.core.plugins import Plugin
from tinsmith.core.settings import Settings
from tinsmith.rollout.trajectory import Group, Trajectory
from tinsmith.trainer.corrections import CorrectionSettings
from tinsmith.trainer.estimators import are_equal

_Fraction = Annotated[float, Field(ge=0, le=1)]
_OWN = "module:name"
_CLIP = ("eps_clip_low", "eps_clip_high")
_SHAPING = ("zero_reward_on_non_stop", "overlong_buffer_len", "use_kl_in_reward")

# For each choice, the keys that it reads among those that some other choice does not.
_READ_BY: Mapping[str, Mapping[str, Collection[str]]] = {
    "advantage_estimator": {
        "grpo": (*_SHAPING, "advantage_batch_normalize", "grpo_norm_by_std"),
        "rloo": (*_SHAPING, "advantage_batch_normalize"),
        "maxrl": (*_SHAPING, "advantage_batch_normalize"),
        "reinforce++": (*_SHAPING, "gamma"),
        "gae": (*_SHAPING, "gamma", "lambd", "value_clip"),
        "none": (),
        _OWN: (*_SHAPING, "advantage_batch_normalize"),
    },
    "policy_loss_type": {
        "regular": _CLIP,
        "dual_clip": (*_CLIP, "clip_ratio_c"),
        "gspo": _CLIP,
        "cispo": ("cispo",),
        "sapo": ("sapo",),
        "dppo": ("dppo",),
        "importance_sampling": (),
        _OWN: _CLIP,
    },
}

# Names from SkyRL and from the wire that are not choices here, each with the nearest that is.
_INSTEAD = {
    "ppo": '"regular", which is the same loss',
    "clip_cov": '"regular" with use_entropy_loss or a larger eps_clip_high, which also keep the entropy up',
    "kl_cov": '"regular" with use_entropy_loss or use_kl_loss, which also keep the entropy up',
    "rollout_is": '"importance_sampling" with off_policy_correction\'s token tis_ratio_type and token mask',
    "cross_entropy": 'method = "sft"',
    "token_mean_legacy": '"token_mean", which does not depend on the size of a micro-batch',
    "replace": '"filter"',
}


def _refuse_retired(given: Any) -> Any:
    if isinstance(given, str) and given in _INSTEAD:
        raise ValueError(f"{given!r} is not offered. The nearest is {_INSTEAD[given]}")
    return given


def _choice(plugin: Plugin) -> str:
    return plugin if isinstance(plugin, str) and ":" not in plugin else _OWN


class CispoSettings(Settings):
    cispo_eps_clip_low: _Fraction = 1.0
    cispo_eps_clip_high: NonNegativeFloat = 4.0


class SapoSettings(Settings):
    tau_pos: PositiveFloat = 1.0
    tau_neg: PositiveFloat = 1.05


class DppoSettings(Settings):
    delta_low: _Fraction = 0.2
    delta_high: _Fraction = 0.2


class DynamicSamplingSettings(Settings):
    type: Literal["filter"] | None = None
    max_sample_batches: PositiveInt = 30

    _offered = field_validator("type", mode="before")(_refuse_retired)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type is None:
            self.refuse_idle(["max_sample_batches"], 'type is "filter"')
        return self


class AlgorithmSettings(Settings):
    advantage_estimator: Plugin = "grpo"
    grpo_norm_by_std: bool = True
    gamma: _Fraction = 1.0
    lambd: _Fraction = 1.0
    value_clip: PositiveFloat = 0.2
    advantage_batch_normalize: bool = False
    distillation_coef: PositiveFloat = 1.0

    policy_loss_type: Plugin = "regular"
    eps_clip_low: _Fraction = 0.2
    eps_clip_high: NonNegativeFloat = 0.2
    clip_ratio_c: float = Field(3.0, gt=1)
    cispo: CispoSettings = CispoSettings()
    sapo: SapoSettings = SapoSettings()
    dppo: DppoSettings = DppoSettings()
    loss_reduction: Literal["token_mean", "sequence_mean", "seq_mean_token_sum_norm", "prompt_mean"] = "token_mean"
    max_seq_len: PositiveInt | None = None

    use_entropy_loss: bool = False
    entropy_loss_coef: PositiveFloat = 0.01
    use_kl_loss: bool = False
    use_kl_in_reward: bool = False
    kl_loss_coef: PositiveFloat = 0.001
    kl_estimator_type: Literal["k1", "abs", "k2", "k3"] = "k3"

    off_policy_correction: CorrectionSettings = CorrectionSettings()
    policy_mini_batch_size: PositiveInt | None = None  # in groups
    update_epochs_per_batch: PositiveInt = 1

    dynamic_sampling: DynamicSamplingSettings = DynamicSamplingSettings()
    zero_reward_on_non_stop: bool = False
    apply_overlong_filtering: bool = False
    overlong_buffer_len: NonNegativeInt = 0
    overlong_buffer_penalty_factor: PositiveFloat = 1.0

    _offered = field_validator("policy_loss_type", "loss_reduction", mode="before")(_refuse_retired)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, choices in _READ_BY.items():
            chosen = _choice(getattr(self, key))
            try:
                refuse_unknown(key, [chosen], choices)
            except UserError as error:
                raise ValueError(str(error)) from None
            for idle in (each for each in type(self).model_fields if each not in choices[chosen]):
                if readers := [f'"{name}"' for name, keys in choices.items() if idle in keys]:
                    self.refuse_idle([idle], f"{key} is {' or '.join(readers)}")
        if self.use_kl_loss and self.use_kl_in_reward:
            raise ValueError("use_kl_loss and use_kl_in_reward would count the KL twice: choose one")
        if not self.needs_reference:
            self.refuse_idle(["kl_loss_coef", "kl_estimator_type"], "use_kl_loss or use_kl_in_reward is true")
        if not self.use_entropy_loss:
            self.refuse_idle(["entropy_loss_coef"], "use_entropy_loss is true")
        if self.loss_reduction != "seq_mean_token_sum_norm":
            self.refuse_idle(["max_seq_len"], 'loss_reduction is "seq_mean_token_sum_norm"')
        if not self.overlong_buffer_len:
            self.refuse_idle(["overlong_buffer_penalty_factor"], "overlong_buffer_len is set")
        return self

    @property
    def needs_critic(self) -> bool:
        return self.advantage_estimator == "gae"

    @property
    def needs_reference(self) -> bool:
        return self.use_kl_loss or self.use_kl_in_reward

    @property
    def needs_teacher(self) -> bool:
        """Whether these settings mean nothing without one. Any others may have one too."""
        return self.advantage_estimator == "none" or self.distillation_coef != 1

    @property
    def own_estimator(self) -> bool:
        return _choice(self.advantage_estimator) == _OWN

    @property
    def own_loss(self) -> bool:
        return _choice(self.policy_loss_type) == _OWN

    def keeps(self, group: Group) -> bool:
        """Dynamic sampling keeps a group whose rewards differ. The penalties for length and KL do not count."""
        if self.dynamic_sampling.type is None:
            return True
        return not are_equal(np.array([0.0 if self.forfeits(each) else each.reward for each in group.trajectories]))

    def trains_on(self, trajectory: Trajectory) -> bool:
        return not (self.apply_overlong_filtering and trajectory.truncated)

    def forfeits(self, trajectory: Trajectory) -> bool:
        """Whether what the environment paid counts as zero."""
        return self.zero_reward_on_non_stop and trajectory.truncated
