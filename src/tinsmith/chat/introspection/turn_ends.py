"""Finds the tokens with which a model ends its turn, after an answer and after a tool call."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from tinsmith.chat.introspection.dummy_chats import (
    CALL_MESSAGE,
    MARKED_ANSWER,
    MARKED_QUESTION,
    QUESTION,
    RESULT_MARK,
    RESULT_MESSAGE,
    TOOL,
    DummyRenderer,
    after_mark,
)
from tinsmith.chat.introspection.reasoning_format import ReasoningFormat
from tinsmith.core.protocols import Tokenizer

# Llama ends a call of a built-in tool with the second, and may end any call so. Its templates write
# that only if they are told of such tools, or never.
_LLAMA_END_OF_TURN = "<|eot_id|>"
_LLAMA_END_OF_MESSAGE = "<|eom_id|>"


@dataclass(frozen=True)
class TurnEnds:
    """How the assistant's turns end in one template."""

    # A delimiter that the model writes between its answer and the end of its turn.
    answer_footer: str = ""
    # The token that the template writes after an answer, if it writes one.
    end_of_turn: int | None = None
    # Where a template writes nothing after a reply, as GLM's does, the model ends its turn by
    # opening the next one: the user's, or that of a tool's result.
    user_opener: int | None = None
    result_opener: int | None = None
    # Every token that ends a turn. The first is the one after an answer.
    stop_tokens: tuple[int, ...] = ()
    # Whether a call still ends with one of those once its result follows it.
    past_call_has_stop: bool = False

    @property
    def other_ends(self) -> tuple[int, ...]:
        """The stop tokens other than `end_of_turn`."""
        return tuple(token for token in self.stop_tokens if token != self.end_of_turn)

    def up_to_stop(self, tokenizer: Tokenizer, text: str) -> str:
        """Returns the text before the first token at which sampling would stop."""
        for token in self.stop_tokens:
            text = text.partition(tokenizer.added_tokens[token].text)[0]
        return text


def find_turn_ends(
    renderer: DummyRenderer, reasoning: ReasoningFormat | None, delimiters: Collection[int]
) -> TurnEnds:
    """Returns what the template writes at the end of an answer and of a call."""
    answered = renderer.render(QUESTION, MARKED_ANSWER)
    after_answer = after_mark(answered)
    answer_footer, end_of_turn = _find_answer_ending(renderer, after_answer, reasoning)
    after_call = after_mark(renderer.render(QUESTION, CALL_MESSAGE, tools=[TOOL]))
    with_result = renderer.render(QUESTION, CALL_MESSAGE, RESULT_MESSAGE, tools=[TOOL])
    before_result = after_mark(with_result.partition(RESULT_MARK)[0])

    user_opener = None
    result_opener = None
    if answered and not after_answer:
        before_question = after_mark(renderer.render(QUESTION, MARKED_ANSWER, QUESTION))
        user_opener = renderer.leading_added_token(before_question)
        result_turn = after_mark(renderer.render(QUESTION, MARKED_ANSWER, RESULT_MESSAGE))
        result_opener = renderer.leading_added_token(result_turn)

    candidates = [end_of_turn, user_opener, result_opener]
    if end_of_turn is not None:
        call_tokens = renderer.added_tokens_in(after_call)
        if end_of_turn not in call_tokens:
            candidates += [token for token in call_tokens[-1:] if token in delimiters]
        if renderer.added_tokens_in(_LLAMA_END_OF_TURN) == [end_of_turn]:
            candidates += renderer.added_tokens_in(_LLAMA_END_OF_MESSAGE)
    stop_tokens = tuple(token for token in dict.fromkeys(candidates) if token is not None)
    return TurnEnds(
        answer_footer=answer_footer,
        end_of_turn=end_of_turn,
        user_opener=user_opener,
        result_opener=result_opener,
        stop_tokens=stop_tokens,
        past_call_has_stop=not set(stop_tokens).isdisjoint(renderer.added_tokens_in(before_result)),
    )


def _find_answer_ending(
    renderer: DummyRenderer, after_answer: str, reasoning: ReasoningFormat | None
) -> tuple[str, int | None]:
    """Returns an answer's footer and the end-of-turn token, from the text after an answer."""
    tokenizer = renderer.tokenizer
    tokens = tokenizer.encode(after_answer)
    visible = [token for token in tokens if tokenizer.token_bytes(token).strip()]
    added = list(itertools.takewhile(tokenizer.is_added_token, visible))
    if not added:
        return "", None
    # A token is not the end of the turn if it also ends the reasoning, or if the token after it is
    # the one that ends the user's turn, as with Cohere's `<|END_RESPONSE|>`.
    ends_reasoning = reasoning and added[0] in renderer.added_tokens_in(reasoning.after)
    end_of_question = renderer.leading_added_token(after_mark(renderer.render(MARKED_QUESTION)))
    if len(added) > 1 and (ends_reasoning or added[0] != added[1] == end_of_question):
        return tokenizer.added_tokens[added[0]].text, added[1]
    return "", added[0]
