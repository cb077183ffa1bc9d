"""Finds out what a chat template can do, by giving it small conversations and reading what it makes of them."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tinsmith.chat import probes
from tinsmith.chat.delimiters import find_delimiters
from tinsmith.chat.reasoning import ReasoningFormat, find_reasoning_format
from tinsmith.chat.reply import END_THINK, THINK
from tinsmith.chat.tool_calls import CLOSE, FORMATS, OPEN, CallFormat


@dataclass(frozen=True)
class Dialect:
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


def find_dialect(prober: probes.Prober) -> Dialect:
    tokenizer = prober.tokenizer
    delimiters = find_delimiters(prober)
    exchange = prober.render(probes.QUESTION, probes.CALLING, probes.RESULT, tools=[probes.TOOL])

    before_reply, _, after_reply = prober.render(probes.QUESTION, probes.MARKED_ANSWER).partition(
        probes.MARK
    )
    reasoning = find_reasoning_format(prober, delimiters.keys())
    footer, end_of_turn = _find_ending(prober, after_reply, reasoning)
    prompt = prober.render(probes.QUESTION, add_generation_prompt=True)
    header = before_reply.removeprefix(prompt) if before_reply.startswith(prompt) else ""

    # Where a template puts tokens on both sides of an image, the middle one stands for the image itself.
    plain = prober.added_tokens(prober.render(probes.QUESTION))
    pictured = prober.render(
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]}
    )
    image = [token for token in prober.added_tokens(pictured) if token not in plain]

    source = tokenizer.chat_template
    words = frozenset(re.findall(r"\w+", source))
    developer = {**probes.MARKED_QUESTION, "role": "developer"}
    return Dialect(
        words=words,
        reasons=THINK in source or END_THINK in source,
        reasoning=reasoning,
        needs_parts=prober.needs_parts,
        knows_developer="developer" in words
        and probes.MARK in prober.render(developer, probes.QUESTION),
        shows_tools=probes.CALL.name in prober.render(probes.QUESTION, tools=[probes.TOOL]),
        shows_calls=probes.MARK in exchange.replace(probes.RESULT_MARK, ""),
        shows_results=probes.RESULT_MARK in exchange,
        calls=next((form for form in FORMATS if _reads_the_call(form, exchange)), None),
        delimiters=delimiters,
        answer_header="" if delimiters.keys().isdisjoint(prober.added_tokens(header)) else header,
        answer_footer=footer,
        end_of_turn=end_of_turn,
        image_token=image[len(image) // 2] if image else None,
    )


def _find_ending(
    prober: probes.Prober, after_reply: str, reasoning: ReasoningFormat | None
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
        return form.parse(body, {probes.CALL.name: probes.SCHEMA}) == probes.CALL
    except ValueError:
        return False
