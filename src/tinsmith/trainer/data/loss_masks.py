"""Tokenises a supervised example, and marks the tokens that the assistant wrote."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tinsmith.chat.dataset_messages import parse_conversation
from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.escaping import RenderedText
from tinsmith.chat.introspection import dummy_chats
from tinsmith.chat.introspection.reasoning_format import IN_TEXT, NOT_SHOWN, ReasoningFormat
from tinsmith.chat.length_check import TooLongError, check_length
from tinsmith.chat.messages import Message, TextPart, ToolSchema
from tinsmith.chat.pretemplated import check_templated, is_templated
from tinsmith.chat.reply_parser import END_THINK, THINK
from tinsmith.chat.template import get_chat_template
from tinsmith.chat.template_input import split_reasoning
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.rows import Conversation, Example, TokenizedExample
from tinsmith.core.training import Array
from tinsmith.rollout.trajectory import Segment, join_turns

_QUESTION = Message.model_validate(dummy_chats.QUESTION)
_MARKED_REPLY = Message.model_validate(dummy_chats.MARKED_ANSWER)
_MANY_REPLIES = (
    16  # each is rendered with all that comes before it, so a longer row is first measured whole
)
_REASONING_ENDS = (END_THINK, "<channel|>")  # at which templates cut a reply's text


def tokenise(
    example: Example,
    tokenizer: Tokenizer,
    *,
    train_on: Literal["all", "last"],
    variables: Mapping[str, Any],
    max_tokens: int | None = None,
) -> list[Segment]:
    """Each reply follows the prompt that the model would be given for it. Empty if there is nothing to train on.

    A conversation far over `max_tokens` raises `TooLongError`.
    """
    try:
        if isinstance(example, TokenizedExample):
            return _as_given(example, train_on)
        return _of_conversation(example, tokenizer, train_on, variables, max_tokens)
    except TooLongError:
        raise
    except UserError as error:
        raise UserError(f"{example.origin or 'a row'}: {error}") from error


def _as_given(example: TokenizedExample, train_on: str) -> list[Segment]:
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
    example: Conversation,
    tokenizer: Tokenizer,
    train_on: str,
    variables: Mapping[str, Any],
    max_tokens: int | None,
) -> list[Segment]:
    messages, tools = parse_conversation(example.messages, example.tools)
    replies = [
        index for index, message in enumerate(messages) if index and message.role == "assistant"
    ]
    weights = {index: example.messages[index].get("weight") for index in replies}
    for index, weight in weights.items():
        if weight not in (None, 0, 1):
            raise UserError(f"messages.{index}: weight should be 0 or 1, not {weight!r:.80}")
    get_chat_template(tokenizer).pretemplated_detector.refuse_undeclared(messages)
    cutter = _Cutter(tokenizer, tools, variables, max_tokens)
    trained = [
        index for index in (replies[-1:] if train_on == "last" else replies) if weights[index] != 0
    ]
    if trained and any(map(is_templated, messages)):
        return join_turns([cutter.templated_turn(messages)])
    if len(trained) > _MANY_REPLIES:
        cutter.check_size(messages[: trained[-1] + 1])
    return join_turns(
        cutter.last_turn(messages[: index + 1], messages[index + 1 : index + 2])
        for index in trained
    )


class _Cutter:
    """Renders a reply as the conversation's last message, since only there do all templates show it whole."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Sequence[ToolSchema],
        variables: Mapping[str, Any],
        max_tokens: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = get_chat_template(tokenizer)
        self._escaper = self._template.escaper
        self._tools = tools
        self._variables = variables
        self._max_tokens = max_tokens
        self._trained: set[int] = (
            set()
        )  # the places of the replies so far, which history may shorten

    def check_size(self, messages: Sequence[Message]) -> None:
        self._render(messages)

    def last_turn(
        self, messages: Sequence[Message], later: Sequence[Message]
    ) -> tuple[Array, Array]:
        """Returns the ids of the last message's prompt, and those that the model is to write after it."""
        prompt, written = self._prompt_and_reply(messages)
        context = self._escaper.encode(prompt)
        reply = self._through_end_of_turn(self._escaper.encode(written, continuation=True))
        reply += self._handover(later[0] if later else _QUESTION)
        if not context or not reply:
            raise UserError(
                f"messages.{len(messages) - 1}: the chat template shows nothing of it, "
                "or of its prompt"
            )
        self._trained.add(len(messages) - 1)
        return np.array(context, np.int64), np.array(reply, np.int64)

    def templated_turn(self, messages: Sequence[Message]) -> tuple[Array, Array]:
        """Encodes a prompt and a completion as they are. A completion that lacks an end of turn is given one."""
        check_templated(messages, self._tools)
        if len(messages) > 2 or messages[1].reasoning_content:
            raise UserError("a templated prompt takes one completion, as text")
        prompt = messages[0].text
        completion = messages[1].text
        for text in (prompt, completion):
            check_length(self._tokenizer, text, self._max_tokens)
        reply = self._escaper.encode(RenderedText(completion), continuation=True)
        visible = [
            index for index, token in enumerate(reply) if self._tokenizer.token_bytes(token).strip()
        ]
        if visible and reply[visible[-1]] in self._template.info.delimiters:
            reply = reply[: visible[-1] + 1]
        else:
            reply += self._template.stop_tokens or self._handover(_QUESTION)
        return np.array(self._tokenizer.encode(prompt), np.int64), np.array(reply, np.int64)

    def _prompt_and_reply(self, messages: Sequence[Message]) -> tuple[RenderedText, RenderedText]:
        *history, message = messages
        form = self._template.info.reasoning
        reasoning, answer = split_reasoning(message, self._template.info)
        reasoning = reasoning or ""
        prompt = self._render(history, add_generation_prompt=True, already_shown=self._trained)
        whole = self._render(messages, already_shown=range(len(history)))
        if form and reasoning.strip() and form.is_closed(prompt.text):
            raise _unwritable(history, prompt)

        is_aligned = whole.text.startswith(prompt.text)
        context, reply = self._align(history, prompt, whole)
        if form and form.is_open(prompt.text):
            needs_block = not is_aligned
        else:
            needs_block = (
                form is not None
                and form.place in (IN_TEXT, NOT_SHOWN)
                and not _shows(reply, reasoning, answer)
            )
        if form and needs_block:
            # The template gives the reply as history has it, but the model writes its reasoning first.
            bare = message.model_copy(
                update={"content": [TextPart(type="text", text=answer)], "reasoning_content": None}
            )
            _, reply = self._align(
                history, prompt, self._render([*history, bare], already_shown=range(len(history)))
            )
            opening = RenderedText("" if form.is_open(prompt.text) else form.before)
            block = opening + self._escaper.as_text(reasoning) + RenderedText(form.after)
            context = prompt
            reply = block + _without_empty_block(reply, form)
        elif form and form.is_closed(prompt.text) and not is_aligned:
            context = prompt
            reply = _without_empty_block(reply, form)
        if not _shows(reply, reasoning, answer):
            raise UserError(
                f"messages.{len(history)}: the chat template drops its reasoning. "
                "Take the reasoning out of the data, "
                "or set chat_template to a Jinja file that shows it"
            )
        return context, reply

    def _render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = False,
        already_shown: Collection[int] | None = None,
    ) -> RenderedText:
        """Without `already_shown` the messages are a probe, of which the template may leave out any."""
        return self._template.render(
            messages,
            self._tools,
            variables=self._variables,
            add_generation_prompt=add_generation_prompt,
            max_tokens=self._max_tokens,
            already_shown=range(len(messages)) if already_shown is None else already_shown,
        )

    def _before_a_reply(self, history: Sequence[Message]) -> str:
        return self._render([*history, _MARKED_REPLY]).text.rpartition(dummy_chats.MARK)[0]

    def _align(
        self, history: Sequence[Message], prompt: RenderedText, whole: RenderedText
    ) -> tuple[RenderedText, RenderedText]:
        """Returns the prompt and the reply's part of `whole`, even if a template writes the two differently.

        It may open a turn with more than a finished one has, or move the system prompt to the last user message.
        """
        if whole.text.startswith(prompt.text):
            return prompt, whole.after(len(prompt.text))
        opened = self._tokenizer.encode(self._render([_QUESTION], add_generation_prompt=True).text)
        finished = self._tokenizer.encode(self._before_a_reply([_QUESTION]))
        shared = sum(
            itertools.takewhile(bool, (a == b for a, b in zip(opened, finished, strict=False)))
        )
        before = self._before_a_reply(history).removesuffix(
            decode_tokens(self._tokenizer, finished[shared:])
        )
        if not before or not whole.text.startswith(before):
            raise _unwritable(history, prompt)
        if finished[shared:]:  # the reply begins with another form of the prompt's ending
            prompt = prompt.before(
                len(prompt.text.removesuffix(decode_tokens(self._tokenizer, opened[shared:])))
            )
        return prompt, whole.after(len(before))

    def _through_end_of_turn(self, tokens: list[int]) -> list[int]:
        """A turn that calls a tool may end with another marker. With no marker, what follows a reply is its ending."""
        tokenizer = self._tokenizer
        ends = [index for index, token in enumerate(tokens) if token in self._template.stop_tokens]
        if not ends:
            visible = [
                index for index, token in enumerate(tokens) if tokenizer.token_bytes(token).strip()
            ]
            ends = [index for index in visible[-1:] if tokenizer.is_added_token(tokens[index])]
        return tokens[: ends[-1] + 1] if ends else tokens

    def _handover(self, following: Message) -> list[int]:
        """Where a template writes nothing after a reply, the model ends its turn with the marker of the next."""
        exchange = [_QUESTION, _MARKED_REPLY]
        if self._template.stop_tokens or not self._render(exchange).text.endswith(dummy_chats.MARK):
            return []
        stand_in = following.model_copy(
            update={"content": _QUESTION.content, "reasoning_content": None}
        )
        after = self._render([*exchange, stand_in]).text.partition(dummy_chats.MARK)[2]
        first = self._escaper.encode(RenderedText(after), continuation=True)[:1]
        return [token for token in first if self._tokenizer.is_added_token(token)]


def _unwritable(history: Sequence[Message], prompt: RenderedText) -> UserError:
    return UserError(
        f"messages.{len(history)}: the model could not write this reply, "
        "since the chat template starts it "
        f"with {prompt.text[-40:]!r}. Check chat_template_kwargs, such as enable_thinking"
    )


def _shows(reply: RenderedText, reasoning: str, answer: str) -> bool:
    """Says whether the rendered reply has the reasoning, and all of an answer that a template might take for some."""
    thought = reasoning.rpartition(THINK)[2].strip()
    if thought and reply.text.count(thought) <= answer.count(thought):
        return False
    if any(end in answer for end in _REASONING_ENDS):
        return "".join(answer.split()) in "".join(reply.text.split())
    return True


def _without_empty_block(reply: RenderedText, form: ReasoningFormat) -> RenderedText:
    """Takes off the markup that a template writes before an answer that has no reasoning."""
    opener = re.escape(form.before.strip())
    closer = re.escape(form.after.strip())
    block = re.match(rf"\s*({opener})?\s*{closer}\s*", reply.text)
    return reply.after(block.end()) if block else reply
