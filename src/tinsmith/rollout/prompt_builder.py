"""Makes the tokens that the model sees of a conversation, keeping the ids of the replies that it drew."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinsmith.chat.dataset_messages import parse_conversation
from tinsmith.chat.escaping import RenderedText
from tinsmith.chat.reply_parser import ReplyFormat
from tinsmith.chat.template import get_chat_template
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Messages
from tinsmith.core.training import Array


@dataclass(frozen=True, eq=False)
class Spelled:
    """A text, and one of the many lists of tokens that spell it."""

    text: str
    tokens: Array
    escaped: tuple[int, ...] = ()  # the offsets of the delimiters that are spelled as ordinary text
    sampled_delimiters: frozenset[int] = (
        frozenset()
    )  # the offsets of those that the model wrote as their own tokens

    def begins(self, other: RenderedText) -> bool:
        """Says whether these tokens can stand for the start of the other text.

        Both must keep the same delimiters as text, apart from the sampled ones: those come back within a message.
        """
        if not other.text.startswith(self.text):
            return False
        shared = [offset for offset in other.escaped if offset < len(self.text)]
        return (
            tuple(offset for offset in shared if offset not in self.sampled_delimiters)
            == self.escaped
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Prompt(Spelled):
    reply: ReplyFormat


class PromptBuilder:
    """The template alone decides a prompt's text. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template = get_chat_template(tokenizer)
        self.template.check([], [], variables)
        self.variables = variables

    def prompt(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] = (),
        known: Sequence[Spelled] = (),
        must_call: bool | str = False,
        *,
        max_tokens: int | None = None,
        is_row: bool = False,
    ) -> Prompt:
        """Reuses the tokens of the longest `known` text that the prompt starts with, and encodes only the rest.

        A prompt far over `max_tokens` raises `TooLongError`. A data set's row is refused if it is already templated.
        """
        template = self.template
        conversation, offered = parse_conversation(messages, tools)
        if is_row:
            template.pretemplated_detector.refuse_undeclared(conversation)
        rendered = template.render(
            conversation, offered, variables=self.variables, max_tokens=max_tokens
        )
        forced = template.call_start(rendered.text, offered, must_call)
        reply = template.reply_format(offered, template.reasoning_prefill(rendered.text) + forced)
        rendered += template.escaper.as_text(forced)
        start = max(
            (each for each in known if each.begins(rendered)),
            key=lambda each: len(each.text),
            default=None,
        )
        if start is None:
            return Prompt(
                rendered.text,
                np.array(template.escaper.encode(rendered), np.int64),
                rendered.escaped,
                reply=reply,
            )
        rest = template.escaper.encode(rendered.after(len(start.text)), continuation=True)
        tokens = np.concatenate([start.tokens, np.array(rest, np.int64)])
        escaped = tuple(
            offset for offset in rendered.escaped if offset not in start.sampled_delimiters
        )
        return Prompt(rendered.text, tokens, escaped, start.sampled_delimiters, reply=reply)

    def extended(self, prompt: Prompt, sampled: Array) -> Spelled:
        """Returns the prompt followed by tokens that the model drew after it."""
        escaper = self.template.escaper
        written = escaper.as_sampled(sampled.tolist())
        whole_tokens = set(escaper.as_text(written.text).escaped).difference(written.escaped)
        delimiters = prompt.sampled_delimiters.union(
            len(prompt.text) + offset for offset in whole_tokens
        )
        whole = RenderedText(prompt.text, prompt.escaped) + written
        return Spelled(
            whole.text, np.concatenate([prompt.tokens, sampled]), whole.escaped, delimiters
        )
