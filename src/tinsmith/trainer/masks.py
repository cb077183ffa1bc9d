"""Tokenises a supervised example, and marks the tokens that the assistant wrote."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tinsmith.chat.loose import read_conversation
from tinsmith.chat.messages import Message, Tool
from tinsmith.chat.reply import END_THINK, THINK
from tinsmith.chat.template import template_of
from tinsmith.chat.text import encode_continuation, spell
from tinsmith.core.errors import UserError, prefixed
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Conversation, Example, Tokenised
from tinsmith.core.training import Array
from tinsmith.rollout.trajectory import Segment, join_turns

_MARK = "zqprobe"
_QUESTION = Message.model_validate({"role": "user", "content": "Hello"})
_MARKED_REPLY = Message.model_validate({"role": "assistant", "content": _MARK})


def tokenise(
    example: Example, tokenizer: Tokenizer, *, train_on: Literal["all", "last"], variables: Mapping[str, Any]
) -> list[Segment]:
    """Each reply follows the prompt that the model would be given for it. Empty if there is nothing to train on."""
    with prefixed(example.origin or "a row"):
        if isinstance(example, Tokenised):
            return _as_given(example, train_on)
        return _of_conversation(example, tokenizer, train_on, variables)


def _as_given(example: Tokenised, train_on: str) -> list[Segment]:
    tokens, targets = np.array(example.input_ids, np.int64), np.array(example.loss_mask, bool)
    if len(tokens) != len(targets):
        raise UserError(f"input_ids has {len(tokens)} entries but loss_mask has {len(targets)}")
    targets[:1] = False  # nothing comes before the first token to predict it from
    if not targets.any():
        return []
    end = np.flatnonzero(targets)[-1] + 1
    if train_on == "last":
        targets[: np.flatnonzero(~targets[:end])[-1]] = False
    return [Segment(tokens[:end], targets[:end])]


def _of_conversation(
    example: Conversation, tokenizer: Tokenizer, train_on: str, variables: Mapping[str, Any]
) -> list[Segment]:
    messages, tools = read_conversation(example.messages, example.tools)
    replies = [index for index, message in enumerate(messages) if index and message.role == "assistant"]
    weights = {index: example.messages[index].get("weight") for index in replies}
    for index, weight in weights.items():
        if weight not in (None, 0, 1):
            raise UserError(f"messages.{index}: weight should be 0 or 1, not {weight!r:.80}")
    cutter = _Cutter(tokenizer, tools, variables)
    return join_turns(
        cutter.last_turn(messages[: index + 1], messages[index + 1 :])
        for index in (replies[-1:] if train_on == "last" else replies)
        if weights[index] != 0
    )


class _Cutter:
    """Renders a reply as the conversation's last message, since only there do all templates show it whole."""

    def __init__(self, tokenizer: Tokenizer, tools: Sequence[Tool], variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._template = template_of(tokenizer)
        self._tools = tools
        self._variables = variables

    def last_turn(self, messages: Sequence[Message], later: Sequence[Message]) -> tuple[Array, Array]:
        prompt, whole = self._render(messages[:-1], open_turn=True), self._render(messages)
        start = len(prompt)
        if not whole.startswith(prompt):
            prompt, start = self._realign(messages[:-1], prompt, whole)
        if _reasoning(messages[-1]) not in whole[start:]:
            raise UserError(
                f"messages.{len(messages) - 1}: the chat template drops its reasoning. "
                "Take the reasoning out of the data, or set chat_template to a Jinja file that shows it"
            )
        reply = self._through_end_of_turn(encode_continuation(self._tokenizer, whole[start:]))
        reply += self._handover(later[0] if later else _QUESTION)
        if not (context := self._tokenizer.encode(prompt)) or not reply:
            raise UserError(f"messages.{len(messages) - 1}: the chat template shows nothing of it, or of its prompt")
        return np.array(context, np.int64), np.array(reply, np.int64)

    def _render(self, messages: Sequence[Message], *, open_turn: bool = False) -> str:
        return self._template.render(messages, self._tools, variables=self._variables, open_turn=open_turn)

    def _before_a_reply(self, history: Sequence[Message]) -> str:
        return self._render([*history, _MARKED_REPLY]).rpartition(_MARK)[0]

    def _realign(self, history: Sequence[Message], prompt: str, whole: str) -> tuple[str, int]:
        """The prompt and where the reply starts in `whole`, if a template writes the two differently.

        It may open a turn with more than a finished one has, or move the system prompt to the last user message.
        """
        opened = self._tokenizer.encode(self._render([_QUESTION], open_turn=True))
        finished = self._tokenizer.encode(self._before_a_reply([_QUESTION]))
        shared = sum(itertools.takewhile(bool, (a == b for a, b in zip(opened, finished, strict=False))))
        before = self._before_a_reply(history).removesuffix(spell(self._tokenizer, finished[shared:]))
        if not before or not whole.startswith(before):
            raise UserError(
                f"messages.{len(history)}: the model could not write this reply, since the chat template starts it "
                f"with {prompt[-40:]!r}. Check chat_template_kwargs, such as enable_thinking"
            )
        return prompt.removesuffix(spell(self._tokenizer, opened[shared:])), len(before)

    def _through_end_of_turn(self, tokens: list[int]) -> list[int]:
        """A turn that calls a tool may end with another marker. With no marker, what follows a reply is its ending."""
        tokenizer = self._tokenizer
        ends = [index for index, token in enumerate(tokens) if token in self._template.stop_tokens]
        if not ends:
            visible = [index for index, token in enumerate(tokens) if tokenizer.token_bytes(token).strip()]
            ends = [index for index in visible[-1:] if tokenizer.is_marker(tokens[index])]
        return tokens[: ends[-1] + 1] if ends else tokens

    def _handover(self, following: Message) -> list[int]:
        """Where a template writes nothing after a reply, the model ends its turn with the marker of the next."""
        exchange = [_QUESTION, _MARKED_REPLY]
        if self._template.stop_tokens or not self._render(exchange).endswith(_MARK):
            return []
        after = self._render([*exchange, following]).partition(_MARK)[2]
        return [token for token in encode_continuation(self._tokenizer, after)[:1] if self._tokenizer.is_marker(token)]


def _reasoning(message: Message) -> str:
    inline = message.text.partition(END_THINK)[0].rpartition(THINK)[2] if END_THINK in message.text else ""
    return (message.reasoning_content or inline).strip()
