"""Converts messages and tools into the plain dicts that a particular chat template expects."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from tinsmith.chat.call_ids import link_results
from tinsmith.chat.introspection.template_info import TemplateInfo
from tinsmith.chat.messages import Message, TextPart, ToolSchema


def template_messages(messages: Sequence[Message], info: TemplateInfo) -> list[dict[str, Any]]:
    """Returns the messages as the template reads them.

    They have no empty fields, and each tool result has the id and the name of its call. Content is
    a string, unless it has an image or the template reads only lists of parts.
    """
    inputs = [_message_fields(message, info) for message in messages]
    link_results(inputs, info.call_ids)
    return [info.form.convert(fields) for fields in inputs]


def template_tools(tools: Sequence[ToolSchema], info: TemplateInfo) -> list[dict[str, Any]]:
    """Returns the tools' schemas as the template reads them."""
    schemas = [tool.model_dump(exclude_none=True) for tool in tools]
    if info.needs_descriptions:
        for schema in schemas:
            schema["function"].setdefault("description", "")
    return schemas


def with_tools_described(
    messages: Sequence[Message], tools: Sequence[ToolSchema], info: TemplateInfo
) -> Sequence[Message]:
    """Returns the messages with the tools in the system message, if the template leaves them out.

    The headings are those that DeepSeek gives for V3.1. A system message is added if none is first.
    """
    if not (tools and info.example_call):
        return messages
    sections = ["## Tools\nYou have access to the following tools:"]
    for tool in tools:
        function = tool.function
        sections.append(f"### {function.name}\nDescription: {function.description or ''}")
        sections.append(f"Parameters: {json.dumps(function.parameters, ensure_ascii=False)}")
    sections.append(f"Write a call in exactly this format:\n{info.example_call}")
    description = "\n\n".join(sections)
    if not messages or messages[0].role not in ("system", "developer"):
        return [Message.model_validate({"role": "system", "content": description}), *messages]
    system, *others = messages
    # `Message.text` puts another line break between the parts.
    content = [*system.content, TextPart(type="text", text=f"\n{description}")]
    return [system.model_copy(update={"content": content}), *others]


def _message_fields(message: Message, info: TemplateInfo) -> dict[str, Any]:
    fields = message.model_dump(
        exclude={"content", "tool_calls", "reasoning_content"}, exclude_none=True
    )
    if message.role == "developer" and not info.has_developer_role:
        fields["role"] = "system"
    if message.tool_calls:
        fields["tool_calls"] = [call.model_dump(exclude_none=True) for call in message.tool_calls]
    if message.role == "assistant":
        fields |= _assistant_fields(message, info)
    else:
        fields["content"] = message.text
    if message.images:
        fields["content"] = [
            part.model_dump() if isinstance(part, TextPart) else {"type": "image"}
            for part in message.content
        ]
    return fields


def split_reasoning(message: Message, info: TemplateInfo) -> tuple[str | None, str]:
    """Returns an assistant message's reasoning (or None) and its answer.

    The reasoning may be in `reasoning_content` or at the start of the text. If both have some and
    they differ, the field is the reasoning and the whole text is the answer.
    """
    in_field = message.reasoning_content
    if info.reasoning:
        in_text, answer = info.reasoning.split(message.text)
        if in_text is not None and (not in_field or in_field.strip() == in_text.strip()):
            return in_text, answer.removesuffix(info.ends.answer_footer)
    return in_field, info.strip_header_and_footer(message.text)


def _assistant_fields(message: Message, info: TemplateInfo) -> dict[str, Any]:
    """Returns an assistant message's content, with its reasoning where the template reads it."""
    reasoning_format = info.reasoning
    # A preamble goes around the template, which could then do nothing about reasoning in it.
    needs_field = message.reasoning_content or (message.tool_calls and info.form.preamble)
    if reasoning_format is None or not (needs_field or reasoning_format.needs_split):
        return {"content": info.strip_header_and_footer(message.text)}
    reasoning, answer = split_reasoning(message, info)
    return reasoning_format.message_fields(reasoning, answer) if reasoning else {"content": answer}


def map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value with the function applied to each string, keys included."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {
            map_strings(key, function): map_strings(item, function) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_strings(item, function) for item in value]
    return value
