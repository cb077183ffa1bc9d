"""Reads the conversations of data sets and environments, which may have any role and any field that a template can."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ConfigDict, ValidationError

from tinsmith.chat.messages import Fields, Function, Message, ToolSchema
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Messages

Kind = TypeVar("Kind", bound=Fields)

_WANTED = {
    **dict.fromkeys(("string_type", "string_too_short"), "text"),
    **dict.fromkeys(("dict_type", "model_type"), "an object"),
    **dict.fromkeys(
        ("union_tag_invalid", "union_tag_not_found"), 'a part like {"type": "text", "text": "..."}'
    ),
    "list_type": "a list",
}


class _Message(Message):
    model_config = ConfigDict(extra="allow")

    role: str  # type: ignore[assignment]


class _Function(Function):
    model_config = ConfigDict(extra="allow")
    neutral = {}  # noqa: RUF012


class _Tool(ToolSchema):
    function: _Function


def parse_conversation(
    messages: Messages, tools: Sequence[Mapping[str, Any]] = ()
) -> tuple[list[Message], list[ToolSchema]]:
    read: list[Message] = [
        _read(_Message, each, f"messages.{index}") for index, each in enumerate(messages)
    ]
    if any(message.images for message in read):
        raise UserError("it has an image, and the trainer takes only text")
    return read, [_read(_Tool, each, f"tools.{index}") for index, each in enumerate(tools)]


def _read(kind: type[Kind], given: Mapping[str, Any], where: str) -> Kind:
    try:
        return kind.model_validate(dict(given), strict=False)
    except ValidationError as failure:
        raise UserError(_describe(failure.errors()[0], where)) from None


def _describe(error: Mapping[str, Any], where: str) -> str:
    """Puts one of pydantic's errors in plain words."""
    kind = error["type"]
    *parents, name = (where, *map(str, error["loc"]))
    if kind == "missing":
        return f"{'.'.join(parents)}: it has no {name!r}"
    if kind == "extra_forbidden":
        return f"{'.'.join(parents)}: it has the field {name!r:.80}, which is not read. Remove it"
    place = ".".join((*parents, name))
    if kind == "value_error":
        return f"{place}: {error['ctx']['error']}"
    wanted = error["ctx"]["expected"] if kind == "literal_error" else _WANTED.get(kind)
    if wanted is None:
        return f"{place}: {error['input']!r:.80} cannot be read here"
    return f"{place}: it should be {wanted}, not {error['input']!r:.80}"
