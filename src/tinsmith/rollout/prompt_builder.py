"""Tokenizes each turn's prompt so that earlier replies keep the token ids that were sampled.

Encoding a reply's text again may give other tokens than the model sampled. Training would then see
a context that the model never had, and consecutive turns could not be joined into one sequence.
The same goes for a tool call that the template spells otherwise than the model did.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinsmith.chat.dataset_messages import parse_conversation
from tinsmith.chat.escaping import RenderedText
from tinsmith.chat.introspection.reasoning_format import NOT_SHOWN
from tinsmith.chat.messages import Message, TextPart, ToolSchema
from tinsmith.chat.pretemplated import is_templated
from tinsmith.chat.reply_parser import BrokenCall, Part, Reasoning, ReplyFormat
from tinsmith.chat.template import get_chat_template
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Messages
from tinsmith.core.training import Array
from tinsmith.rollout.sampled_messages import (
    as_message,
    count_results,
    one_call_each,
    takes_calls_as_text,
)


@dataclass(frozen=True, eq=False)
class TokenizedText:
    """A text as the template writes it, and the tokens that stand for it.

    They decode to that text, except that the model's own tool calls are spelled as it spelled them.
    """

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


_NO_TEXT = TokenizedText("", np.empty(0, np.int64))


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenizedPrompt(TokenizedText):
    """A turn's prompt, and how to parse the reply to it."""

    reply_format: ReplyFormat
    num_messages: int


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenizedTurn(TokenizedText):
    """A prompt, followed by the tokens that the model sampled after it."""

    reply_start: int  # the offset in `text`
    message_index: int  # the reply's place in its conversation
    content: str  # the text of the reply's message, which begins with any prefill
    parts: Sequence[Part] = ()


