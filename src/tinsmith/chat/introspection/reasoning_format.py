"""Finds where a chat template takes an assistant's reasoning, and the markup around it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tinsmith.chat.introspection.dummy_chats import (
    CALL_MESSAGE,
    MARK,
    MARKED_ANSWER,
    QUESTION,
    DummyRenderer,
    before_mark,
)
from tinsmith.chat.messages import REASONING_FIELDS
from tinsmith.chat.reply_parser import END_THINK, THINK

# The values of `ReasoningFormat.place` that are not the name of a message's field.
IN_TEXT = "in the text"
NOT_SHOWN = "nowhere"  # The model writes reasoning, but the template cuts it from every message.
_IN_CONTENT_PART = "in a content part"
_AFTER_OPENER = "in the text, after the opening tag that the template writes"

# The markup around reasoning that some templates only pass on or cut out: the usual, and Gemma's.
_MARKUP_IN_TEXT = [(f"{THINK}\n", f"\n{END_THINK}\n\n"), ("<|channel>thought\n", "\n<channel|>")]

_REASONING_MARK = "zqthought"
_THINKING_ON = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}


@dataclass(frozen=True)
class ReasoningFormat:
    """How a template writes a reply with reasoning: `before`, the reasoning, `after`, the answer.

    `before` and `after` are empty if the template did not reveal them.
    """

    # Where the template reads reasoning: the name of a message's field, or a constant above.
    place: str
    before: str = f"{THINK}\n"
    after: str = f"\n{END_THINK}\n\n"
    # Whether reasoning that is left in a message's text would be rendered wrongly.
    needs_split: bool = False

    def split(self, text: str) -> tuple[str | None, str]:
        """Returns the reasoning that a reply begins with (or None), and the rest of the reply.

        The reasoning may lack its closing tag, or its opening tag if the prompt had that.
        """
        start_tag = self.before.strip()
        end_tag = self.after.strip()
        if not (start_tag and end_tag):
            return None, text
        reasoning, has_end_tag, answer = text.partition(end_tag)
        if reasoning.lstrip().startswith(start_tag):
            space_after_start = self.before.partition(start_tag)[2]
            reasoning = reasoning.lstrip().removeprefix(start_tag).removeprefix(space_after_start)
        else:
            # Without an opening tag, only a closing tag at a line break counts.
            is_at_line_break = reasoning.endswith("\n") or answer.startswith("\n")
            if not has_end_tag or start_tag in reasoning or not is_at_line_break:
                return None, text
        space_before_end, _, space_after_end = self.after.partition(end_tag)
        return reasoning.removesuffix(space_before_end), answer.removeprefix(space_after_end)

    def message_fields(self, reasoning: str, answer: str) -> dict[str, Any]:
        """Returns the fields of an assistant message, as the template expects to read them."""
        if self.place == IN_TEXT:
            return {"content": self.before + reasoning + self.after + answer}
        if self.place == _AFTER_OPENER:
            return {"content": reasoning + self.after + answer}
        if self.place == NOT_SHOWN:
            return {"content": answer}
        if self.place == _IN_CONTENT_PART:
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": answer}]
            return {"content": parts}
        return {"content": answer, self.place: reasoning}

    def is_open(self, prompt: str) -> bool:
        """Returns whether the prompt ends by opening the reasoning for the model."""
        start_tag = self.before.strip()
        return bool(start_tag) and prompt.rstrip().endswith(start_tag)

    def is_closed(self, prompt: str) -> bool:
        """Returns whether the prompt ends by closing the reasoning, so the model can write none."""
        end_tag = self.after.strip()
        return bool(end_tag) and prompt.rstrip().endswith(end_tag)


def find_reasoning_format(
    renderer: DummyRenderer, delimiters: Collection[int]
) -> ReasoningFormat | None:
    """Returns the template's reasoning format, or None if it has no place for reasoning."""
    return (
        _find_format_before_answer(renderer, delimiters)
        or _find_format_before_tool_call(renderer)
        or _find_format_in_text(renderer)
    )


def _dummy_reply(reasoning_format: ReasoningFormat) -> dict[str, Any]:
    return MARKED_ANSWER | reasoning_format.message_fields(_REASONING_MARK, MARK)


