"""Recognises a prompt that has been through the chat template already."""

import re
from collections.abc import Collection, Sequence

from tinsmith.chat.detokenize import any_of
from tinsmith.chat.introspection import dummy_chats
from tinsmith.chat.messages import Message, ToolSchema
from tinsmith.core.errors import UserError
from tinsmith.core.rows import TEMPLATED

# Some templates open a turn with a tag that is not a token of its own.
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]|#+ \w+:"


def is_templated(message: Message) -> bool:
    """Says whether its source has declared the message a whole prompt, to be used as it is."""
    return bool(message.model_extra and message.model_extra.get(TEMPLATED))


def check_templated(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> None:
    """Refuses whatever would have to be rendered within a templated prompt."""
    is_first = is_templated(messages[0]) and not any(map(is_templated, messages[1:]))
    is_answered = len(messages) == 1 or (
        messages[1].role == "assistant" and not messages[1].tool_calls
    )
    if tools or not is_first or not is_answered:
        raise UserError(
            "a templated prompt is used as it is, "
            "so no tools and no other message can be added to it. "
            "Put them in its text, or give plain messages"
        )


class Openers:
    """Holds the tags with which a template opens a conversation or a user's turn."""

    def __init__(self, prober: dummy_chats.Prober, delimiters: Collection[str]) -> None:
        tag = re.compile(f"{any_of(delimiters)}|{_TAG}")
        marked_system = {**dummy_chats.SYSTEM, "content": dummy_chats.MARK}
        leading: set[str] = set()
        for chat in ([dummy_chats.MARKED_QUESTION], [marked_system, dummy_chats.QUESTION]):
            head = prober.render(*chat).partition(dummy_chats.MARK)[0].lstrip()
            while match := tag.match(head):
                leading.add(match[0])
                head = head[match.end() :].lstrip()

        # Between a reply and the next question come the tags that close the one, and then those that open the other.
        closers = tag.findall(
            prober.render(dummy_chats.QUESTION, dummy_chats.MARKED_ANSWER).partition(
                dummy_chats.MARK
            )[2]
        )
        closers += tag.findall(
            prober.render(dummy_chats.MARKED_QUESTION).partition(dummy_chats.MARK)[2]
        )
        chat_text = prober.render(
            dummy_chats.QUESTION, dummy_chats.MARKED_ANSWER, dummy_chats.MARKED_QUESTION
        )
        between = chat_text.partition(dummy_chats.MARK)[2].partition(dummy_chats.MARK)[0]
        of_user = [each for each in tag.findall(between) if each not in closers][:1]

        framing = {
            token.text for token in prober.tokenizer.added_tokens.values() if token.is_bos_or_eos
        }
        self._all = tuple(sorted(leading.union(of_user)))
        self._of_roles = tuple(sorted((leading - framing).union(of_user))) or self._all
        self._start = re.compile(rf"\s*({any_of(self._all)})")

        before, _, after = prober.render(
            dummy_chats.MARKED_QUESTION, add_generation_prompt=True
        ).partition(dummy_chats.MARK)
        self._before_question = before.strip()
        self._after_question = after.strip()

    def refuse_undeclared(self, messages: Sequence[Message]) -> None:
        """Refuses a row whose first message, or first user's message, begins with an opener."""
        first_user = next(
            (index for index, message in enumerate(messages) if message.role == "user"), 0
        )
        for index in sorted({0, first_user}) if messages else ():
            opener = self._opener_of(messages[index].text)
            if opener and not is_templated(messages[index]):
                raise UserError(
                    f"the prompt begins with {opener[:40]!r}, "
                    "so it has been through the chat template already, and "
                    "would be wrapped twice. To train on it as it is, give its source as "
                    '{source = "FILE", templated = true}. Or give plain messages, '
                    "or for SFT input_ids and loss_mask"
                )

    def _opener_of(self, text: str) -> str | None:
        match = self._start.match(text)
        if match and any(
            opener in text for opener in self._of_roles
        ):  # BOS alone proves nothing: `<s>` is also HTML
            return match[1]
        # Nor do plain words such as `User:`, unless the rest of the template's prompt is there too.
        if (
            self._after_question
            and text.startswith(self._before_question)
            and self._after_question in text
        ):
            return self._before_question
        return None
