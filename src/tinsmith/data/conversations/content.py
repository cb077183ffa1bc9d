"""Reads the content of a message: text, or a list of parts in one of the chat APIs' forms."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.data.conversations.media import MEDIA_NAME, TEXT_ONLY
from tinsmith.data.conversations.tools import read_calls

_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "reasoning")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_TEXT_KEYS = ("text", "value", "content")
_IDLE_KEYS = (
    "type",
    "cache_control",
    "signature",
    "annotations",
)  # they have no bearing on what a model sees


@dataclass
class Content:
    """The text of a message, and what its parts held that OpenAI's form keeps elsewhere."""

    text: str | list[dict[str, Any]] | None = None
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # each is a tool message


def read_content(given: Any, *, is_result: bool) -> Content:
    """The result of a tool may also be any JSON value, which the model is shown as JSON."""
    if given is None or isinstance(given, str):
        return Content(given)
    if type(given) in (int, float) or (is_result and not _holds_parts(given)):
        return Content(json.dumps(given, ensure_ascii=False, default=str))
    parts = [given] if _is_part(given) else given
    if not isinstance(parts, list | tuple):
        raise UserError(f"its content should be text or a list of parts, not {given!r:.80}")
    content = Content()
    texts = []
    for part in parts:
        if isinstance(part, str):
            texts.append({"type": "text", "text": part})
        elif isinstance(part, Mapping):
            texts += _read_part(
                {key: each for key, each in part.items() if each is not None}, content
            )
        else:
            raise UserError(
                f'a part of its content should be like {{"type": "text", "text": "..."}}, '
                f"not {part!r:.80}"
            )
    content.text = texts or None
    return content


def message_text(message: Mapping[str, Any]) -> str:
    """Returns the text of a message that has been read."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _is_part(given: Any) -> bool:
    kind = given.get("type") if isinstance(given, Mapping) else None
    return isinstance(kind, str) and (kind in _TEXT_TYPES or bool(MEDIA_NAME.fullmatch(kind)))


def _holds_parts(given: Any) -> bool:
    return _is_part(given) or (isinstance(given, list | tuple) and any(map(_is_part, given)))


def _read_part(part: dict[str, Any], content: Content) -> list[dict[str, Any]]:
    """Returns the part if it is text, and otherwise puts what it holds into `content`."""
    kind = str(part.get("type", "text"))
    media = [name for name in (kind, *part) if MEDIA_NAME.fullmatch(name)]
    if media:
        raise UserError(f"its content has a part with {media[0]!r}, and {TEXT_ONLY}")
    if kind in _TEXT_TYPES:
        text = _text(part, _TEXT_KEYS)
        is_standard = (
            part.get("type") == "text"
            and "text" in part
            and part.keys() <= {"type", "text", "cache_control"}
        )
        return [part if is_standard else {"type": "text", "text": text}]
    if kind in _REASONING_TYPES:
        content.reasoning.append(_text(part, (*_REASONING_TYPES, *_TEXT_KEYS)))
    elif kind in _CALL_TYPES:
        call = {key: each for key, each in part.items() if key not in _IDLE_KEYS}
        content.calls += read_calls(call["value"] if call.keys() == {"value"} else call)
    elif kind == "tool_result":
        content.results.append(_result(part))
    else:
        raise UserError(
            f"its content has a part of the type {kind!r:.40}, which is not read. "
            "Make it a text part"
        )
    return []


def _text(part: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    key = next((key for key in keys if key in part), None)
    if key is None or not isinstance(part[key], str):
        raise UserError(
            f'a part of its content should be like {{"type": "text", "text": "..."}}, '
            f"not {part!r:.80}"
        )
    _refuse_other_keys(part, key)
    text: str = part[key]
    return text


def _result(part: Mapping[str, Any]) -> dict[str, Any]:
    _refuse_other_keys({**part, "is_error": part.get("is_error") or []}, "content", "tool_use_id")
    shown = read_content(part.get("content"), is_result=True).text or ""
    identifier = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
    return {"role": "tool", "content": shown, **identifier}


def _refuse_other_keys(part: Mapping[str, Any], *read: str) -> None:
    for key, value in part.items():
        if key not in (*read, *_IDLE_KEYS) and value != []:
            raise UserError(
                f"a part of its content has the field {key!r:.40}, which is not read. Remove it"
            )