def _find_format_before_answer(
    renderer: DummyRenderer, delimiters: Collection[int]
) -> ReasoningFormat | None:
    """Looks for a field or content part whose reasoning the template shows before an answer."""
    for place in (*REASONING_FIELDS, _IN_CONTENT_PART):
        reply = _dummy_reply(ReasoningFormat(place))
        candidates = []
        for variables in ({}, _THINKING_ON):
            text = renderer.render(QUESTION, reply, variables=variables)
            # A template that expects a string prints a list of parts as Python or JSON would.
            is_printed_as_list = f"'{_REASONING_MARK}'" in text or f'"{_REASONING_MARK}"' in text
            if _REASONING_MARK in text and not is_printed_as_list:
                candidates.append(_read_markup(renderer, delimiters, place, text, variables))
        if candidates:
            return next((each for each in candidates if each.before), candidates[0])
    return None


def _find_format_before_tool_call(renderer: DummyRenderer) -> ReasoningFormat | None:
    """Looks for a field whose reasoning the template shows only before a tool call."""
    for place in REASONING_FIELDS:
        reply = {**CALL_MESSAGE, place: _REASONING_MARK}
        text = renderer.render(QUESTION, reply, variables=_THINKING_ON)
        head, is_shown, tail = text.partition(_REASONING_MARK)
        if not is_shown:
            continue
        prompt = renderer.render(QUESTION, variables=_THINKING_ON, add_generation_prompt=True)
        without_reasoning = renderer.render(QUESTION, CALL_MESSAGE, variables=_THINKING_ON)
        call = without_reasoning.removeprefix(prompt)
        if head.startswith(prompt) and tail.endswith(call):
            return ReasoningFormat(place, head.removeprefix(prompt), tail.removesuffix(call))
        return ReasoningFormat(place, "", "")
    return None


def _find_format_in_text(renderer: DummyRenderer) -> ReasoningFormat | None:
    """Returns the format of a template that knows reasoning only as part of a message's text."""
    source = renderer.tokenizer.chat_template
    markups = _MARKUP_IN_TEXT
    # DeepSeek-V3.1 closes the reasoning straight before each answer, with no white space.
    if before_mark(renderer.render(QUESTION, MARKED_ANSWER)).endswith(END_THINK):
        markups = [(THINK, END_THINK)]
    for before, after in markups:
        if before.strip() in source or after.strip() in source:
            reply = _dummy_reply(ReasoningFormat(IN_TEXT, before, after))
            text = renderer.render(QUESTION, reply, variables=_THINKING_ON)
            if _REASONING_MARK not in text:
                return ReasoningFormat(NOT_SHOWN, before, after)
            if before + before + _REASONING_MARK in text:
                return ReasoningFormat(_AFTER_OPENER, before, after, needs_split=True)
            return ReasoningFormat(IN_TEXT, before, after)
    return None


def _read_markup(
    renderer: DummyRenderer,
    delimiters: Collection[int],
    place: str,
    text: str,
    variables: dict[str, Any],
) -> ReasoningFormat:
    """Reads the markup around the reasoning from `text`, which is a rendered dummy reply."""
    head, _, tail = text.partition(_REASONING_MARK)
    prompt = renderer.render(QUESTION, variables=variables, add_generation_prompt=True)
    if head.rstrip().endswith(THINK):
        before = head[head.rindex(THINK) :]
    elif head.startswith(prompt):
        before = head.removeprefix(prompt)
    else:
        before = ""
    if not before.strip() or MARK not in tail:
        return ReasoningFormat(place, "", "")
    after = before_mark(tail)

    def render_last_and_earlier(reasoning_place: str) -> tuple[str, str]:
        reply = _dummy_reply(ReasoningFormat(reasoning_place, before, after))
        as_last_turn = renderer.render(QUESTION, reply, variables=variables)
        as_earlier_turn = renderer.render(QUESTION, reply, QUESTION, variables=variables)
        return as_last_turn, as_earlier_turn

    # A delimiter in a message's text is encoded as text, so markup that has one must be written by
    # the template.
    has_delimiter = any(token in delimiters for token in renderer.added_tokens_in(before + after))
    differs_in_text = render_last_and_earlier(place) != render_last_and_earlier(IN_TEXT)
    return ReasoningFormat(place, before, after, needs_split=has_delimiter or differs_in_text)
