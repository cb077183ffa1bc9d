"""Reads a record's messages, in the form of any common trainer or chat API, into OpenAI's form."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tinsmith.chat.dataset_messages import parse_conversation
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.data.conversations.content import Content, read_content
from tinsmith.data.conversations.message_fields import check_fields
from tinsmith.data.conversations.tools import read_calls
from tinsmith.data.record import Record
from tinsmith.data.sources import DataSource

Message: TypeAlias = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response", "tool_result"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # the content of such a message is the call
_RESULT_ROLES = ("tool", "function", "ipython")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_ROLE_AS_TEXT = re.compile(r"""["'](?:role|from)["']\s*:\s*["']([^"']*)""")
_CONTENT_AS_TEXT = re.compile(r"""["'](content|value)["']\s*:""")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(
        isinstance(value.get(key), str) for key in ("role", "from")
    )


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return _spells_messages(value)
    return isinstance(value, list | tuple) or is_message(value)


def _spells_messages(text: str) -> bool:
    """Tells messages, even damaged ones, from other JSON, such as the reply `[{"from": "Oslo", "to": "Rome"}]`."""
    role = _MESSAGES_AS_TEXT.match(text) and _ROLE_AS_TEXT.search(text)
    if not role:
        return False
    return role[1].strip().lower() in (*_ROLES, *_OTHER_ROLES, *_CALL_ROLES) or bool(
        _CONTENT_AS_TEXT.search(text)
    )


def check_conversation(
    record: Record, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
) -> None:
    """Makes the checks that the trainer makes before it gives a conversation to any chat template."""
    with error_prefix(record.origin):
        parse_conversation(messages, tools)
        _refuse_half_characters([messages, tools])


@dataclass(frozen=True)
class MessageReader:
    """Reads the messages of one source. Their marks and their reasoning keep the names that the source gave them."""

    source: DataSource
    sft: bool

    def turn(self, record: Record, key: str, role: str) -> list[Message]:
        """Reads a column that has either messages, or the text of one message from `role`."""
        if holds_messages(record.fields[key]):
            return self.column(record, key)
        return [{"role": role, "content": record.text(key)}]

    def column(self, record: Record, key: str) -> list[Message]:
        """Reads a column of messages."""
        return self.messages(record, key, record.nested_without_padding(key))

    def messages(self, record: Record, key: str, given: Any) -> list[Message]:
        """Reads messages that were found in the column `key`."""
        listed = [given] if is_message(given) else given
        if not (isinstance(listed, list | tuple) and listed):
            raise record.error(f"{key!r} should be a list of messages, not {given!r:.80}")
        messages: list[Message] = []
        has_old_calls = False
        for number, each in enumerate(listed, 1):
            try:
                fields = _fields(each)
                has_old_calls = (
                    has_old_calls or fields["role"] in _CALL_ROLES or "function_call" in fields
                )
                if has_old_calls and fields["role"] == "function":
                    fields["role"] = "tool"
                self._append(fields, messages)
            except UserError as error:
                cause = (
                    str(error).removeprefix("it") if str(error).startswith("it ") else f": {error}"
                )
                raise record.error(f"message {number} of {key!r}{cause}") from None
        return messages

    def _append(self, fields: Message, messages: list[Message]) -> None:
        is_call = fields["role"] in _CALL_ROLES
        if is_call:
            fields["role"] = "assistant"
            content = Content(calls=read_calls(fields.pop("content", None)))
        else:
            content = read_content(
                fields.pop("content", None), is_result=fields["role"] in _RESULT_ROLES
            )
        message = self._message(fields, content)
        check_fields(message, self.source, sft=self.sft)
        messages += content.results
        if is_call and messages and _continues(messages[-1], message):
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        elif content.text is not None or message.get("tool_calls"):
            messages.append(message)
        elif not content.results:
            raise UserError("it has no content")

    def _message(self, fields: Message, content: Content) -> Message:
        settled = (*self.source.message_fields.to_template, *self.source.message_fields.ignore)
        message = {"role": fields["role"], "content": content.text or "", **fields}
        calls = content.calls
        if "tool_calls" in fields and "tool_calls" not in settled:
            calls = calls + read_calls(fields["tool_calls"])
        if "function_call" in fields and "function_call" not in settled:
            old_calls = read_calls(message.pop("function_call"))
            called = [call["function"] for call in calls]
            calls = calls + [call for call in old_calls if call["function"] not in called]
        if calls:
            message["tool_calls"] = calls
        elif "tool_calls" not in settled:
            message.pop("tool_calls", None)
        if type(message.get("tool_call_id")) is int:
            message["tool_call_id"] = str(message["tool_call_id"])
        if content.reasoning:
            reasoning = "\n".join(content.reasoning)
            if message.setdefault("reasoning_content", reasoning) != reasoning:
                raise UserError(
                    "its 'reasoning_content' differs from the reasoning in its content. Keep one"
                )
        return message


def _fields(given: Any) -> Message:
    """Returns a message's fields that have a value, with ShareGPT's `from` and `value` as `role` and `content`."""
    message = _parse_if_json(given)
    if not is_message(message):
        raise UserError(
            f'it should be like {{"role": "user", "content": "..."}}, not {given!r:.80}'
        )
    role_key = "role" if isinstance(message.get("role"), str) else "from"
    role = message[role_key].strip().lower()
    role = _OTHER_ROLES.get(role, role)
    if role not in (*_ROLES, *_CALL_ROLES):
        raise UserError(
            f"it has the role {message[role_key]!r:.40}, which is none of {', '.join(_ROLES)}"
        )
    fields = {
        key: value
        for key, value in message.items()
        if key != role_key and value is not None and value != []
    }
    if "content" not in fields and "value" in fields:
        fields["content"] = fields.pop("value")
    for key in ("tool_calls", "function_call"):
        if fields.get(key) in ("", {}):
            del fields[key]
    return {**fields, "role": role}


def _parse_if_json(given: Any) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return given


def _continues(previous: Message, call: Message) -> bool:
    """A call that has a message to itself belongs to the assistant's turn before it, unless they are marked apart."""
    apart = ("content", "tool_calls", "reasoning_content", "thinking", "reasoning")
    before = {key: value for key, value in previous.items() if key not in apart}
    after = {key: value for key, value in call.items() if key not in ("content", "tool_calls")}
    return before == after


def _refuse_half_characters(value: Any) -> None:
    if isinstance(value, str):
        half = None if value.isascii() else _HALF_CHARACTER.search(value)
        if half:
            raise UserError(
                f"its text has {half[0]!a}, half of a character that was cut in two. Remove it"
            )
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            _refuse_half_characters(each)
