"""Tokenizes each turn's prompt so that earlier replies keep the token ids that were sampled.

Encoding a reply's text again may give other tokens than the model sampled. Training would then see
a context that the model never had, and consecutive turns could not be joined into one sequence.
"""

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
class TokenizedText:
    """A text, and one of the many token sequences that decode to it."""

    text: str
    tokens: Array
    # The offsets in `text` of the delimiters that are encoded as ordinary text.
    escaped: tuple[int, ...] = ()
    # The offsets of the delimiters that the model sampled as their own tokens.
    sampled_delimiters: frozenset[int] = frozenset()

    def is_prefix_of(self, rendered: RenderedText) -> bool:
        """Returns whether these tokens can stand for the start of a rendered text.

        Both must have the same delimiters as ordinary text. Sampled delimiters are an exception:
        they come back within a message, and so are escaped in the rendered text.
        """
        if not rendered.text.startswith(self.text):
            return False
        escaped = tuple(
            offset
            for offset in rendered.escaped
            if offset < len(self.text) and offset not in self.sampled_delimiters
        )
        return escaped == self.escaped


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenizedPrompt(TokenizedText):
    """A turn's prompt, and how to parse the reply to it."""

    reply_format: ReplyFormat


class PromptBuilder:
    """Builds prompts whose text is decided by the chat template alone. It is thread-safe.

    `variables` are the template's, from `rollout.chat_template_kwargs`.
    """

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template = get_chat_template(tokenizer)
        self.template.check_variables(variables)
        self.variables = variables

    def prompt(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] = (),
        known: Sequence[TokenizedText] = (),
        must_call: bool | str = False,
        *,
        max_tokens: int | None = None,
        is_row: bool = False,
    ) -> TokenizedPrompt:
        """Renders and tokenizes a conversation.

        The tokens of the longest `known` text that the prompt starts with are reused, and only the
        rest is encoded. A prompt far over `max_tokens` raises `TooLongError`. A data set's row
        (`is_row`) raises `UserError` if it has been through the chat template already.

        `must_call` makes the reply a tool call: of the tool that it names or, if True, of any.
        """
        template = self.template
        conversation, schemas = parse_conversation(messages, tools)
        if is_row:
            template.pretemplated_detector.refuse_undeclared(conversation)
        rendered = template.render(
            conversation, schemas, variables=self.variables, max_tokens=max_tokens
        )
        call_prefill = template.tool_call_prefill(rendered.text, schemas, must_call)
        prefill = template.reasoning_prefill(rendered.text) + call_prefill
        reply_format = template.reply_format(schemas, prefill)
        rendered += template.escaper.as_text(call_prefill)

        prefixes = [each for each in known if each.is_prefix_of(rendered)]
        if not prefixes:
            tokens = np.array(template.escaper.encode(rendered), np.int64)
            return TokenizedPrompt(
                rendered.text, tokens, rendered.escaped, reply_format=reply_format
            )
        prefix = max(prefixes, key=lambda each: len(each.text))
        new_tokens = template.escaper.encode(rendered.after(len(prefix.text)), continuation=True)
        tokens = np.concatenate([prefix.tokens, np.array(new_tokens, np.int64)])
        escaped = tuple(each for each in rendered.escaped if each not in prefix.sampled_delimiters)
        return TokenizedPrompt(
            rendered.text, tokens, escaped, prefix.sampled_delimiters, reply_format=reply_format
        )

    def append_reply(self, prompt: TokenizedPrompt, reply_tokens: Array) -> TokenizedText:
        """Returns the prompt followed by the tokens that the model sampled after it."""
        escaper = self.template.escaper
        reply = escaper.decode(reply_tokens.tolist())
        all_delimiters = set(escaper.as_text(reply.text).escaped)
        reply_delimiters = all_delimiters.difference(reply.escaped)
        sampled_delimiters = prompt.sampled_delimiters.union(
            len(prompt.text) + offset for offset in reply_delimiters
        )
        joined = RenderedText(prompt.text, prompt.escaped) + reply
        tokens = np.concatenate([prompt.tokens, reply_tokens])
        return TokenizedText(joined.text, tokens, joined.escaped, sampled_delimiters)
