"""Puts a message into the form in which a chat template reads it."""

from collections.abc import Callable
from typing import Any

from tinsmith.chat.introspection.template_info import TemplateInfo
from tinsmith.chat.messages import Message, TextPart


def as_template_input(message: Message, dialect: TemplateInfo) -> dict[str, Any]:
    """Returns the message with no empty fields, arguments as objects, and content as a string if it is all text."""
    plain = message.model_dump(
        exclude={"content", "tool_calls", "reasoning_content"}, exclude_none=True
    )
    if message.role == "developer" and not dialect.knows_developer:
        plain["role"] = "system"
    if message.tool_calls:
        plain["tool_calls"] = [call.model_dump(exclude_none=True) for call in message.tool_calls]
    plain |= (
        _reply_fields(message, dialect)
        if message.role == "assistant"
        else {"content": message.text}
    )
    if message.images:
        parts = [
            part.model_dump() if isinstance(part, TextPart) else {"type": "image"}
            for part in message.content
        ]
        plain["content"] = parts
    elif dialect.needs_parts and isinstance(plain["content"], str):
        plain["content"] = [{"type": "text", "text": plain["content"]}]
    return plain


def split_reasoning(message: Message, dialect: TemplateInfo) -> tuple[str | None, str]:
    """Returns a reply's reasoning, from its field or from the start of its text, and the rest of its text."""
    given = message.reasoning_content
    inline, answer = (
        dialect.reasoning.split(message.text) if dialect.reasoning else (None, message.text)
    )
    if inline is None or (given and given.strip() != inline.strip()):
        return given, dialect.bare_answer(message.text)
    return inline, answer.removesuffix(dialect.answer_footer)


def _reply_fields(message: Message, dialect: TemplateInfo) -> dict[str, Any]:
    form = dialect.reasoning
    if form is None or not (message.reasoning_content or form.needs_split):
        return {"content": dialect.bare_answer(message.text)}
    reasoning, answer = split_reasoning(message, dialect)
    return form.fields(reasoning, answer) if reasoning else {"content": answer}


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value with each string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(each, change) for each in value]
    return value
