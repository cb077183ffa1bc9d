"""Reads a message's content: text, or a list of parts in the format of any common chat API."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.data.conversations.media import MEDIA_NAME, TEXT_ONLY
from tinsmith.data.conversations.tools import read_tool_calls, without_nulls

_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "reasoning")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_TEXT_KEYS = ("text", "value", "content")
# These keys of a part have no bearing on what a model sees.
_METADATA_KEYS = ("type", "cache_control", "signature", "annotations")


@dataclass
class ParsedContent:
    """A message's text, and the things in its parts that OpenAI's format keeps elsewhere."""

    text: str | list[dict[str, Any]] | None = None  # a string, or a list of text parts
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    tool_messages: list[dict[str, Any]] = field(default_factory=list)


def read_content(value: Any, *, is_tool_result: bool) -> ParsedContent:
    """Parses a message's content. A tool's result may be any JSON value, and is shown as JSON."""
    if value is None or isinstance(value, str):
        return ParsedContent(value)
    if type(value) in (int, float) or (is_tool_result and not _holds_parts(value)):
        return ParsedContent(json.dumps(value, ensure_ascii=False, default=str))
    parts = [value] if _is_part(value) else value
    if not isinstance(parts, list | tuple):
        raise UserError(f"its content should be text or a list of parts, not {value!r:.80}")

    content = ParsedContent()
    text_parts = []
    for part in parts:
        if isinstance(part, str):
            text_parts.append({"type": "text", "text": part})
            continue
        if not isinstance(part, Mapping):
            raise _invalid_part_error(part)
        fields = without_nulls(part)
        part_type = str(fields.get("type", "text"))
        _reject_media(part_type, fields)
        if part_type in _TEXT_TYPES:
            text_parts.append(_read_text_part(fields))
        else:
            _add_other_part(content, part_type, fields)
    content.text = text_parts or None
    return content


def message_text(message: Mapping[str, Any]) -> str:
    """Returns the text of a message that has been converted to OpenAI's format."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _is_part(value: Any) -> bool:
    part_type = value.get("type") if isinstance(value, Mapping) else None
    if not isinstance(part_type, str):
        return False
    return part_type in _TEXT_TYPES or bool(MEDIA_NAME.fullmatch(part_type))


def _holds_parts(value: Any) -> bool:
    return any(map(_is_part, value)) if isinstance(value, list | tuple) else _is_part(value)


def _reject_media(part_type: str, part: Mapping[str, Any]) -> None:
    for name in (part_type, *part):
        if MEDIA_NAME.fullmatch(name):
            raise UserError(f"its content has a part with {name!r}, and {TEXT_ONLY}")


def _read_text_part(part: dict[str, Any]) -> dict[str, Any]:
    """Returns a text part in OpenAI's format. One that is in that format already is not changed."""
    text = _part_text(part, _TEXT_KEYS)
    has_standard_keys = part.keys() - {"cache_control"} == {"type", "text"}
    if has_standard_keys and part["type"] == "text":
        return part
    return {"type": "text", "text": text}


def _add_other_part(content: ParsedContent, part_type: str, part: dict[str, Any]) -> None:
    """Adds a part with reasoning, a tool call or a tool's result to `content`."""
    if part_type in _REASONING_TYPES:
        content.reasoning.append(_part_text(part, (*_REASONING_TYPES, *_TEXT_KEYS)))
    elif part_type in _CALL_TYPES:
        call = {key: value for key, value in part.items() if key not in _METADATA_KEYS}
        content.tool_calls += read_tool_calls(call["value"] if call.keys() == {"value"} else call)
    elif part_type == "tool_result":
        content.tool_messages.append(_tool_message(part))
    else:
        raise UserError(
            f"its content has a part of the type {part_type!r:.40}, which is not read. "
            "Make it a text part"
        )


def _part_text(part: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    """Returns the text under the first of the keys that the part has."""
    key = next((key for key in keys if key in part), None)
    if key is None or not isinstance(part[key], str):
        raise _invalid_part_error(part)
    _reject_other_keys(part, key)
    text: str = part[key]
    return text


def _tool_message(part: Mapping[str, Any]) -> dict[str, Any]:
    """Converts Anthropic's `tool_result` part into a tool message."""
    # A true `is_error` would be lost, so only a false one is accepted.
    harmless_keys = () if part.get("is_error") else ("is_error",)
    _reject_other_keys(part, "content", "tool_use_id", *harmless_keys)
    result = read_content(part.get("content"), is_tool_result=True)
    message = {"role": "tool", "content": result.text or ""}
    if "tool_use_id" in part:
        message["tool_call_id"] = part["tool_use_id"]
    return message


def _reject_other_keys(part: Mapping[str, Any], *read_keys: str) -> None:
    for key, value in part.items():
        if key not in read_keys and key not in _METADATA_KEYS and value != []:
            raise UserError(
                f"a part of its content has the field {key!r:.40}, which is not read. Remove it"
            )


def _invalid_part_error(part: Any) -> UserError:
    return UserError(
        f'a part of its content should be like {{"type": "text", "text": "..."}}, not {part!r:.80}'
    )
