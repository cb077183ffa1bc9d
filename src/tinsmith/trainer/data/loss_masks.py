"""Tokenises a supervised example, and marks the tokens that the assistant wrote."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tinsmith.chat.dataset_messages import parse_conversation
from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.escaping import RenderedText
from tinsmith.chat.introspection import dummy_chats
from tinsmith.chat.introspection.reasoning_format import ReasoningFormat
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

# Stand-in messages, which show what a chat template writes around a reply.
_QUESTION = Message.model_validate(dummy_chats.QUESTION)
_MARKED_REPLY = Message.model_validate(dummy_chats.MARKED_ANSWER)
# Each reply is rendered with all that comes before it, which takes quadratic time. So a row with
# more replies than this is first measured as a whole.
_MANY_REPLIES = 16
# Templates take any text before one of these for reasoning, and may cut it off.
_REASONING_ENDS = (END_THINK, "<channel|>")


def tokenise(
    example: Example,
    tokenizer: Tokenizer,
    *,
    train_on: Literal["all", "last"],
    variables: Mapping[str, Any],
    max_tokens: int | None = None,
) -> list[Segment]:
    """Returns the example's token sequences, whose `sampled` masks mark the targets.

    Each reply follows the prompt that the model would be given for it, so a template that rewrites
    earlier turns gives several segments. There is none if there is nothing to train on.
    `variables` go to the chat template. A conversation far over `max_tokens` raises `TooLongError`.
    """
    try:
        if isinstance(example, TokenizedExample):
            return _pretokenised_segments(example, train_on)
        return _conversation_segments(example, tokenizer, train_on, variables, max_tokens)
    except TooLongError:
        raise
    except UserError as error:
        raise UserError(f"{example.origin or 'a row'}: {error}") from error


def _pretokenised_segments(example: TokenizedExample, train_on: str) -> list[Segment]:
    tokens = np.array(example.input_ids, np.int64)
    is_target = np.array(example.loss_mask, bool)
    if len(tokens) != len(is_target):
        raise UserError(f"input_ids has {len(tokens)} entries but loss_mask has {len(is_target)}")
    is_target[:1] = False  # Nothing comes before the first token to predict it from.
    if not is_target.any():
        return []
    end = np.flatnonzero(is_target)[-1] + 1
    if train_on == "last":
        last_gap = np.flatnonzero(~is_target[:end])[-1]
        is_target[:last_gap] = False
    return [Segment(tokens[:end], is_target[:end])]


def _conversation_segments(
    example: Conversation,
    tokenizer: Tokenizer,
    train_on: str,
    variables: Mapping[str, Any],
    max_tokens: int | None,
) -> list[Segment]:
    messages, tools = parse_conversation(example.messages, example.tools)
    trained_indices = _trained_reply_indices(example, messages, train_on)
    get_chat_template(tokenizer).pretemplated_detector.refuse_undeclared(messages)
    encoder = _TurnEncoder(tokenizer, tools, variables, max_tokens)
    if trained_indices and any(map(is_templated, messages)):
        return join_turns([encoder.encode_templated_turn(messages)])
    if len(trained_indices) > _MANY_REPLIES:
        encoder.check_not_too_long(messages[: trained_indices[-1] + 1])
    return join_turns(encoder.encode_turn(messages, index) for index in trained_indices)


def _trained_reply_indices(
    example: Conversation, messages: Sequence[Message], train_on: str
) -> list[int]:
    """Returns the indices of the assistant's messages that `train_on` and their weights select."""
    indices = [index for index in range(1, len(messages)) if messages[index].role == "assistant"]
    weights = {index: example.messages[index].get("weight") for index in indices}
    for index, weight in weights.items():
        if weight not in (None, 0, 1):
            raise UserError(f"messages.{index}: weight should be 0 or 1, not {weight!r:.80}")
    if train_on == "last":
        indices = indices[-1:]
    return [index for index in indices if weights[index] != 0]