class PromptBuilder:
    """Builds the prompts that a chat template gives. It is thread-safe.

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
        known: Sequence[TokenizedTurn] = (),
        must_call: bool | str = False,
        *,
        max_tokens: int | None = None,
        is_row: bool = False,
    ) -> TokenizedPrompt:
        """Renders and tokenizes a conversation.

        The tokens of the longest `known` turn that the prompt starts with are reused, and only the
        rest is encoded. A prompt far over `max_tokens` raises `TooLongError`. A data set's row
        (`is_row`) raises `UserError` if it has been through the chat template already.

        `must_call` makes the reply a tool call: of the tool that it names or, if True, of any.
        """
        template = self.template
        conversation, schemas = parse_conversation(messages, tools)
        if is_row:
            template.pretemplated_detector.refuse_undeclared(conversation)
        sampled_turns = _find_sampled(conversation, known)
        for index, turn in sampled_turns.items():
            num_results = count_results(conversation, index)
            conversation[index] = self._sampled_message(turn, conversation[index], num_results)
        rendered = self._render(conversation, schemas, sampled_turns.keys(), max_tokens)
        call_prefill = template.tool_call_prefill(rendered.text, schemas, must_call)
        prefill = template.reasoning_prefill(rendered.text) + call_prefill.text
        reply_format = template.reply_format(schemas, prefill)
        rendered += call_prefill

        prefixes: list[TokenizedText] = [each for each in known if each.is_prefix_of(rendered)]
        for index, turn in reversed(sampled_turns.items()):
            respelled = self._as_rendered(turn, index, conversation[index], rendered)
            if respelled:
                prefixes.append(respelled)
                break
        prefix = max(prefixes, key=lambda each: len(each.text), default=_NO_TEXT)
        rest = rendered.after(len(prefix.text))
        new_tokens = template.escaper.encode(rest, continuation=bool(prefix.text))
        return TokenizedPrompt(
            rendered.text,
            np.concatenate([prefix.tokens, np.array(new_tokens, np.int64)]),
            tuple(each for each in rendered.escaped if each not in prefix.sampled_delimiters),
            prefix.sampled_delimiters,
            reply_format=reply_format,
            num_messages=len(conversation),
        )

    def append_reply(self, prompt: TokenizedPrompt, reply_tokens: Array) -> TokenizedTurn:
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
        return TokenizedTurn(
            joined.text,
            tokens,
            joined.escaped,
            sampled_delimiters,
            reply_start=len(prompt.text),
            message_index=prompt.num_messages,
            content=prompt.reply_format.prefill + reply.text,
        )

    @functools.cached_property
    def _takes_calls_as_text(self) -> bool:
        return takes_calls_as_text(self.template, self.variables)

    def _render(
        self,
        conversation: Sequence[Message],
        tools: Sequence[ToolSchema],
        sampled_indices: Collection[int],
        max_tokens: int | None,
    ) -> RenderedText:
        """Renders a conversation, in which the model's own replies are never refused.

        Each was trained as it was sampled, so nothing is lost if the template leaves some out.
        """
        to_split = sampled_indices if self.template.info.takes_one_call else ()
        messages: list[Message] = []
        own_indices = set()
        for index, group in enumerate(one_call_each(conversation, to_split)):
            if index in sampled_indices:
                own_indices.add(len(messages))
            messages += group
        return self.template.render(
            messages,
            tools,
            variables=self.variables,
            max_tokens=max_tokens,
            already_shown=own_indices,
        )

    def _sampled_message(self, turn: TokenizedTurn, message: Message, num_results: int) -> Message:
        """Returns a turn's reply in the form that the template needs, given that reply as text."""
        info = self.template.info
        if any(isinstance(part, ToolCall | BrokenCall) for part in turn.parts):
            needs_fields = num_results > 0 and not self._takes_calls_as_text
        else:
            # A template's own way of cutting reasoning out of a text may leave some behind.
            never_shown = info.reasoning is not None and info.reasoning.place == NOT_SHOWN
            needs_fields = never_shown and any(isinstance(part, Reasoning) for part in turn.parts)
        if turn.parts and (needs_fields or info.answer_header):
            message = as_message(turn.parts, num_results)
        text = message.text.removeprefix(info.answer_space)
        if not (text or message.tool_calls or info.takes_empty_reply):
            text = " "
        content = [TextPart(type="text", text=text)]
        return message.model_copy(update={"content": content})

    def _as_rendered(
        self, turn: TokenizedTurn, index: int, message: Message, rendered: RenderedText
    ) -> TokenizedText | None:
        """Returns a turn's tokens with the template's spelling of its calls as their text.

        `message` was rendered for the turn's reply, at `index`. Returns None if the template has
        changed more than the spelling, as by dropping the reasoning or rewriting the prompt.
        """
        info = self.template.info
        is_in_place = index == turn.message_index
        if not (is_in_place and message.tool_calls and info.ends.past_call_has_stop):
            return None
        if info.takes_one_call and len(message.tool_calls) > 1:
            return None
        if turn.is_prefix_of(rendered):
            return turn
        start = turn.reply_start
        before = RenderedText(turn.text, turn.escaped).before(start)
        sampled_delimiters = frozenset(each for each in turn.sampled_delimiters if each < start)
        prompt = TokenizedText(before.text, turn.tokens, before.escaped, sampled_delimiters)
        end = self.template.find_end_of_turn(rendered, start)
        if end is None or not prompt.is_prefix_of(rendered):
            return None
        texts = (message.reasoning_content or "", message.text)
        if not all(text.strip() in rendered.text[start:end] for text in texts):
            return None
        spelled = rendered.before(end)
        return TokenizedText(spelled.text, turn.tokens, spelled.escaped, sampled_delimiters)


def _find_sampled(
    conversation: Sequence[Message], known: Sequence[TokenizedTurn]
) -> dict[int, TokenizedTurn]:
    """Returns the turn behind each message that is a reply as it was sampled, by its index."""
    by_content = {turn.content: turn for turn in known}
    by_place = {(turn.message_index, turn.content): turn for turn in known}
    turns = {}
    for index, message in enumerate(conversation):
        if index == 1 and is_templated(conversation[0]):
            continue  # The reply to a templated prompt is appended as it is, with no template.
        if message.role == "assistant" and not (message.tool_calls or message.reasoning_content):
            turn = by_place.get((index, message.text)) or by_content.get(message.text)
            if turn:
                turns[index] = turn
    return turns
