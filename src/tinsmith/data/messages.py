"""Reads a record's messages and tools, and takes out the nulls that Arrow puts in."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tinsmith.core.rows import Messages
from tinsmith.data.record import Record, column_name

_log = logging.getLogger(__name__)

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_PROMPT_PARTS = ("question", "instruction", "input", "context", "system_prompt")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def holds_messages(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, str) and bool(_MESSAGES_AS_TEXT.match(value)))


def read_turn(record: Record, key: str, role: str) -> list[dict[str, Any]]:
    """A column that has either messages, or the text of one message from `role`."""
    if holds_messages(record.fields[key]):
        return read_messages(record, key)
    return [_message(record, repr(key), {"role": role, "content": record.text(key)})]


def read_messages(record: Record, key: str) -> list[dict[str, Any]]:
    given = record.nested(key)
    if not (isinstance(given, list | tuple) and given):
        raise record.error(f"{key!r} should be a list of messages, not {given!r:.80}")
    return [_message(record, f"message {number} of {key!r}", each) for number, each in enumerate(given, 1)]


def with_system(record: Record, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The record's `system` column becomes the first message."""
    if (key := record.find("system")) is None:
        return messages
    system = read_turn(record, key, "system")
    if messages[0]["role"] != "system":
        return system + messages
    if messages[:1] != system:
        raise record.error(f"{key!r} differs from the system message that the messages begin with. Keep one of them")
    return messages


def warn_of_unseen_columns(read: Iterable[tuple[Record, Messages]]) -> None:
    """Names each column that sounds like a part of the prompt, and whose text is not in the record's messages."""
    warned: set[str] = set()
    for record, messages in read:
        for key, text in record.fields.items():
            is_part = key not in warned and isinstance(text, str) and column_name(key) in _PROMPT_PARTS
            if is_part and not any(text.strip() in str(each["content"]) for each in messages):
                warned.add(key)
                remedy = "If it should, put its text in the prompt's column"
                _log.warning("%s: the model does not see the column %r. %s", record.origin, key, remedy)


def read_tools(record: Record, key: str) -> list[dict[str, Any]]:
    given = record.nested(key)
    if not (isinstance(given, list | tuple) and all(isinstance(tool, Mapping) for tool in given)):
        raise record.error(f"{key!r} should be a list of tools' JSON schemas, not {given!r:.80}")
    # JSON that `datasets` wrote has Arrow's nulls too. Only under these two keys can a schema mean one.
    meant = () if _padded(record, key) else ("default", "const")
    return [_without_nulls(tool, meant) for tool in given]


def _padded(record: Record, key: str) -> bool:
    return record.format == "arrow" and not isinstance(record.fields[key], str)


def _without_nulls(value: Any, meant: tuple[str, ...] = ()) -> Any:
    if isinstance(value, Mapping):
        kept = ((key, each) for key, each in value.items() if each is not None or key in meant)
        return {key: each if key in meant else _without_nulls(each, meant) for key, each in kept}
    return [_without_nulls(each, meant) for each in value] if isinstance(value, list | tuple) else value


def _message(record: Record, where: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping) and isinstance(speaker := given.get("from"), str) and "role" not in given:
        rest = {key: value for key, value in given.items() if key not in ("from", "value")}
        given = {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker), "content": given.get("value"), **rest}
    if not (isinstance(given, Mapping) and isinstance(given.get("role"), str)):
        raise record.error(f'{where} should be like {{"role": "user", "content": "..."}}, not {given!r:.80}')
    if (role := given["role"].strip().lower()) not in _ROLES:
        raise record.error(f"{where} has the role {given['role']!r:.40}, which is none of {', '.join(_ROLES)}")
    rest = {key: value for key, value in given.items() if key != "role" and value is not None and value != []}
    if record.format == "arrow":
        rest = _without_nulls(rest)
    content = rest.pop("content", "" if rest.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content = _without_nulls(content)
    elif not isinstance(content, str):
        problem = "has no content" if content is None else f"should have text as its content, not {content!r:.80}"
        raise record.error(f"{where} {problem}")
    elif half := _HALF_CHARACTER.search(content):
        raise record.error(f"{where} has {half[0]!a}, half of a character that was cut in two. Remove it")
    return {"role": role, "content": content, **rest}
