"""Finds where a chat template takes an assistant's reasoning, and puts a message's reasoning there."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from tinsmith.chat.introspection import dummy_chats
from tinsmith.chat.messages import REASONING_FIELDS
from tinsmith.chat.reply_parser import END_THINK, THINK

IN_TEXT = "in the text"
NOT_SHOWN = "nowhere"  # the model writes it, but the template cuts it out of every message
_IN_A_PART = "in a content part"

_THOUGHT = "zqthought"
_THINKING_ON = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply with reasoning is written as `before`, the reasoning, `after` and the answer.

    `before` and `after` are empty where the template did not reveal them.
    """

    place: str  # the name of a message's field, or one of the places above
    before: str = f"{THINK}\n"
    after: str = f"\n{END_THINK}\n\n"
    needs_split: bool = False  # reasoning that is left in the text would be rendered wrongly

    def split(self, text: str) -> tuple[str | None, str]:
        """Returns the reasoning that a reply begins with, if any, and the rest. Reasoning may lack its end."""
        opener = self.before.strip()
        closer = self.after.strip()
        if not (opener and closer):
            return None, text
        thought, closed, answer = text.partition(closer)
        if thought.lstrip().startswith(opener):
            thought = (
                thought.lstrip().removeprefix(opener).removeprefix(self.before.partition(opener)[2])
            )
        elif (
            not closed
            or opener in thought
            or not (thought.endswith("\n") or answer.startswith("\n"))
        ):
            return (
                None,
                text,
            )  # without an opener, which a prompt may have held, only a closer at a line break counts
        space_before, _, space_after = self.after.partition(closer)
        return thought.removesuffix(space_before), answer.removeprefix(space_after)

    def fields(self, reasoning: str, answer: str) -> dict[str, Any]:
        """Returns the content and the other fields in which the template reads this reply."""
        if self.place == IN_TEXT:
            return {"content": self.before + reasoning + self.after + answer}
        if self.place == NOT_SHOWN:
            return {"content": answer}
        if self.place == _IN_A_PART:
            return {
                "content": [
                    {"type": "thinking", "thinking": reasoning},
                    {"type": "text", "text": answer},
                ]
            }
        return {"content": answer, self.place: reasoning}

    def is_open(self, prompt: str) -> bool:
        """Says whether the prompt has opened the reasoning for the model."""
        return bool(self.before.strip()) and prompt.rstrip().endswith(self.before.strip())

    def is_closed(self, prompt: str) -> bool:
        """Says whether the prompt has ended the reasoning, so that the model can write none."""
        return bool(self.after.strip()) and prompt.rstrip().endswith(self.after.strip())


def find_reasoning_format(
    prober: dummy_chats.Prober, delimiters: Collection[int]
) -> ReasoningFormat | None:
    """Returns None if the template has no place for reasoning."""
    for place in (*REASONING_FIELDS, _IN_A_PART):
        reply = dummy_chats.MARKED_ANSWER | ReasoningFormat(place).fields(
            _THOUGHT, dummy_chats.MARK
        )
        found = []
        for variables in ({}, _THINKING_ON):
            text = prober.render(dummy_chats.QUESTION, reply, variables=variables)
            is_printed_as_list = f"'{_THOUGHT}'" in text or f'"{_THOUGHT}"' in text
            if _THOUGHT in text and not is_printed_as_list:
                found.append(_format_of(prober, delimiters, place, text, variables))
        if found:
            return next((each for each in found if each.before), found[0])
    for place in REASONING_FIELDS:
        text = prober.render(
            dummy_chats.QUESTION, {**dummy_chats.CALLING, place: _THOUGHT}, variables=_THINKING_ON
        )
        if _THOUGHT in text:
            return _format_before_a_call(prober, place, text)
    source = prober.tokenizer.chat_template
    if THINK not in source and END_THINK not in source:
        return None
    reply = dummy_chats.MARKED_ANSWER | ReasoningFormat(IN_TEXT).fields(_THOUGHT, dummy_chats.MARK)
    return ReasoningFormat(
        IN_TEXT if _THOUGHT in prober.render(dummy_chats.QUESTION, reply) else NOT_SHOWN
    )


def _format_before_a_call(prober: dummy_chats.Prober, place: str, text: str) -> ReasoningFormat:
    """Reads the markup off `text`, from a template that shows reasoning only where a tool call follows it."""
    head, _, tail = text.partition(_THOUGHT)
    prompt = prober.render(dummy_chats.QUESTION, variables=_THINKING_ON, add_generation_prompt=True)
    call = prober.render(
        dummy_chats.QUESTION, dummy_chats.CALLING, variables=_THINKING_ON
    ).removeprefix(prompt)
    if head.startswith(prompt) and tail.endswith(call):
        return ReasoningFormat(place, head.removeprefix(prompt), tail.removesuffix(call))
    return ReasoningFormat(place, "", "")


def _format_of(
    prober: dummy_chats.Prober,
    delimiters: Collection[int],
    place: str,
    text: str,
    variables: dict[str, Any],
) -> ReasoningFormat:
    """Reads the markup off `text`, in which the template has rendered a reply with reasoning."""
    head, _, tail = text.partition(_THOUGHT)
    prompt = prober.render(dummy_chats.QUESTION, variables=variables, add_generation_prompt=True)
    if head.rstrip().endswith(THINK):
        before = head[head.rindex(THINK) :]
    else:
        before = head.removeprefix(prompt) if head.startswith(prompt) else ""
    if not before.strip() or dummy_chats.MARK not in tail:
        return ReasoningFormat(place, "", "")
    found = ReasoningFormat(place, before, tail.partition(dummy_chats.MARK)[0])

    def rendered(form: ReasoningFormat) -> list[str]:
        reply = dummy_chats.MARKED_ANSWER | form.fields(_THOUGHT, dummy_chats.MARK)
        chats = ([dummy_chats.QUESTION, reply], [dummy_chats.QUESTION, reply, dummy_chats.QUESTION])
        return [prober.render(*chat, variables=variables) for chat in chats]

    # A delimiter in a message's text would stay text, so markup that has one must come from the template.
    has_delimiter = any(
        token in delimiters for token in prober.added_tokens(found.before + found.after)
    )
    return replace(
        found,
        needs_split=has_delimiter or rendered(found) != rendered(replace(found, place=IN_TEXT)),
    )
