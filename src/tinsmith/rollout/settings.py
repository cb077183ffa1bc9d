"""The `[rollout]` table of a run's config."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams
from tinsmith.core.settings import Settings


class RolloutSettings(Settings):
    """How attempts are sampled, and how many run at once."""

    n_samples_per_prompt: int = Field(8, ge=1, le=limits.MAX_SAMPLES)
    """Attempts in a group."""
    max_tokens: int = Field(1024, ge=1)
    """The most tokens in one turn."""
    max_context: int | None = Field(None, ge=2)
    """The most tokens in a turn together with all that it sees. Unset, the model's context."""
    temperature: float = Field(1.0, ge=0, le=limits.FLOAT32_MAX)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Samples from the likeliest tokens whose probabilities add up to this."""
    top_k: int = -1
    """Samples from this many of the likeliest tokens. -1 keeps every token."""
    # The other half of the sampler's limit is left for the environment's stop strings.
    stop: list[str] = Field(default_factory=list, max_length=limits.MAX_STOPS // 2)
    """Strings that end a turn, besides the environment's own."""
    timeout: float = Field(600.0, gt=0)
    """Seconds that an attempt may spend outside the model."""
    concurrency: int = Field(256, ge=1)
    """Attempts that are between their first turn and their grading at once."""
    setup_concurrency: int | None = Field(None, ge=1)
    """Attempts that are being set up at once. Unset, `concurrency`."""
    grading_concurrency: int | None = Field(None, ge=1)
    """Attempts that are being graded at once. Unset, `concurrency`."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The template's variables, such as `{ enable_thinking = false }`.

    One that it lacks is refused.
    """

    @field_validator("top_k")
    @classmethod
    def _check_top_k(cls, top_k: int) -> int:
        if top_k < 1 and top_k != -1:
            raise ValueError(f"should be positive, or -1 to keep every token, not {top_k}")
        return top_k

    @field_validator("stop")
    @classmethod
    def _check_stop_sizes(cls, stop: list[str]) -> list[str]:
        sizes = [len(string.encode(errors="replace")) for string in stop]
        if not all(1 <= size <= limits.MAX_STOP_BYTES for size in sizes):
            raise ValueError(f"each string should have 1 to {limits.MAX_STOP_BYTES} bytes")
        return stop

    @model_validator(mode="after")
    def _reject_filters_if_greedy(self) -> Self:
        if self.temperature == 0:
            self.reject_ineffective(["top_p", "top_k"], "temperature is above 0")
        return self

    def context(self, context_length: int) -> int:
        """Returns the most tokens in a prompt and its reply, for a model with this context."""
        if self.max_context and self.max_context > context_length:
            raise UserError(
                f"rollout.max_context is {self.max_context}, "
                f"but the context has {context_length} tokens"
            )
        return self.max_context or context_length

    def longest_prompt(self, context_length: int) -> int:
        """Returns the most tokens in a row's prompt.

        The context must also fit a reply of `max_tokens`, or of half the context if that is less.
        """
        context = self.context(context_length)
        return context - min(self.max_tokens, context // 2)

    @property
    def sampling(self) -> SamplingParams:
        """The sampling parameters that every turn starts from."""
        return SamplingParams(
            self.max_tokens, self.temperature, self.top_k, self.top_p, stop_strings=tuple(self.stop)
        )
