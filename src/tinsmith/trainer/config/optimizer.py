"""The `[optimizer]` and `[critic]` tables: AdamW, and its learning rate at each step."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from tinsmith.core.settings import Settings
from tinsmith.core.training import AdamParams


class OptimizerSettings(Settings):
    """The `[optimizer]` table for the policy, or the `[critic]` table for the critic."""

    learning_rate: NonNegativeFloat = 1e-4
    """The peak. The default is for LoRA; lower it for full fine-tuning."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        [0.9, 0.95], min_length=2, max_length=2
    )
    """The decay of the first moment and of the second."""
    eps: float = Field(1e-8, ge=1e-20)
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled from the gradient, as in AdamW."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is scaled down to this norm. 0 turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` fall from the peak after warm-up, to reach the floor just after the
    last step.
    """
    num_warmup_steps: NonNegativeInt = 0
    """Step `n`, from 1, has `n / num_warmup_steps` of the peak."""
    min_learning_rate: NonNegativeFloat = 0.0
    """The floor."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.depends_on_steps:
            self.reject_ineffective(["min_learning_rate"], 'schedule is "linear" or "cosine"')
        if self.min_learning_rate > self.learning_rate:
            raise ValueError(f"min_learning_rate ({self.min_learning_rate}) is above learning_rate")
        return self

    @property
    def depends_on_steps(self) -> bool:
        """Whether a longer run would have had other learning rates at the same steps."""
        return self.schedule != "constant"

    def adam(self, step: int, steps: int) -> AdamParams:
        """Returns the parameters for one step of a run of `steps`. `step` counts from 0."""
        beta1, beta2 = self.betas
        return AdamParams(
            learning_rate=self._learning_rate_at(step, steps),
            beta1=beta1,
            beta2=beta2,
            eps=self.eps,
            weight_decay=self.weight_decay,
            grad_clip_norm=self.max_grad_norm,
        )

    def _learning_rate_at(self, step: int, steps: int) -> float:
        # No step is wasted on a rate of zero: warm-up starts above it, and decay reaches the floor
        # only after the last step.
        if step < self.num_warmup_steps:
            return self.learning_rate * (step + 1) / self.num_warmup_steps
        if self.schedule == "constant":
            return self.learning_rate
        decay_steps = max(steps - self.num_warmup_steps, 1)
        progress = min((step - self.num_warmup_steps) / decay_steps, 1.0)
        if self.schedule == "linear":
            scale = 1 - progress
        else:
            scale = (1 + math.cos(math.pi * progress)) / 2
        return self.min_learning_rate + scale * (self.learning_rate - self.min_learning_rate)
