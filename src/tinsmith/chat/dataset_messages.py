"""Validates conversations from data sets and environments, more leniently than a client's request.

Their messages may have any role and any further field, because a chat template may read those.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ConfigDict, ValidationError

from tinsmith.chat.messages import FunctionSchema, Message, OpenAIBaseModel, ToolSchema
from tinsmith.core.errors import InvalidField, UserError, invalid_fields
from tinsmith.core.rows import Messages

_Model = TypeVar("_Model", bound=OpenAIBaseModel)

_A_PART = 'a part like {"type": "text", "text": "..."}'
# What a value should have been, by pydantic's error type.
_EXPECTED = {
    "string_type": "text",
    "string_too_short": "text",
    "dict_type": "an object",
    "model_type": "an object",
    "list_type": "a list",
    "union_tag_invalid": _A_PART,
    "union_tag_not_found": _A_PART,
}


class _LenientMessage(Message):
    model_config = ConfigDict(extra="allow")

    role: str  # type: ignore[assignment]


class _LenientFunction(FunctionSchema):
    model_config = ConfigDict(extra="allow")
    unsupported_options = {}  # noqa: RUF012


class _LenientTool(ToolSchema):
    function: _LenientFunction


def parse_conversation(
    messages: Messages, tools: Sequence[Mapping[str, Any]] = ()
) -> tuple[list[Message], list[ToolSchema]]:
    """Parses messages and tools in OpenAI's format. Raises `UserError` if any is invalid."""
    parsed_messages: list[Message] = _parse_list(_LenientMessage, messages, "messages")
    if any(message.images for message in parsed_messages):
        raise UserError("it has an image, and the trainer takes only text")
    parsed_tools: list[ToolSchema] = _parse_list(_LenientTool, tools, "tools")
    return parsed_messages, parsed_tools


def _parse_list(model: type[_Model], items: Sequence[Mapping[str, Any]], name: str) -> list[_Model]:
    parsed = []
    for index, item in enumerate(items):
        try:
            parsed.append(model.model_validate(dict(item), strict=False))
        except ValidationError as failure:
            field = invalid_fields(failure)[0]
            raise UserError(_describe(field, f"{name}.{index}")) from None
    return parsed


def _describe(field: InvalidField, item_path: str) -> str:
    """Describes an invalid field in words that need no knowledge of pydantic or Python."""
    *parents, name = (item_path, *map(str, field.location))
    parent_path = ".".join(parents)
    if field.kind == "missing":
        return f"{parent_path}: it has no {name!r}"
    if field.kind == "extra_forbidden":
        return f"{parent_path}: it has the field {name!r:.80}, which is not read. Remove it"
    path = ".".join([*parents, name])
    if field.kind == "value_error":
        return f"{path}: {field.message}"
    expected = _EXPECTED.get(field.kind)
    if field.kind == "literal_error":
        expected = field.message.removeprefix("Input should be ")
    if expected is None:
        return f"{path}: {field.value!r:.80} cannot be read here"
    return f"{path}: it should be {expected}, not {field.value!r:.80}"
