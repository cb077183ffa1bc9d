"""Dummy replies as a chat template writes them, on which a response template is tried."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tinsmith.chat.detokenize import shared_start
from tinsmith.chat.introspection.dummy_chats import MARK, MARKED_ANSWER, DummyRenderer
from tinsmith.chat.introspection.reasoning_format import NOT_SHOWN
from tinsmith.chat.introspection.template_info import TemplateInfo
from tinsmith.chat.reply_parser import Content, Part, Reasoning, ReplyFormat, ReplyParser
from tinsmith.chat.response_template import ResponseTemplate
from tinsmith.chat.tool_calls import ToolCall

TOOL_NAME = "look_up"
FIRST_KEY = "chapter"  # It is also the first in the alphabet, by which some templates sort.

_QUESTION_MARK = "zqquestion"
_QUESTION = {"role": "user", "content": _QUESTION_MARK}
_REASONING = "zqthought"
_PARAMETERS = {
    "type": "object",
    "properties": {
        FIRST_KEY: {"type": "string", "description": "Any."},
        "code": {"type": "string", "description": "Any."},
        "count": {"type": "integer", "description": "Any."},
    },
    "required": [],
}
_TOOL = {
    "type": "function",
    "function": {"name": TOOL_NAME, "description": "Finds a word.", "parameters": _PARAMETERS},
}
_CALL = ToolCall(TOOL_NAME, {FIRST_KEY: MARK}, "a1b2c3d4e")
_CALL_WITHOUT_ARGUMENTS = ToolCall(TOOL_NAME, {}, "f5g6h7i8j")
_TYPED_CALL = ToolCall(
    TOOL_NAME, {FIRST_KEY: "123", "code": f"  {MARK}\n\n    pass\n", "count": 3}, "k9l0m1n2o"
)
# A reply follows its prompt only in the mode that it was written for.
_MODES: Sequence[Mapping[str, Any]] = (
    {},
    {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"},
    {"enable_thinking": False, "thinking": False, "thinking_mode": "chat"},
)
_PARTIAL_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


@dataclass(frozen=True)
class DummyReply:
    """The end of a prompt, the text that a model would write after it, and what that text says."""

    prompt: str
    text: str
    reasoning: str = ""
    content: str = ""
    calls: Sequence[ToolCall] = ()

    def parse(self, template: ResponseTemplate | None) -> list[Part]:
        prefill = template.opened_reasoning(self.prompt) if template else ""
        reply_format = ReplyFormat(template, {TOOL_NAME: _PARAMETERS}, prefill)
        return ReplyParser(reply_format).push(self.text, "stop")

    def is_read_by(self, template: ResponseTemplate | None, *, to_the_end: bool = False) -> bool:
        """Returns whether parsing gives back what the reply says.

        Unless `to_the_end`, more may follow the content, since a turn's end may be plain text.
        """
        parts = self.parse(template)
        reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
        content = "".join(part.text for part in parts if isinstance(part, Content)).strip()
        calls = [part for part in parts if not isinstance(part, Reasoning | Content)]
        has_content = content == self.content if to_the_end else content.startswith(self.content)
        return has_content and reasoning == self.reasoning and calls == list(self.calls)


@dataclass
class DummyReplies:
    """Each kind of reply, in every mode in which the template writes it. A list may be empty."""

    answer: list[DummyReply] = field(default_factory=list)
    reasoning: list[DummyReply] = field(default_factory=list)
    unfinished_reasoning: list[DummyReply] = field(default_factory=list)
    call: list[DummyReply] = field(default_factory=list)
    call_without_arguments: list[DummyReply] = field(default_factory=list)
    typed_call: list[DummyReply] = field(default_factory=list)
    two_calls: list[DummyReply] = field(default_factory=list)


def write_dummy_replies(renderer: DummyRenderer, info: TemplateInfo) -> DummyReplies:
    """Has the chat template write each kind of reply."""
    replies = DummyReplies()
    for variables in _MODES:
        writer = _Writer(renderer, variables, info)
        replies.answer += writer.write(content=MARK)
        replies.call += writer.write(calls=[_CALL])
        replies.call_without_arguments += writer.write(calls=[_CALL_WITHOUT_ARGUMENTS])
        replies.typed_call += writer.write(calls=[_TYPED_CALL])
        replies.two_calls += writer.write(calls=[_CALL, _CALL_WITHOUT_ARGUMENTS])
        if info.reasoning and info.reasoning.place != NOT_SHOWN:
            # Some templates show reasoning only before a call.
            before_answer = writer.write(reasoning=_REASONING, content=MARK)
            replies.reasoning += before_answer or writer.write(reasoning=_REASONING, calls=[_CALL])
    for reply in replies.reasoning:
        text = reply.text.partition(_REASONING)[0] + _REASONING
        replies.unfinished_reasoning.append(DummyReply(reply.prompt, text, _REASONING))
    return replies


@dataclass(frozen=True)
class _Writer:
    """Writes dummy replies in one mode of a template."""

    renderer: DummyRenderer
    variables: Mapping[str, Any]
    info: TemplateInfo

    def write(
        self, reasoning: str = "", content: str = "", calls: Sequence[ToolCall] = ()
    ) -> list[DummyReply]:
        """Returns the reply in a list, which is empty if the template leaves some of it out."""
        message: dict[str, Any] = {**MARKED_ANSWER, "content": content}
        if reasoning and self.info.reasoning:
            message |= self.info.reasoning.message_fields(reasoning, content)
        if calls:
            message["tool_calls"] = [_to_openai(call) for call in calls]
        options = {"variables": self.variables, "tools": [_TOOL] if calls else []}
        prompt = self.renderer.render(_QUESTION, add_generation_prompt=True, **options)
        prompt = prompt.partition(_QUESTION_MARK)[2]
        chat = self.renderer.render(_QUESTION, message, **options).partition(_QUESTION_MARK)[2]
        # The two may part within a tag, as `<think>` and `<tool_call>` do.
        shared = _PARTIAL_TAG.sub("", shared_start(prompt, chat))
        text = self.info.ends.up_to_stop(self.renderer.tokenizer, chat.removeprefix(shared))
        if reasoning not in text or content not in text or text.count(TOOL_NAME) < len(calls):
            return []
        return [DummyReply(shared, text, reasoning, content, calls)]


def _to_openai(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