class _TurnEncoder:
    """Splits each reply of one conversation into a prompt's tokens and the tokens to be learned.

    A reply is rendered as the conversation's last message, since only there do all templates show
    it whole.
    """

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
        # The replies that have been encoded, which the template may shorten in later prompts.
        self._encoded_indices: set[int] = set()

    def check_not_too_long(self, messages: Sequence[Message]) -> None:
        """Raises `TooLongError` if the conversation is far over `max_tokens`."""
        self._render(messages)

    def encode_turn(self, messages: Sequence[Message], index: int) -> tuple[Array, Array]:
        """Returns the ids of the prompt for `messages[index]`, and those that the model is to
        write.
        """
        prompt_text, reply_text = self._split_last_message(messages[: index + 1])
        prompt = self._escaper.encode(prompt_text)
        reply = self._cut_after_end_of_turn(self._escaper.encode(reply_text, continuation=True))
        has_result = any(message.role == "tool" for message in messages[index + 1 : index + 2])
        awaits_result = has_result or bool(messages[index].tool_calls)
        reply += self._next_turn_opener(awaits_result=awaits_result)
        if not prompt or not reply:
            raise UserError(
                f"messages.{index}: the chat template shows nothing of it, or of its prompt"
            )
        self._encoded_indices.add(index)
        return np.array(prompt, np.int64), np.array(reply, np.int64)

    def encode_templated_turn(self, messages: Sequence[Message]) -> tuple[Array, Array]:
        """Returns the ids of a prompt and a completion that have been through a template already.

        A completion that lacks an end of turn is given one.
        """
        check_templated(messages, self._tools)
        if len(messages) > 2 or messages[1].reasoning_content:
            raise UserError("a templated prompt takes one completion, as text")
        prompt = messages[0].text
        completion = messages[1].text
        for text in (prompt, completion):
            check_length(self._tokenizer, text, self._max_tokens)
        reply = self._escaper.encode(RenderedText(completion), continuation=True)
        last = self._last_visible_index(reply)
        if last is not None and reply[last] in self._template.info.delimiters:
            reply = reply[: last + 1]
        else:
            reply += self._template.stop_tokens[:1]
        return np.array(self._tokenizer.encode(prompt), np.int64), np.array(reply, np.int64)

    def _split_last_message(self, messages: Sequence[Message]) -> tuple[RenderedText, RenderedText]:
        """Returns the prompt for the last message, and the text that the model writes after it."""
        *history, message = messages
        reasoning_format = self._template.info.reasoning
        reasoning, answer = split_reasoning(message, self._template.info)
        reasoning = reasoning or ""
        generation_prompt = self._render(
            history, add_generation_prompt=True, already_shown=self._encoded_indices
        )
        conversation = self._render(messages, already_shown=range(len(history)))
        is_closed = reasoning_format and reasoning_format.is_closed(generation_prompt.text)
        if is_closed and reasoning.strip():
            raise _unwritable_reply_error(history, generation_prompt)

        prompt, reply = self._align(history, generation_prompt, conversation)
        if reasoning_format:
            is_aligned = conversation.text.startswith(generation_prompt.text)
            if reasoning_format.is_open(generation_prompt.text):
                lacks_reasoning = not is_aligned
            else:
                can_be_written = bool(reasoning_format.before and reasoning.strip())
                lacks_reasoning = can_be_written and not _shows_whole(reply, reasoning, answer)
            if lacks_reasoning:
                prompt = generation_prompt
                reply = self._write_reasoning(messages, prompt, reasoning_format, reasoning, answer)
            elif is_closed and not is_aligned:
                prompt = generation_prompt
                reply = _strip_empty_reasoning(reply, reasoning_format)
        if not _shows_whole(reply, reasoning, answer):
            raise UserError(
                f"messages.{len(history)}: the chat template drops its reasoning. Take the "
                "reasoning out of the data, or set chat_template to a Jinja file that shows it"
            )
        return prompt, reply

    def _write_reasoning(
        self,
        messages: Sequence[Message],
        prompt: RenderedText,
        reasoning_format: ReasoningFormat,
        reasoning: str,
        answer: str,
    ) -> RenderedText:
        """Returns the last message as the model would write it, with its reasoning first.

        This is for templates that render even the last reply as history has it, without reasoning.
        """
        *history, message = messages
        content = [TextPart(type="text", text=answer)]
        answer_only = message.model_copy(update={"content": content, "reasoning_content": None})
        conversation = self._render([*history, answer_only], already_shown=range(len(history)))
        _, rendered_answer = self._align(history, prompt, conversation)
        opening = "" if reasoning_format.is_open(prompt.text) else reasoning_format.before
        closing = RenderedText(reasoning_format.after)
        block = RenderedText(opening) + self._escaper.as_text(reasoning) + closing
        return block + _strip_empty_reasoning(rendered_answer, reasoning_format)

    def _render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = False,
        already_shown: Collection[int] | None = None,
    ) -> RenderedText:
        """Renders the messages. The template may drop parts of those at `already_shown` indices.

        Without `already_shown`, the text is not for training, and the template may drop anything.
        """
        return self._template.render(
            messages,
            self._tools,
            variables=self._variables,
            add_generation_prompt=add_generation_prompt,
            max_tokens=self._max_tokens,
            already_shown=range(len(messages)) if already_shown is None else already_shown,
        )

    def _text_before_reply(self, history: Sequence[Message]) -> str:
        """Returns all that the template writes before a finished reply to this history."""
        return self._render([*history, _MARKED_REPLY]).text.rpartition(dummy_chats.MARK)[0]

    def _align(
        self, history: Sequence[Message], prompt: RenderedText, conversation: RenderedText
    ) -> tuple[RenderedText, RenderedText]:
        """Returns the prompt, and the part of `conversation` that is its last reply.

        The prompt need not be a prefix of the conversation. A template may open a turn with more
        than a finished turn has, or move the system prompt to the last user message.
        """
        if conversation.text.startswith(prompt.text):
            reply = conversation.after(len(prompt.text))
            reopener = self._template.info.reopener
            is_reopened = history[-1].role == "tool" and reply.text.startswith(reopener)
            return prompt, reply.after(len(reopener)) if is_reopened else reply
        # Stand-in messages show how the start of an open turn differs from that of a finished one.
        tokenizer = self._tokenizer
        open_text = self._template.render([_QUESTION], variables=self._variables).text
        finished = self._template.render(
            [_QUESTION, _MARKED_REPLY], variables=self._variables, add_generation_prompt=False
        )
        open_turn = tokenizer.encode(open_text)
        finished_turn = tokenizer.encode(dummy_chats.before_mark(finished.text))
        shared = _common_prefix_length(open_turn, finished_turn)
        finished_ending = decode_tokens(tokenizer, finished_turn[shared:])
        before_reply = self._text_before_reply(history).removesuffix(finished_ending)
        if not before_reply or not conversation.text.startswith(before_reply):
            raise _unwritable_reply_error(history, prompt)
        if finished_turn[shared:]:  # The reply begins with another form of the prompt's ending.
            open_ending = decode_tokens(tokenizer, open_turn[shared:])
            prompt = prompt.before(len(prompt.text.removesuffix(open_ending)))
        return prompt, conversation.after(len(before_reply))

    def _cut_after_end_of_turn(self, tokens: list[int]) -> list[int]:
        """Drops whatever the template writes after a reply's end-of-turn token.

        A turn that calls a tool may end with another added token. With no such token at all,
        whatever follows the reply is its ending, and stays.
        """
        stops = [index for index, token in enumerate(tokens) if token in self._template.stop_tokens]
        if stops:
            return tokens[: stops[-1] + 1]
        last = self._last_visible_index(tokens)
        if last is not None and self._tokenizer.is_added_token(tokens[last]):
            return tokens[: last + 1]
        return tokens

    def _last_visible_index(self, tokens: Sequence[int]) -> int | None:
        """Returns the index of the last token that is not white space, if there is one."""
        for index in reversed(range(len(tokens))):
            if self._tokenizer.token_bytes(tokens[index]).strip():
                return index
        return None

    def _next_turn_opener(self, *, awaits_result: bool) -> list[int]:
        """Returns the token that opens the next message, if the model has to end its turn with it.

        That is so where a template writes nothing after a reply. Otherwise the list is empty.
        """
        ends = self._template.info.ends
        opener = ends.user_opener
        if awaits_result and ends.result_opener is not None:
            opener = ends.result_opener
        return [] if opener is None else [opener]


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))


def _unwritable_reply_error(history: Sequence[Message], prompt: RenderedText) -> UserError:
    return UserError(
        f"messages.{len(history)}: the model could not write this reply, since the chat template "
        f"starts it with {prompt.text[-40:]!r}. Check chat_template_kwargs, such as enable_thinking"
    )


def _shows_whole(reply: RenderedText, reasoning: str, answer: str) -> bool:
    """Returns whether the rendered reply has lost nothing that templates are apt to drop.

    That is its reasoning, and any part of its answer that looks like reasoning.
    """
    thought = reasoning.rpartition(THINK)[2].strip()
    if thought and reply.text.count(thought) <= answer.count(thought):
        return False
    if any(end in answer for end in _REASONING_ENDS):
        return "".join(answer.split()) in "".join(reply.text.split())
    return True


def _strip_empty_reasoning(reply: RenderedText, reasoning_format: ReasoningFormat) -> RenderedText:
    """Takes off the markup that a template writes before an answer that has no reasoning."""
    opener = re.escape(reasoning_format.before.strip())
    closer = re.escape(reasoning_format.after.strip())
    block = re.match(rf"\s*({opener})?\s*{closer}\s*", reply.text)
    return reply.after(block.end()) if block else reply
