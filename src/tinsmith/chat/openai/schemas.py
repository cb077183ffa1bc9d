"""The bodies of the two requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tinsmith.chat.introspection.template_info import TemplateInfo
from tinsmith.chat.messages import Fields, Message, ToolSchema
from tinsmith.chat.tool_calls import CLOSE
from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams

_MAX_TOP_LOGPROBS = (
    20  # OpenAI's own limit. Each is an object in the reply, where the Tinker API has an array.
)
_MAX_ITEMS = (
    2**16
)  # a chat's messages, parts, calls and tools, each of which takes about 1 KB to hold

_Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_BYTES)]


class StreamOptions(Fields):
    neutral: ClassVar = {"include_obfuscation": False, "continuous_usage_stats": False}

    include_usage: bool = False


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class OpenAIRequest(Fields):
    labels = frozenset(
        {
            "user",
            "safety_identifier",
            "metadata",
            "prompt_cache_key",
            "prompt_cache_retention",
            "service_tier",
        }
    )
    neutral: ClassVar = {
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

    kind: ClassVar[str]  # the `object` of the whole reply
    chunk_kind: ClassVar[str]

    model: str
    n: int = Field(1, ge=1, le=limits.MAX_SAMPLES)
    temperature: float = 1.0
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = -1
    seed: int | None = None
    stop: Annotated[list[_Stop], BeforeValidator(_as_list)] = Field(
        default_factory=list, max_length=limits.MAX_STOPS
    )
    stop_token_ids: list[int] = Field(default_factory=list)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    def sampling_params(self, max_tokens: int | None) -> SamplingParams:
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=(self.top_k or -1)
            if self.top_p
            else 1,  # the smallest nucleus is the likeliest token
            top_p=self.top_p or 1,
            seed=self.seed,
            stop_strings=tuple(self.stop),
            stop_tokens=tuple(self.stop_token_ids),
            stop_at_eos=not self.ignore_eos,
        )


class ChosenFunction(Fields):
    name: str = Field(min_length=1)


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function"]
    function: ChosenFunction | None = None

    @model_validator(mode="after")
    def _names_its_function(self) -> Self:
        if (self.type == "function") != (self.function is not None):
            raise ValueError('name a tool as {"type": "function", "function": {"name": NAME}}')
        return self


def _list_in(given: Any, name: str) -> list[Any]:
    """Returns a list within JSON that has not been checked yet, or an empty one."""
    value = given.get(name) if isinstance(given, dict) else None
    return value if isinstance(value, list) else []


class ChatCompletionRequest(OpenAIRequest):
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"
    neutral: ClassVar = {
        **OpenAIRequest.neutral,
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
    def _refuse_too_many_items(cls, given: Any) -> Any:
        messages = _list_in(given, "messages")
        within = sum(
            len(_list_in(each, "content")) + len(_list_in(each, "tool_calls")) for each in messages
        )
        if len(messages) + within + len(_list_in(given, "tools")) > _MAX_ITEMS:
            raise ValueError(
                f"the request has over {_MAX_ITEMS} messages, parts, tool calls and tools"
            )
        return given

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _as_object(cls, given: Any) -> Any:
        return {"type": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ: give one of them")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def offered_tools(self) -> list[ToolSchema]:
        return [] if self.tool_choice.type == "none" else self.tools

    @property
    def must_call(self) -> bool | str:
        return (
            self.tool_choice.function.name
            if self.tool_choice.function
            else self.tool_choice.type == "required"
        )

    @property
    def call_stops(self) -> tuple[str, ...]:
        """What ends the reply after its first call, where only one is wanted."""
        return (
            (CLOSE,)
            if self.offered_tools and (self.tool_choice.function or not self.parallel_tool_calls)
            else ()
        )

    def template_variables(self, dialect: TemplateInfo) -> dict[str, Any]:
        """For the chat template."""
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        if "reasoning_effort" in dialect.words:
            return {"reasoning_effort": self.reasoning_effort} | self.chat_template_kwargs
        if self.reasoning_effort == "none":
            return {"enable_thinking": False} | self.chat_template_kwargs
        raise UserError(
            'reasoning_effort: this model\'s chat template has no levels, so only "none" is offered'
        )


class CompletionRequest(OpenAIRequest):
    kind = chunk_kind = "text_completion"
    neutral: ClassVar = {
        **OpenAIRequest.neutral,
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
    def _as_batch(cls, given: Any) -> Any:
        def is_prompt(value: Any) -> bool:
            ids = isinstance(value, list) and all(
                type(token) is int and abs(token) < 2**63 for token in value
            )
            return ids or isinstance(value, str)

        if is_prompt(given):
            return [given]
        if isinstance(given, list) and all(map(is_prompt, given)):
            return given
        raise ValueError("it must be a string, a list of token ids, or a list of those")

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if not self.max_tokens and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        if len(self.prompt) * self.n > limits.MAX_SAMPLES:
            raise ValueError(f"the number of prompts times n exceeds {limits.MAX_SAMPLES}")
        return self
