"""Finds out what a chat template supports, from what it makes of dummy conversations."""

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tinsmith.chat.introspection.delimiters import find_delimiters
from tinsmith.chat.introspection.dummy_chats import (
    CALL,
    CALL_MESSAGE,
    MARK,
    MARKED_ANSWER,
    MARKED_QUESTION,
    PARAMETERS,
    QUESTION,
    RESULT_MARK,
    RESULT_MESSAGE,
    TOOL,
    DummyRenderer,
    after_mark,
    before_mark,
)
from tinsmith.chat.introspection.reasoning_format import ReasoningFormat, find_reasoning_format
from tinsmith.chat.reply_parser import END_THINK, THINK
from tinsmith.chat.tool_calls import CALL_END, CALL_FORMATS, CALL_START, CallFormat


@dataclass(frozen=True)
class TemplateInfo:
    """What a chat template supports, and the markup that it writes."""

    # Every word in the template's source, which includes the variables and roles that it knows.
    source_words: frozenset[str]
    uses_think_tags: bool
    # Where the template takes an assistant's reasoning, or None if it has no place for it.
    reasoning: ReasoningFormat | None
    # Whether the template reads a message's content only as a list of parts.
    needs_content_parts: bool
    has_developer_role: bool
    shows_tools: bool
    shows_tool_calls: bool
    shows_tool_results: bool
    # None if the template writes tool calls in no format that we can parse.
    call_format: CallFormat | None
    # The text of each token that separates turns and roles, by token id.
    delimiters: Mapping[int, str]
    # Text with a delimiter that the model writes before its answer, such as a channel's name.
    answer_header: str
    # A delimiter that the model writes between its answer and the end of its turn.
    answer_footer: str
    end_of_turn: int | None
    image_token: int | None

    def strip_header_and_footer(self, answer: str) -> str:
        """Removes a sampled answer's header and footer, which the template writes itself."""
        return answer.removeprefix(self.answer_header).removesuffix(self.answer_footer)


def inspect_template(renderer: DummyRenderer) -> TemplateInfo:
    """Renders dummy conversations with a chat template, and returns what they reveal about it."""
    source = renderer.tokenizer.chat_template
    source_words = frozenset(re.findall(r"\w+", source))
    delimiters = find_delimiters(renderer)
    reasoning = find_reasoning_format(renderer, delimiters.keys())

    answered = renderer.render(QUESTION, MARKED_ANSWER)
    answer_footer, end_of_turn = _find_turn_ending(renderer, after_mark(answered), reasoning)
    tool_chat = renderer.render(QUESTION, CALL_MESSAGE, RESULT_MESSAGE, tools=[TOOL])
    developer_chat = renderer.render({**MARKED_QUESTION, "role": "developer"}, QUESTION)
    return TemplateInfo(
        source_words=source_words,
        uses_think_tags=THINK in source or END_THINK in source,
        reasoning=reasoning,
        needs_content_parts=renderer.needs_content_parts,
        has_developer_role="developer" in source_words and MARK in developer_chat,
        shows_tools=CALL.name in renderer.render(QUESTION, tools=[TOOL]),
        shows_tool_calls=MARK in tool_chat.replace(RESULT_MARK, ""),
        shows_tool_results=RESULT_MARK in tool_chat,
        call_format=_find_call_format(tool_chat),
        delimiters=delimiters,
        answer_header=_find_answer_header(renderer, before_mark(answered), delimiters.keys()),
        answer_footer=answer_footer,
        end_of_turn=end_of_turn,
        image_token=_find_image_token(renderer),
    )


def _find_answer_header(
    renderer: DummyRenderer, before_answer: str, delimiters: Collection[int]
) -> str:
    """Returns the text between the generation prompt and an answer, if it has a delimiter."""
    prompt = renderer.render(QUESTION, add_generation_prompt=True)
    if not before_answer.startswith(prompt):
        return ""
    header = before_answer.removeprefix(prompt)
    has_delimiter = any(token in delimiters for token in renderer.added_tokens_in(header))
    return header if has_delimiter else ""


def _find_turn_ending(
    renderer: DummyRenderer, after_answer: str, reasoning: ReasoningFormat | None
) -> tuple[str, int | None]:
    """Returns an answer's footer and the end-of-turn token, from the text after an answer."""
    tokenizer = renderer.tokenizer
    tokens = tokenizer.encode(after_answer)
    visible = [token for token in tokens if tokenizer.token_bytes(token).strip()]
    added = list(itertools.takewhile(tokenizer.is_added_token, visible))
    if not added:
        return "", None
    # A token that also ends the reasoning cannot be the one that ends the turn.
    if len(added) > 1 and reasoning and added[0] in renderer.added_tokens_in(reasoning.after):
        return tokenizer.added_tokens[added[0]].text, added[1]
    return "", added[0]


def _find_call_format(tool_chat: str) -> CallFormat | None:
    """Returns the format that parses the dummy call back out of a rendered chat, if one does."""
    body = tool_chat.rpartition(CALL_START)[2].partition(CALL_END)[0]
    for call_format in CALL_FORMATS:
        try:
            call = call_format.parse(body, {CALL.name: PARAMETERS})
        except ValueError:
            continue
        if call == CALL:
            return call_format
    return None


def _find_image_token(renderer: DummyRenderer) -> int | None:
    """Returns the token that stands for an image, or None if the template writes none."""
    content = [{"type": "image"}, {"type": "text", "text": "Hello"}]
    with_image = renderer.added_tokens_in(renderer.render({"role": "user", "content": content}))
    without_image = renderer.added_tokens_in(renderer.render(QUESTION))
    image_tokens = [token for token in with_image if token not in without_image]
    # If the template puts tokens on both sides of an image, the middle one is the image itself.
    return image_tokens[len(image_tokens) // 2] if image_tokens else None
