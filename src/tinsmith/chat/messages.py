"""Pydantic models of messages and tools in OpenAI's chat format."""

import base64
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tinsmith.chat.tool_calls import load_json

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]
# The names that different APIs have for a message's reasoning. The first is ours.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class OpenAIBaseModel(BaseModel):
    """An object of OpenAI's API, which rejects unknown fields and reads null as the default."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    # Fields that have no bearing on a reply. They are accepted with any value, and dropped.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # Options that are not supported, each with the one value that is accepted: the one that turns
    # it off.
    unsupported_options: ClassVar[Mapping[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, off_value in cls.unsupported_options.items():
            if data.get(name) not in (None, off_value):
                raise ValueError(
                    f"{name} is not offered: leave it out, or set it to {json.dumps(off_value)}"
                )
        dropped = cls.ignored_fields.union(cls.unsupported_options)
        return {
            name: value for name, value in data.items() if value is not None and name not in dropped
        }


class FunctionSchema(OpenAIBaseModel):
    """A function that the model may call. `parameters` is the JSON Schema of its arguments."""

    unsupported_options = {"strict": False}

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class ToolSchema(OpenAIBaseModel):
    """An entry of a request's `tools`."""

    ignored_fields = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: FunctionSchema


class FunctionCall(OpenAIBaseModel):
    """The name and arguments of a tool call. The arguments may arrive as JSON text."""

    ignored_fields = frozenset({"parsed_arguments"})

    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse_json(cls, arguments: Any) -> Any:
        if isinstance(arguments, str):
            return load_json(arguments.strip() or "{}")
        return arguments


class MessageToolCall(OpenAIBaseModel):
    """An entry of an assistant message's `tool_calls`."""

    ignored_fields = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class TextPart(OpenAIBaseModel):
    """A piece of text in a message's content."""

    ignored_fields = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class ImageUrl(OpenAIBaseModel):
    """The bytes of an image file, which a client sends as a base64 data URL."""

    unsupported_options = {"detail": "auto"}

    data: bytes = Field(alias="url", repr=False)

    @field_validator("data", mode="before")
    @classmethod
    def _decode_data_url(cls, url: Any) -> bytes:
        text = url if isinstance(url, str) else ""
        header, _, encoded = text.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise ValueError(
                "this server fetches nothing, so give the image as data:image/png;base64,..."
            )
        try:
            return base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            raise ValueError("the image is not valid base64") from None


class ImagePart(OpenAIBaseModel):
    """An image in a message's content."""

    ignored_fields = frozenset({"cache_control"})

    type: Literal["image_url"]
    image_url: ImageUrl


def _string_to_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_ContentPart: TypeAlias = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class Message(OpenAIBaseModel):
    """One message of a conversation. Its content is always a list of parts once it is parsed."""

    # Clients send a reply back with whatever their library has added to it.
    ignored_fields = frozenset(
        {"annotations", "cache_control", "parsed", "provider_specific_fields"}
    )

    role: Role
    content: Annotated[list[_ContentPart], BeforeValidator(_string_to_parts)] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _rename_reasoning(cls, data: Any) -> Any:
        """Moves reasoning from any of its other names to `reasoning_content`."""
        if not isinstance(data, dict) or data.get("role") != "assistant":
            return data
        if data.keys().isdisjoint(REASONING_FIELDS[1:]):
            return data
        renamed = {name: value for name, value in data.items() if name not in REASONING_FIELDS}
        filled_names = [name for name in REASONING_FIELDS if data.get(name)]
        if filled_names:
            reasoning = data[filled_names[0]]
            if any(data[name] != reasoning for name in filled_names):
                raise ValueError(f"{' and '.join(filled_names)} differ: give one of them")
            renamed["reasoning_content"] = reasoning
        return renamed

    @model_validator(mode="after")
    def _check_fields_of_role(self) -> "Message":
        if self.role == "assistant":
            return self
        if self.tool_calls or self.reasoning_content:
            raise ValueError("only the assistant's messages have tool_calls or reasoning_content")
        if "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    @property
    def text(self) -> str:
        """The text parts, joined by newlines."""
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    @property
    def images(self) -> list[bytes]:
        """The image files, in order."""
        return [part.image_url.data for part in self.content if not isinstance(part, TextPart)]
