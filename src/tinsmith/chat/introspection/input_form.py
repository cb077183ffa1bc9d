"""The ways in which chat templates differ over the form of the messages that they are given."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tinsmith.chat.introspection.preamble import PreambleFormat
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Messages

HERMES_CALL_START = "<tool_call>"
_HERMES_CALL_END = "</tool_call>"

# How a template reads calls: with their arguments as objects, with their arguments as JSON text,
# or only as Hermes JSON in the message's text.
CallsForm: TypeAlias = Literal["objects", "json_arguments", "in_text"]


@dataclass(frozen=True)
class InputForm:
    """The form in which one template reads a message."""

    # Whether the template reads a message's content only as a list of parts.
    content_parts: bool = False
    calls: CallsForm = "objects"
    # How to write the text before a call, if the template cannot.
    preamble: PreambleFormat | None = None
    # Whether the template writes the system message within the user's last, but only if nothing
    # follows that, as Mistral Nemo's does. It would be lost after a tool's result.
    system_in_last_question: bool = False

    def render(self, tokenizer: Tokenizer, messages: Messages, **options: Any) -> str:
        """Renders messages that are in this form. The `options` are those of `render_chat`."""
        if self.system_in_last_question and messages and messages[-1]["role"] == "tool":
            messages = with_system_in_last_question(messages)

        def run_template(inputs: Messages) -> str:
            return tokenizer.render_chat(inputs, **options)

        if self.preamble:
            return self.preamble.render(messages, run_template)
        return run_template(messages)

    def convert(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a message in this form, given one whose calls have objects as arguments."""
        converted = dict(message)
        calls = message.get("tool_calls")
        if calls and self.calls == "json_arguments":
            converted["tool_calls"] = [_with_json_arguments(call) for call in calls]
        if calls and self.calls == "in_text" and isinstance(message["content"], str):
            texts = [message["content"], *map(_as_hermes_text, converted.pop("tool_calls"))]
            converted["content"] = _join_lines(texts)
        if self.content_parts and isinstance(converted["content"], str):
            converted["content"] = [{"type": "text", "text": converted["content"]}]
        return converted


def with_system_in_last_question(messages: Messages) -> Messages:
    """Returns the messages with a first, system message moved to the start of the user's last."""
    system, *others = messages
    questions = [index for index, message in enumerate(others) if message["role"] == "user"]
    if system["role"] != "system" or not questions:
        return messages
    question = others[questions[-1]]
    others[questions[-1]] = {**question, "content": f"{system['content']}\n\n{question['content']}"}
    return others


def _with_json_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _as_hermes_text(call: Mapping[str, Any]) -> str:
    function = {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}
    return f"{HERMES_CALL_START}\n{json.dumps(function, ensure_ascii=False)}\n{_HERMES_CALL_END}"


def _join_lines(texts: list[str]) -> str:
    """Joins texts so that each begins a line. Only the first may be empty or end a line itself."""
    first, *others = texts
    separator = "\n" if first and not first.endswith("\n") else ""
    return first + separator + "\n".join(others)
