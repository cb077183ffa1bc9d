"""Makes the tokens that the model sees of a conversation, keeping the ids of the replies that it drew."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinsmith.chat.loose import read_conversation
from tinsmith.chat.reply import ReplyFormat
from tinsmith.chat.template import template_of
from tinsmith.chat.text import encode_continuation
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Messages
from tinsmith.core.training import Array


@dataclass(frozen=True, eq=False)
class Spelled:
    """A text, and one of the many lists of tokens that spell it."""

    text: str
    tokens: Array


@dataclass(frozen=True, eq=False)
class Prompt(Spelled):
    reply: ReplyFormat


class Prompter:
    """The template alone decides a prompt's text. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template = template_of(tokenizer)
        self.template.check([], [], variables)
        self.variables = variables

    def prompt(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] = (),
        known: Sequence[Spelled] = (),
        must_call: bool | str = False,
    ) -> Prompt:
        """It starts with the tokens of the longest `known` text that it starts with, and only the rest is encoded."""
        conversation, offered = read_conversation(messages, tools)
        text = self.template.render(conversation, offered, variables=self.variables)
        forced = self.template.call_start(text, offered, must_call)
        text, reply = text + forced, self.template.reply_format(offered, self.template.opening(text) + forced)
        start = max((each for each in known if text.startswith(each.text)), key=lambda e: len(e.text), default=None)
        if start is None:
            return Prompt(text, np.array(self.tokenizer.encode(text), np.int64), reply)
        rest = np.array(encode_continuation(self.tokenizer, text[len(start.text) :]), np.int64)
        return Prompt(text, np.concatenate([start.tokens, rest]), reply)
