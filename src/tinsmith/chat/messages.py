"""Messages and tools in OpenAI's form."""

import base64
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tinsmith.chat.tool_calls import load_json

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]
ROLES = get_args(Role)
REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "thinking",
)  # one thing, under the names of different APIs


class Fields(BaseModel):
    """Refuses a field that it does not know, unless the value asks for nothing. Null stands for the default."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    labels: ClassVar[frozenset[str]] = frozenset()  # fields that have no bearing on a reply
    neutral: ClassVar[
        Mapping[str, Any]
    ] = {}  # options that are not offered, and the value that leaves each off

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, off in cls.neutral.items():
            if given.get(name) not in (None, off):
                raise ValueError(
                    f"{name} is not offered: leave it out, or set it to {json.dumps(off)}"
                )
        dropped = cls.labels | cls.neutral.keys()
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in dropped
        }


class Function(Fields):
    neutral = {"strict": False}

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class ToolSchema(Fields):
    labels = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Fields):
    labels = frozenset({"parsed_arguments"})

    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_json(cls, given: Any) -> Any:
        return load_json(given.strip() or "{}") if isinstance(given, str) else given


class PastCall(Fields):
    labels = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(Fields):
    labels = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    neutral = {"detail": "auto"}

    data: bytes = Field(alias="url", repr=False)

    @field_validator("data", mode="before")
    @classmethod
    def _from_data_url(cls, url: Any) -> bytes:
        header, _, encoded = url.partition(",") if isinstance(url, str) else ("", "", "")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise ValueError(
                "this server fetches nothing, so give the image as data:image/png;base64,..."
            )
        try:
            return base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            raise ValueError("the image is not valid base64") from None


class ImagePart(Fields):
    labels = frozenset({"cache_control"})

    type: Literal["image_url"]
    image_url: ImageUrl


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Fields):
    # Clients send a reply back with whatever their library has added to it.
    labels = frozenset({"annotations", "cache_control", "parsed", "provider_specific_fields"})

    role: Role
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
        BeforeValidator(_as_parts),
    ] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_name_for_reasoning(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("role") != "assistant":
            return given
        if given.keys().isdisjoint(REASONING_FIELDS[1:]):
            return given
        names = [name for name in REASONING_FIELDS if given.get(name)]
        if any(given[name] != given[names[0]] for name in names):
            raise ValueError(f"{' and '.join(names)} differ: give one of them")
        others = {name: value for name, value in given.items() if name not in REASONING_FIELDS}
        return others | {"reasoning_content": given[names[0]]} if names else others

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("only the assistant's messages have tool_calls or reasoning_content")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    @property
    def images(self) -> list[bytes]:
        return [part.image_url.data for part in self.content if isinstance(part, ImagePart)]
