"""Takes a model's reasoning off its reply, in the markup of each family of models."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class _Markup:
    """The answer follows the last match of `before_answer`, and ends at the next match of `after_answer`.

    What opens the reasoning is an `after_answer`, so a reply that is cut short while it reasons has no answer.
    """

    before_answer: str
    after_answer: str


def _block(opener: str, closer: str) -> _Markup:
    return _Markup(re.escape(closer), re.escape(opener))


_MARKUPS = (
    _block("<think>", "</think>"),
    _block("[THINK]", "[/THINK]"),  # Mistral
    _block("<|channel>", "<channel|>"),  # Gemma 4
    _block("<seed:think>", "</seed:think>"),
    _block("◁think▷", "◁/think▷"),  # Kimi
    _block("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    _block("<|END_RESPONSE|>", "<|START_RESPONSE|>"),
    _Markup(  # gpt-oss's channels, and Muse's recipients
        r"(?:<\|channel\|>final(?: ?<\|constrain\|>\w+)?| to=user)<\|message\|>",
        r"\A to=[\w.-]+ ?(?=<\|)|<\|(?:channel|start|end|return|eom|eot)\|>",
    ),
    _Markup(r"<\|content_text\|>", r"<\|(?:content_thinking|end_message)\|>"),  # Inkling
)


def strip_reasoning(reply: str) -> str:
    """Returns what follows a model's reasoning, which is nothing if the reasoning never ends."""
    # The outermost markup goes first, since the reasoning may quote another's markers.
    starts = {}
    for markup in _MARKUPS:
        first = re.search(f"{markup.before_answer}|{markup.after_answer}", reply)
        if first:
            starts[markup] = first.start()
    for markup in sorted(starts, key=starts.__getitem__):
        reply = re.split(markup.before_answer, reply)[-1]
        reply = re.split(markup.after_answer, reply, maxsplit=1)[0]
    return reply
