"""Removes a model's reasoning from its reply, in the markup of each family of models."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class _Markup:
    """The two regular expressions that one family of models puts around its answer.

    The answer follows the last match of `before_answer`, and ends at the next of `after_answer`.
    What opens the reasoning is an `after_answer`, so a reply that is cut short while it reasons
    has no answer.
    """

    before_answer: str
    after_answer: str


def _reasoning_block(opener: str, closer: str) -> _Markup:
    return _Markup(re.escape(closer), re.escape(opener))


_MARKUPS = (
    _reasoning_block("<think>", "</think>"),
    _reasoning_block("[THINK]", "[/THINK]"),  # Mistral
    _reasoning_block("<|channel>", "<channel|>"),  # Gemma 4
    _reasoning_block("<seed:think>", "</seed:think>"),
    _reasoning_block("◁think▷", "◁/think▷"),  # Kimi
    _reasoning_block("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    _Markup(re.escape("<|START_RESPONSE|>"), re.escape("<|END_RESPONSE|>")),  # Cohere's answer
    _Markup(  # gpt-oss's channels, and Muse's recipients
        r"(?:<\|channel\|>final\??(?:(?: ?<\|constrain\|> ?| )\w+)? ?| to=user)<\|message\|>",
        r"\A to=[\w.-]+ ?(?=<\|)|<\|(?:channel|start|end|return|eom|eot)\|>",
    ),
    _Markup(r"<\|content_text\|>", r"<\|(?:content_thinking|end_message)\|>"),  # Inkling
)


def strip_reasoning(reply: str) -> str:
    """Returns what follows a model's reasoning, which is nothing if the reasoning never ends."""
    # The outermost markup is removed first, since the reasoning may quote another's markers.
    first_positions = {}
    for markup in _MARKUPS:
        first = re.search(f"{markup.before_answer}|{markup.after_answer}", reply)
        if first:
            first_positions[markup] = first.start()
    for markup in sorted(first_positions, key=first_positions.__getitem__):
        reply = re.split(markup.before_answer, reply)[-1]
        reply = re.split(markup.after_answer, reply, maxsplit=1)[0]
    return reply
