"""The chat request that a harness may send, given that the run decides how replies are sampled."""

from collections.abc import Callable
from typing import ClassVar, TypeAlias

from pydantic import Field

from tinsmith.chat.messages import FunctionSchema, ToolSchema
from tinsmith.chat.openai.schemas import ChatCompletionRequest
from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.recorder import Recorder

# Takes the name of an option that is accepted but not followed, and the reason.
WarnIgnored: TypeAlias = Callable[[str, str], None]


class _HarnessFunction(FunctionSchema):
    """A function that may be `strict`, which agent libraries set on every tool unasked."""

    unsupported_options = {}  # noqa: RUF012

    strict: bool = Field(False, exclude=True)


class _HarnessTool(ToolSchema):
    function: _HarnessFunction


class HarnessRequest(ChatCompletionRequest):
    """The body of a chat request to the recording proxy."""

    unsupported_options: ClassVar = {
        **ChatCompletionRequest.unsupported_options,
        "top_logprobs": 0,
        "stop_token_ids": [],
        "ignore_eos": False,
    }

    tools: list[_HarnessTool] = Field(default_factory=list)  # type: ignore[assignment]

    def check(self, policy: Recorder, warn_ignored: WarnIgnored) -> None:
        """Raises `UserError` for what the run cannot honour, and warns of what it overrides."""
        if any(message.images for message in self.messages):
            raise UserError("messages: one has an image, and the trainer takes only text")
        self._check_stops(policy)
        self._check_template_variables(policy.prompt_builder)
        for name in ("temperature", "top_p", "top_k", "seed"):
            is_set = name in self.model_fields_set
            if is_set and getattr(self, name) != getattr(policy.params, name):
                reason = "the run's settings govern sampling, so that the attempts at a row differ"
                warn_ignored(name, reason)
        if any(tool.function.strict for tool in self.tools):
            reason = "a call's arguments are as the model wrote them, and may not fit the schema"
            warn_ignored("strict", reason)

    def _check_stops(self, policy: Recorder) -> None:
        """Checks the sampler's limits here, because an error of the sampler's would end the run."""
        all_stops = {
            *policy.params.stop_strings,
            *self.stop,
            *self.call_stops(policy.prompt_builder.template.reply_syntax),
            *policy.prompt_builder.template.stop_tokens,
        }
        has_long_stop = any(len(stop.encode()) > limits.MAX_STOP_BYTES for stop in self.stop)
        if len(all_stops) > limits.MAX_STOPS or has_long_stop:
            raise UserError(
                "stop: together with rollout.stop, "
                f"there must be under {limits.MAX_STOPS} strings, "
                f"of at most {limits.MAX_STOP_BYTES} bytes"
            )

    def _check_template_variables(self, prompt_builder: PromptBuilder) -> None:
        """Checks that the request sets no variable of the template differently from the run."""
        template = prompt_builder.template
        variables = self.template_variables(template.info)
        template.check_variables(variables)
        for name, value in variables.items():
            if name in template.info.source_words and value != prompt_builder.variables.get(name):
                raise UserError(
                    f"the request sets the chat template's {name} to {value!r:.80}, but the run "
                    "does not. Set it in rollout.chat_template_kwargs"
                )
