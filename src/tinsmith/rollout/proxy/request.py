"""What a harness may ask of the model, given that the run decides how it is sampled."""

from collections.abc import Callable
from typing import ClassVar

from pydantic import Field

from tinsmith.chat.messages import Function, ToolSchema
from tinsmith.chat.openai.schemas import ChatCompletionRequest
from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.rollout.recorder import Recorder


class _Function(Function):
    neutral = {}  # noqa: RUF012

    strict: bool = Field(False, exclude=True)  # agent libraries set it on every tool, unasked


class _Tool(ToolSchema):
    function: _Function


class HarnessBody(ChatCompletionRequest):
    neutral: ClassVar = {
        **ChatCompletionRequest.neutral,
        "top_logprobs": 0,
        "stop_token_ids": [],
        "ignore_eos": False,
    }

    tools: list[_Tool] = Field(default_factory=list)  # type: ignore[assignment]

    def check(self, policy: Recorder, overrule: Callable[[str, str], None]) -> None:
        """`overrule` is told of each option that is accepted but not followed, and why."""
        if any(message.images for message in self.messages):
            raise UserError("messages: one has an image, and the trainer takes only text")
        stops = {
            *policy.params.stop_strings,
            *self.stop,
            *self.call_stops,
            *policy.prompt_builder.template.stop_tokens,
        }
        if len(stops) > limits.MAX_STOPS or any(
            len(stop.encode()) > limits.MAX_STOP_BYTES for stop in self.stop
        ):
            most = f"under {limits.MAX_STOPS} strings, of at most {limits.MAX_STOP_BYTES} bytes"
            raise UserError(f"stop: together with rollout.stop, there must be {most}")
        template = policy.prompt_builder.template
        variables = self.template_variables(template.info)
        template.check([], [], variables)
        for name, value in variables.items():
            if name in template.info.words and value != policy.prompt_builder.variables.get(name):
                raise UserError(
                    f"the request sets the chat template's {name} to {value!r:.80}, "
                    "but the run does not. "
                    "Set it in rollout.chat_template_kwargs"
                )
        for name in ("temperature", "top_p", "top_k", "seed"):
            if name in self.model_fields_set and getattr(self, name) != getattr(
                policy.params, name
            ):
                overrule(
                    name, "the run's settings govern sampling, so that the attempts at a row differ"
                )
        if any(tool.function.strict for tool in self.tools):
            overrule(
                "strict",
                "a call's arguments are as the model wrote them, and may not fit the schema",
            )
