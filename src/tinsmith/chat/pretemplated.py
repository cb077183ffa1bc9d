"""Handles prompts that have been through the chat template before they reach the trainer.

A data source may declare its prompts `templated`, and they are then used as they are. A prompt that
looks templated without that declaration is refused, because it would be wrapped twice.
"""

import re
from collections.abc import Collection, Sequence

from tinsmith.chat.detokenize import any_of_pattern
from tinsmith.chat.introspection.dummy_chats import (
    MARK,
    MARKED_ANSWER,
    MARKED_QUESTION,
    QUESTION,
    SYSTEM,
    DummyRenderer,
    after_mark,
    before_mark,
)
from tinsmith.chat.messages import Message, ToolSchema
from tinsmith.core.errors import UserError
from tinsmith.core.rows import TEMPLATED

# Some templates open a turn with a tag that is not a token of its own, such as `### User:`.
_PLAIN_TEXT_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]|#+ \w+:"


def is_templated(message: Message) -> bool:
    """Returns whether the message's source has declared it a whole, already templated prompt."""
    return bool(message.model_extra and message.model_extra.get(TEMPLATED))


def check_templated(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> None:
    """Raises `UserError` if tools or messages would have to be rendered into a templated prompt."""
    is_only_first = is_templated(messages[0]) and not any(map(is_templated, messages[1:]))
    is_followed_by_plain_reply = len(messages) == 1 or (
        messages[1].role == "assistant" and not messages[1].tool_calls
    )
    if tools or not is_only_first or not is_followed_by_plain_reply:
        raise UserError(
            "a templated prompt is used as it is, so no tools and no other message can be added to "
            "it. Put them in its text, or give plain messages"
        )


class PretemplatedDetector:
    """Recognises one template's output by the tags that open a conversation or a user's turn."""

    def __init__(self, renderer: DummyRenderer, delimiters: Collection[str]) -> None:
        tag_pattern = re.compile(f"{any_of_pattern(delimiters)}|{_PLAIN_TEXT_TAG}")
        leading_tags = _find_leading_tags(renderer, tag_pattern)
        user_tags = _find_user_tag(renderer, tag_pattern)
        added_tokens = renderer.tokenizer.added_tokens.values()
        bos_and_eos = {token.text for token in added_tokens if token.is_bos_or_eos}

        opening_tags = sorted(leading_tags | user_tags)
        self._opening_pattern = re.compile(rf"\s*({any_of_pattern(opening_tags)})")
        self._role_tags = sorted((leading_tags - bos_and_eos) | user_tags) or opening_tags

        prompt = renderer.render(MARKED_QUESTION, add_generation_prompt=True)
        self._before_question = before_mark(prompt).strip()
        self._after_question = after_mark(prompt).strip()

    def refuse_undeclared(self, messages: Sequence[Message]) -> None:
        """Raises `UserError` if a row looks templated, and its source has not declared it so.

        Only the first message and the first user message are looked at.
        """
        if not messages:
            return
        user_messages = (message for message in messages if message.role == "user")
        first_user_message = next(user_messages, messages[0])
        self._refuse_if_templated(messages[0])
        if first_user_message is not messages[0]:
            self._refuse_if_templated(first_user_message)

    def _refuse_if_templated(self, message: Message) -> None:
        opening = self._template_opening(message.text)
        if opening and not is_templated(message):
            raise UserError(
                f"the prompt begins with {opening[:40]!r}, so it has been through the chat "
                "template already, and would be wrapped twice. To train on it as it is, give its "
                'source as {source = "FILE", templated = true}. Or give plain messages, or for SFT '
                "input_ids and loss_mask"
            )

    def _template_opening(self, text: str) -> str | None:
        """Returns the template's markup that the text begins with, or None if it has none."""
        match = self._opening_pattern.match(text)
        # BOS alone proves nothing, because `<s>` is also HTML.
        if match and any(tag in text for tag in self._role_tags):
            return match[1]
        # Plain words such as `User:` count only if the rest of the template's prompt is there too.
        begins_like_prompt = self._after_question and text.startswith(self._before_question)
        if begins_like_prompt and self._after_question in text:
            return self._before_question
        return None


def _find_leading_tags(renderer: DummyRenderer, tag_pattern: re.Pattern[str]) -> set[str]:
    """Returns the tags that a conversation starts with, with or without a system message."""
    tags = set()
    marked_system = {**SYSTEM, "content": MARK}
    for chat in ([MARKED_QUESTION], [marked_system, QUESTION]):
        head = before_mark(renderer.render(*chat)).lstrip()
        while match := tag_pattern.match(head):
            tags.add(match[0])
            head = head[match.end() :].lstrip()
    return tags


def _find_user_tag(renderer: DummyRenderer, tag_pattern: re.Pattern[str]) -> set[str]:
    """Returns a set of the tag that opens a later user turn, which is empty if there is none."""
    after_answer = after_mark(renderer.render(QUESTION, MARKED_ANSWER))
    after_question = after_mark(renderer.render(MARKED_QUESTION))
    closing_tags = tag_pattern.findall(after_answer) + tag_pattern.findall(after_question)

    # Between a reply and the next question come the tags that close one, then those that open the
    # other.
    chat = renderer.render(QUESTION, MARKED_ANSWER, MARKED_QUESTION)
    between = before_mark(after_mark(chat))
    opening_tags = [tag for tag in tag_pattern.findall(between) if tag not in closing_tags]
    return set(opening_tags[:1])
