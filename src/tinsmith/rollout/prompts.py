"""Makes the tokens that the model sees of a conversation, keeping the ids of the replies that it drew."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinsmith.chat.loose import read_conversation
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


class Prompter:
    """The template alone decides a prompt's text. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template = template_of(tokenizer)
        self.template.check([], [], variables)
        self._variables = variables

    def prompt(
        self, messages: Messages, tools: Sequence[Mapping[str, Any]] = (), known: Sequence[Spelled] = ()
    ) -> Spelled:
        """It starts with the tokens of the longest `known` text that it starts with, and only the rest is encoded."""
        text = self.template.render(*read_conversation(messages, tools), variables=self._variables)
        start = max((each for each in known if text.startswith(each.text)), key=lambda e: len(e.text), default=None)
        if start is None:
            return Spelled(text, np.array(self.tokenizer.encode(text), np.int64))
        rest = np.array(encode_continuation(self.tokenizer, text[len(start.text) :]), np.int64)
        return Spelled(text, np.concatenate([start.tokens, rest]))
