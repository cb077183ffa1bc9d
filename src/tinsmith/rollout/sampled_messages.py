"""Gives a chat template the model's own earlier replies, in the form in which it can read them.

A reply goes back into a conversation as the text that the model wrote. Most templates can take it
so. Others write a tool's result only after a message with `tool_calls`, or write delimiters within
a reply, and they get the reply's parts as fields.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tinsmith.chat.dataset_messages import parse_conversation
from tinsmith.chat.escaping import RenderedText
from tinsmith.chat.introspection import dummy_chats
from tinsmith.chat.messages import FunctionCall, Message, MessageToolCall
from tinsmith.chat.reply_parser import BrokenCall, Content, Part, Reasoning
from tinsmith.chat.template import ChatTemplate
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.errors import UserError

# A result must follow a call, so the error for a call that did not parse follows a call of this.
_BROKEN_CALL_NAME = "malformed_call"


def as_message(parts: Sequence[Part], num_results: int) -> Message:
    """Returns a reply's parts as a message, given how many tool results follow it.

    A broken call is text, unless there are more results than the other calls account for.
    """
    answers_broken_calls = num_results > sum(isinstance(part, ToolCall) for part in parts)
    reasoning = ""
    content = ""
    calls = []
    for part in parts:
        if isinstance(part, Reasoning):
            reasoning += part.text
        elif isinstance(part, ToolCall):
            function = FunctionCall(name=part.name, arguments=dict(part.arguments))
            calls.append(MessageToolCall(id=part.id, function=function))
        elif isinstance(part, BrokenCall) and answers_broken_calls:
            function = FunctionCall(name=_BROKEN_CALL_NAME, arguments={"text": part.text})
            calls.append(MessageToolCall(function=function))
        elif isinstance(part, BrokenCall | Content):
            content += part.text
    fields = {"content": content, "reasoning_content": reasoning or None, "tool_calls": calls}
    return Message.model_validate({"role": "assistant", **fields})


def count_results(messages: Sequence[Message], index: int) -> int:
    """Returns how many tool results come straight after `messages[index]`."""
    following = (messages[each] for each in range(index + 1, len(messages)))
    return sum(1 for _ in itertools.takewhile(lambda message: message.role == "tool", following))


def one_call_each(messages: Sequence[Message], indices: Collection[int]) -> list[list[Message]]:
    """Returns what stands for each message, for a template that takes one call in a message.

    The replies at `indices` keep their first call. Each other call goes before its result, in a
    message of its own.
    """
    groups = [[message] for message in messages]
    for index in indices:
        reply = messages[index]
        num_results = count_results(messages, index)
        groups[index] = [reply.model_copy(update={"tool_calls": reply.tool_calls[:1]})]
        for number, call in enumerate(reply.tool_calls[1:], 1):
            previous = groups[index + min(number, num_results)]
            previous.append(Message(role="assistant", tool_calls=[call]))
    return groups


def takes_calls_as_text(template: ChatTemplate, variables: Mapping[str, Any]) -> bool:
    """Returns whether a call's own text, as a message's content, renders just as the call does.

    For a template that shows no `tool_calls`, that is the only way to show one.
    """
    if not template.info.shows_tool_calls:
        return True

    def render(*messages: Mapping[str, Any]) -> RenderedText:
        conversation, tools = parse_conversation(messages, [dummy_chats.TOOL])
        return template.render(conversation, tools, variables=variables)

    try:
        prompt = render(dummy_chats.QUESTION).text
        reasoning_format = template.info.reasoning
        call = dict(dummy_chats.CALL_MESSAGE)
        if reasoning_format and not reasoning_format.is_closed(prompt):
            call["reasoning_content"] = "Hello"
        with_fields = render(dummy_chats.QUESTION, call, dummy_chats.RESULT_MESSAGE)
        reply_end = template.find_end_of_turn(with_fields, len(prompt))
        if reply_end is None or not with_fields.text.startswith(prompt):
            return False
        text = template.reasoning_prefill(prompt) + with_fields.text[len(prompt) : reply_end]
        reply = {"role": "assistant", "content": text}
        result = {"role": "tool", "content": dummy_chats.RESULT_MARK}
        # DeepSeek's templates write the results of a later round otherwise, if its call is text.
        as_text = render(dummy_chats.QUESTION, *[reply, result] * 2)
        return as_text == render(dummy_chats.QUESTION, *[call, dummy_chats.RESULT_MESSAGE] * 2)
    except UserError:
        return False
