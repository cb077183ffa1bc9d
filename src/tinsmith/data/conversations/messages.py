"""Converts a record's messages from the format of any common trainer or chat API to OpenAI's."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tinsmith.chat.dataset_messages import parse_conversation
from tinsmith.core.errors import UserError
from tinsmith.data.conversations.content import ParsedContent, read_content
from tinsmith.data.conversations.message_fields import REASONING_KEYS, check_fields
from tinsmith.data.conversations.tools import read_tool_calls
from tinsmith.data.record import Record
from tinsmith.data.sources import DataSource

MessageDict: TypeAlias = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response", "tool_result"), "tool"),
}
# The content of a message with one of these roles is a tool call of the assistant's.
_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("tool", "function", "ipython")
_ACCEPTED_ROLES = frozenset((*_ROLES, *_ROLE_ALIASES, *_CALL_ROLES))

# These match messages that a cell holds as text, whether it is JSON or a Python literal.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_ROLE_AS_TEXT = re.compile(r"""["'](?:role|from)["']\s*:\s*["']([^"']*)""")
_CONTENT_AS_TEXT = re.compile(r"""["'](content|value)["']\s*:""")

_SURROGATE = re.compile("[\ud800-\udfff]")


def is_message(value: Any) -> bool:
    """Returns whether a value is an object with a `role`, or with ShareGPT's `from`."""
    if not isinstance(value, Mapping):
        return False
    return isinstance(value.get("role"), str) or isinstance(value.get("from"), str)


def holds_messages(value: Any) -> bool:
    """Returns whether a cell is meant as messages, even damaged ones, and not as plain text."""
    if isinstance(value, str):
        return _is_messages_as_text(value)
    return isinstance(value, list | tuple) or is_message(value)


def _is_messages_as_text(text: str) -> bool:
    """Tells messages from other JSON, such as the reply `[{"from": "Oslo", "to": "Rome"}]`."""
    role = _MESSAGES_AS_TEXT.match(text) and _ROLE_AS_TEXT.search(text)
    if not role:
        return False
    return role[1].strip().lower() in _ACCEPTED_ROLES or bool(_CONTENT_AS_TEXT.search(text))


def check_conversation(
    record: Record, messages: Sequence[MessageDict], tools: Sequence[Mapping[str, Any]]
) -> None:
    """Makes the checks that a conversation must pass before any chat template is given it."""
    try:
        if tools or not all(map(_is_plain_text_message, messages)):
            parse_conversation(messages, tools)
        _reject_surrogates(messages)
        _reject_surrogates(tools)
    except UserError as error:
        raise record.error(str(error)) from error


def _is_plain_text_message(message: MessageDict) -> bool:
    """Returns whether a message has only a role and a string, which is always valid.

    Most messages are like that, and parsing them would take as long as the rest of loading.
    """
    has_only_role_and_content = len(message) == 2 and isinstance(message.get("role"), str)
    return has_only_role_and_content and isinstance(message.get("content"), str)


class MessageReader:
    """Reads the messages of one source.

    Training flags and reasoning keep the source's own names, until `normalize_fields` renames them.
    """

    def __init__(self, source: DataSource, sft: bool) -> None:
        self._source = source
        self._sft = sft
        # The user has said what to do with these fields, so they are not interpreted.
        self._configured_fields = {
            *source.message_fields.to_template,
            *source.message_fields.ignore,
        }

    def read_messages_or_text(self, record: Record, key: str, role: str) -> list[MessageDict]:
        """Reads a column that has either messages, or the text of one message with this role."""
        if holds_messages(record.fields[key]):
            return self.read_column(record, key)
        return [{"role": role, "content": record.text(key)}]

    def read_column(self, record: Record, key: str) -> list[MessageDict]:
        """Reads a column of messages."""
        return self.read_value(record, key, record.nested_without_padding(key))

    def read_value(self, record: Record, key: str, value: Any) -> list[MessageDict]:
        """Reads a message or a list of them. Errors name the column `key` that it came from."""
        items = [value] if is_message(value) else value
        if not (isinstance(items, list | tuple) and items):
            raise record.error(f"{key!r} should be a list of messages, not {value!r:.80}")
        messages: list[MessageDict] = []
        has_legacy_calls = False
        for number, item in enumerate(items, 1):
            try:
                fields = _read_fields(item)
                if fields["role"] in _CALL_ROLES or "function_call" in fields:
                    has_legacy_calls = True
                # Legacy calls are converted to `tool_calls`, so their results must be converted
                # too.
                if has_legacy_calls and fields["role"] == "function":
                    fields["role"] = "tool"
                self._append(messages, fields)
            except UserError as error:
                # "it has no content" becomes "message 2 of 'prompt' has no content".
                cause = str(error)
                cause = cause.removeprefix("it") if cause.startswith("it ") else f": {cause}"
                raise record.error(f"message {number} of {key!r}{cause}") from None
        return messages

    def _append(self, messages: list[MessageDict], fields: MessageDict) -> None:
        """Converts one message and appends it, after any tool results that were among its parts."""
        raw_content = fields.pop("content", None)
        is_call = fields["role"] in _CALL_ROLES
        if is_call:
            fields["role"] = "assistant"
            content = ParsedContent(tool_calls=read_tool_calls(raw_content))
        else:
            content = read_content(raw_content, is_tool_result=fields["role"] in _RESULT_ROLES)
        message = self._build_message(fields, content)
        check_fields(message, self._source, sft=self._sft)

        messages += content.tool_messages
        if is_call and messages and _can_merge_call(messages[-1], message):
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        elif content.text is not None or message.get("tool_calls"):
            messages.append(message)
        elif not content.tool_messages:
            raise UserError("it has no content")

    def _build_message(self, fields: MessageDict, content: ParsedContent) -> MessageDict:
        message = {"role": fields["role"], "content": content.text or "", **fields}
        self._gather_tool_calls(message, content)
        if type(message.get("tool_call_id")) is int:
            message["tool_call_id"] = str(message["tool_call_id"])
        if content.reasoning:
            reasoning = "\n".join(content.reasoning)
            if message.setdefault("reasoning_content", reasoning) != reasoning:
                raise UserError(
                    "its 'reasoning_content' differs from the reasoning in its content. Keep one"
                )
        return message

    def _gather_tool_calls(self, message: MessageDict, content: ParsedContent) -> None:
        """Merges the calls in the content and in legacy `function_call` into `tool_calls`."""
        reads_tool_calls = "tool_calls" not in self._configured_fields
        calls = content.tool_calls
        if reads_tool_calls and "tool_calls" in message:
            calls = calls + read_tool_calls(message["tool_calls"])
        if "function_call" in message and "function_call" not in self._configured_fields:
            legacy_calls = read_tool_calls(message.pop("function_call"))
            functions = [call["function"] for call in calls]
            calls = calls + [call for call in legacy_calls if call["function"] not in functions]
        if calls:
            message["tool_calls"] = calls
        elif reads_tool_calls:
            message.pop("tool_calls", None)


def _read_fields(item: Any) -> MessageDict:
    """Returns a message's fields that have a value, with ShareGPT's names and roles converted."""
    message = _parse_if_json(item)
    if not is_message(message):
        raise UserError(f'it should be like {{"role": "user", "content": "..."}}, not {item!r:.80}')
    role_key = "role" if isinstance(message.get("role"), str) else "from"
    role = message[role_key].strip().lower()
    if role not in _ACCEPTED_ROLES:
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
        if key in fields and fields[key] in ("", {}):
            del fields[key]
    fields["role"] = _ROLE_ALIASES.get(role, role)
    return fields


def _parse_if_json(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _can_merge_call(previous: MessageDict, call: MessageDict) -> bool:
    """Returns whether a message that is only a call belongs to the message before it.

    It does if that is the assistant's too, and their other fields, such as training flags, agree.
    """
    body_keys = ("content", "tool_calls")
    previous_body_keys = (*body_keys, *REASONING_KEYS)
    previous_rest = {key: previous[key] for key in previous if key not in previous_body_keys}
    call_rest = {key: call[key] for key in call if key not in body_keys}
    return previous_rest == call_rest


def _reject_surrogates(container: Any) -> None:
    """Raises `UserError` if a list or an object has half of a surrogate pair in any text."""
    for value in container.values() if isinstance(container, dict) else container:
        if isinstance(value, str):
            surrogate = None if value.isascii() else _SURROGATE.search(value)
            if surrogate:
                raise UserError(
                    f"its text has {surrogate[0]!a}, half of a character that was cut in two. "
                    "Remove it"
                )
        elif isinstance(value, dict | list | tuple):
            _reject_surrogates(value)
