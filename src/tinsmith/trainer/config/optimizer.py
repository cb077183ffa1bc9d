"""The `[optimizer]` and `[critic]` tables: AdamW, and its learning rate at each step."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from tinsmith.core.settings import Settings
from tinsmith.core.training import AdamParams


class OptimizerSettings(Settings):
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
    """`linear` and `cosine` fall from the peak after warm-up, to reach the floor just after the last step."""
    num_warmup_steps: NonNegativeInt = 0
    """Step `n`, from 1, has `n / num_warmup_steps` of the peak."""
    min_learning_rate: NonNegativeFloat = 0.0
    """The floor."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.depends_on_steps:
            self.reject_ineffective(["min_learning_rate"], 'schedule is "linear" or "cosine"')
        if self.min_learning_rate > self.learning_rate:
            raise ValueError(f"min_learning_rate ({self.min_learning_rate}) is above learning_rate")
        return self

    @property
    def depends_on_steps(self) -> bool:
        """Whether a longer run would have had other rates at the same steps."""
        return self.schedule != "constant"

    def adam(self, step: int, steps: int) -> AdamParams:
        """`step` counts from 0."""
        beta1, beta2 = self.betas
        return AdamParams(
            self._rate(step, steps), beta1, beta2, self.eps, self.weight_decay, self.max_grad_norm
        )

    def _rate(self, step: int, steps: int) -> float:
        # No step is wasted on a rate of zero: warm-up starts above it, and decay reaches the floor after the last step.
        if step < self.num_warmup_steps:
            return self.learning_rate * (step + 1) / self.num_warmup_steps
        if self.schedule == "constant":
            return self.learning_rate
        done = min((step - self.num_warmup_steps) / max(steps - self.num_warmup_steps, 1), 1.0)
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_learning_rate + left * (self.learning_rate - self.min_learning_rate)
