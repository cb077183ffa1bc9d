"""Finds out what a chat template can do, by giving it small conversations and reading what it makes of them."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tinsmith.chat.introspection import dummy_chats
from tinsmith.chat.introspection.delimiters import find_delimiters
from tinsmith.chat.introspection.reasoning_format import ReasoningFormat, find_reasoning_format
from tinsmith.chat.reply_parser import END_THINK, THINK
from tinsmith.chat.tool_calls import CLOSE, FORMATS, OPEN, CallFormat


@dataclass(frozen=True)
class TemplateInfo:
    words: frozenset[
        str
    ]  # those of its source, which include the variables and roles that it knows
    reasons: bool  # between <think> and </think>
    reasoning: ReasoningFormat | None
    needs_parts: bool  # it reads content only as a list
    knows_developer: bool  # as a role of its own
    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    calls: CallFormat | None
    delimiters: Mapping[int, str]
    answer_header: str  # any text with a delimiter that the model writes before its answer, such as a channel's name
    answer_footer: (
        str  # any delimiter that the model writes between its answer and the end of its turn
    )
    end_of_turn: int | None
    image_token: int | None

    def bare_answer(self, text: str) -> str:
        """Takes off a sampled answer's header and footer, which the template writes itself."""
        return text.removeprefix(self.answer_header).removesuffix(self.answer_footer)


def find_dialect(prober: dummy_chats.Prober) -> TemplateInfo:
    tokenizer = prober.tokenizer
    delimiters = find_delimiters(prober)
    exchange = prober.render(
        dummy_chats.QUESTION, dummy_chats.CALLING, dummy_chats.RESULT, tools=[dummy_chats.TOOL]
    )

    before_reply, _, after_reply = prober.render(
        dummy_chats.QUESTION, dummy_chats.MARKED_ANSWER
    ).partition(dummy_chats.MARK)
    reasoning = find_reasoning_format(prober, delimiters.keys())
    footer, end_of_turn = _find_ending(prober, after_reply, reasoning)
    prompt = prober.render(dummy_chats.QUESTION, add_generation_prompt=True)
    header = before_reply.removeprefix(prompt) if before_reply.startswith(prompt) else ""

    # Where a template puts tokens on both sides of an image, the middle one stands for the image itself.
    plain = prober.added_tokens(prober.render(dummy_chats.QUESTION))
    pictured = prober.render(
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]}
    )
    image = [token for token in prober.added_tokens(pictured) if token not in plain]

    source = tokenizer.chat_template
    words = frozenset(re.findall(r"\w+", source))
    developer = {**dummy_chats.MARKED_QUESTION, "role": "developer"}
    return TemplateInfo(
        words=words,
        reasons=THINK in source or END_THINK in source,
        reasoning=reasoning,
        needs_parts=prober.needs_parts,
        knows_developer="developer" in words
        and dummy_chats.MARK in prober.render(developer, dummy_chats.QUESTION),
        shows_tools=dummy_chats.CALL.name
        in prober.render(dummy_chats.QUESTION, tools=[dummy_chats.TOOL]),
        shows_calls=dummy_chats.MARK in exchange.replace(dummy_chats.RESULT_MARK, ""),
        shows_results=dummy_chats.RESULT_MARK in exchange,
        calls=next((form for form in FORMATS if _reads_the_call(form, exchange)), None),
        delimiters=delimiters,
        answer_header="" if delimiters.keys().isdisjoint(prober.added_tokens(header)) else header,
        answer_footer=footer,
        end_of_turn=end_of_turn,
        image_token=image[len(image) // 2] if image else None,
    )


def _find_ending(
    prober: dummy_chats.Prober, after_reply: str, reasoning: ReasoningFormat | None
) -> tuple[str, int | None]:
    """Returns an answer's footer and the end of turn. A token that also ends the reasoning cannot end the turn."""
    tokenizer = prober.tokenizer
    tokens = [
        token for token in tokenizer.encode(after_reply) if tokenizer.token_bytes(token).strip()
    ]
    markers = list(itertools.takewhile(tokenizer.is_added_token, tokens))
    if len(markers) > 1 and reasoning and markers[0] in prober.added_tokens(reasoning.after):
        return tokenizer.added_tokens[markers[0]].text, markers[1]
    return "", markers[0] if markers else None


def _reads_the_call(form: CallFormat, exchange: str) -> bool:
    body = exchange.rpartition(OPEN)[2].partition(CLOSE)[0]
    try:
        return form.parse(body, {dummy_chats.CALL.name: dummy_chats.SCHEMA}) == dummy_chats.CALL
    except ValueError:
        return False
