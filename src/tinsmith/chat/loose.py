"""Reads the conversations of data sets and environments, which may have any role and any field that a template can."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ConfigDict, ValidationError

from tinsmith.chat.messages import Fields, Function, Message, Tool
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Messages

Kind = TypeVar("Kind", bound=Fields)


class _Message(Message):
    model_config = ConfigDict(extra="allow")

    role: str  # type: ignore[assignment]


class _Function(Function):
    model_config = ConfigDict(extra="allow")
    neutral = {}  # noqa: RUF012


class _Tool(Tool):
    function: _Function


def read_conversation(messages: Messages, tools: Sequence[Mapping[str, Any]] = ()) -> tuple[list[Message], list[Tool]]:
    read: list[Message] = [_read(_Message, each, f"messages.{index}") for index, each in enumerate(messages)]
    if any(message.images for message in read):
        raise UserError("it has an image, and the trainer takes only text")
    return read, [_read(_Tool, each, f"tools.{index}") for index, each in enumerate(tools)]


def _read(kind: type[Kind], given: Mapping[str, Any], where: str) -> Kind:
    try:
        return kind.model_validate(dict(given), strict=False)
    except ValidationError as failure:
        error = failure.errors()[0]
        place = ".".join(map(str, (where, *error["loc"])))
        raise UserError(f"{place}: {error['msg'].removeprefix('Value error, ')}") from None
