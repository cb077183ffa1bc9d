"""The request bodies of OpenAI's chat completions and text completions."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tinsmith.chat.introspection.reply_syntax import ReplySyntax
from tinsmith.chat.introspection.template_info import TemplateInfo
from tinsmith.chat.messages import Message, OpenAIBaseModel, ToolSchema
from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams

# This is OpenAI's own limit. Each entry is an object in the response, where the Tinker API has one
# array for all of them.
_MAX_TOP_LOGPROBS = 20
# The most messages, content parts, tool calls and tools in a chat. Each takes about 1 KB of memory.
_MAX_CHAT_ITEMS = 2**16

_StopString = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_BYTES)]


class StreamOptions(OpenAIBaseModel):
    """A request's `stream_options`."""

    unsupported_options: ClassVar = {"include_obfuscation": False, "continuous_usage_stats": False}

    include_usage: bool = False


def _string_to_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class OpenAIRequest(OpenAIBaseModel):
    """The fields that chat completions and text completions share."""

    ignored_fields = frozenset(
        {
            "user",
            "safety_identifier",
            "metadata",
            "prompt_cache_key",
            "prompt_cache_retention",
            "service_tier",
        }
    )
    unsupported_options: ClassVar = {
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "repetition_penalty": 1,
        "min_p": 0,
        "min_tokens": 0,
        "logit_bias": {},
        "store": False,
        "skip_special_tokens": False,
        "include_stop_str_in_output": False,
    }

    # The `object` field of a full response, and of a streamed chunk.
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    model: str
    n: int = Field(1, ge=1, le=limits.MAX_SAMPLES)
    temperature: float = 1.0
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = -1
    seed: int | None = None
    stop: Annotated[list[_StopString], BeforeValidator(_string_to_list)] = Field(
        default_factory=list, max_length=limits.MAX_STOPS
    )
    stop_token_ids: list[int] = Field(default_factory=list)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    def sampling_params(self, max_tokens: int | None) -> SamplingParams:
        """Returns the request's sampling options in the sampler's terms."""
        top_k = self.top_k or -1
        if self.top_p == 0:
            top_k = 1  # The smallest nucleus is the likeliest token.
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=top_k,
            top_p=self.top_p or 1,
            seed=self.seed,
            stop_strings=tuple(self.stop),
            stop_tokens=tuple(self.stop_token_ids),
            stop_at_eos=not self.ignore_eos,
        )


class ChosenFunction(OpenAIBaseModel):
    """The function that a `tool_choice` names."""

    name: str = Field(min_length=1)


class ToolChoice(OpenAIBaseModel):
    """A request's `tool_choice`, always in its object form."""

    type: Literal["none", "auto", "required", "function"]
    function: ChosenFunction | None = None

    @model_validator(mode="after")
    def _check_function(self) -> Self:
        if (self.type == "function") != (self.function is not None):
            raise ValueError('name a tool as {"type": "function", "function": {"name": NAME}}')
        return self


def _get_list(data: Any, key: str) -> list[Any]:
    """Returns a list from JSON that has not been validated yet, or [] if there is none."""
    value = data.get(key) if isinstance(data, dict) else None
    return value if isinstance(value, list) else []


class ChatCompletionRequest(OpenAIRequest):
    """The body of `POST /v1/chat/completions`."""

    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    unsupported_options: ClassVar = {
        **OpenAIRequest.unsupported_options,
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
        "function_call": "none",
        "echo": False,
        "add_generation_prompt": True,
        "continue_final_message": False,
    }

    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MAX_TOP_LOGPROBS)
    tools: list[ToolSchema] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _refuse_too_many_items(cls, data: Any) -> Any:
        messages = _get_list(data, "messages")
        num_items = len(messages) + len(_get_list(data, "tools"))
        for message in messages:
            num_items += len(_get_list(message, "content")) + len(_get_list(message, "tool_calls"))
        if num_items > _MAX_CHAT_ITEMS:
            raise ValueError(
                f"the request has over {_MAX_CHAT_ITEMS} messages, parts, tool calls and tools"
            )
        return data

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _string_to_object(cls, tool_choice: Any) -> Any:
        return {"type": tool_choice} if isinstance(tool_choice, str) else tool_choice

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ: give one of them")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def offered_tools(self) -> list[ToolSchema]:
        """The tools that the model is shown."""
        return [] if self.tool_choice.type == "none" else self.tools

    @property
    def must_call(self) -> bool | str:
        """The name of the tool that the reply must call, True for any tool, or else False."""
        if self.tool_choice.function:
            return self.tool_choice.function.name
        return self.tool_choice.type == "required"

    @property
    def wants_one_call(self) -> bool:
        """Whether the reply ends with its first call."""
        is_limited = bool(self.tool_choice.function) or not self.parallel_tool_calls
        return bool(self.offered_tools) and is_limited

    def call_stops(self, syntax: ReplySyntax) -> tuple[str, ...]:
        """Returns the stop string that ends the reply after its first call, if that is wanted."""
        end = syntax.call_markup.end
        return (end,) if end and self.wants_one_call else ()

    def template_variables(self, info: TemplateInfo) -> dict[str, Any]:
        """Returns `chat_template_kwargs`, with `reasoning_effort` in the template's own terms."""
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        if "reasoning_effort" in info.source_words:
            return {"reasoning_effort": self.reasoning_effort} | self.chat_template_kwargs
        if self.reasoning_effort == "none":
            return {"enable_thinking": False} | self.chat_template_kwargs
        raise UserError(
            'reasoning_effort: this model\'s chat template has no levels, so only "none" is offered'
        )


def _is_one_prompt(value: Any) -> bool:
    """Returns whether a value is a string, or a list of token ids that fit in 64 bits."""
    if isinstance(value, list):
        return all(type(token) is int and abs(token) < 2**63 for token in value)
    return isinstance(value, str)


class CompletionRequest(OpenAIRequest):
    """The body of `POST /v1/completions`. Once parsed, `prompt` is always a batch of prompts."""

    response_object = "text_completion"
    chunk_object = "text_completion"
    unsupported_options: ClassVar = {
        **OpenAIRequest.unsupported_options,
        "best_of": 1,
        "suffix": "",
        "add_special_tokens": True,
    }

    prompt: list[str | list[int]]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=_MAX_TOP_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="plain")
    @classmethod
    def _to_batch(cls, prompt: Any) -> Any:
        if _is_one_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_one_prompt, prompt)):
            return prompt
        raise ValueError("it must be a string, a list of token ids, or a list of those")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.max_tokens and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        if len(self.prompt) * self.n > limits.MAX_SAMPLES:
            raise ValueError(f"the number of prompts times n exceeds {limits.MAX_SAMPLES}")
        return self
