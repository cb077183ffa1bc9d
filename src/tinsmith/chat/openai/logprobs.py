"""Formats log-probabilities for OpenAI's chat completions and text completions."""

from collections.abc import Sequence
from typing import Any

from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampledToken

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[SampledToken]) -> dict[str, Any]:
    """Returns the `logprobs` object of a chat completion's choice."""

    def make_entry(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": _token_text(tokenizer, token),
            "logprob": max(_MIN_LOGPROB, logprob),
            "bytes": list(tokenizer.token_bytes(token)),
        }

    entries = []
    for sampled in tokens:
        entry = make_entry(sampled.token, sampled.logprob)
        entry["top_logprobs"] = [make_entry(token, logprob) for token, logprob in _top(sampled)]
        entries.append(entry)
    return {"content": entries}


def completion_logprobs(
    tokenizer: Tokenizer,
    tokens: Sequence[SampledToken],
    offsets: Sequence[int],
    *,
    starts_prompt: bool,
) -> dict[str, Any]:
    """Returns the `logprobs` object of a text completion's choice.

    `offsets` are the tokens' positions in the text. If the first token `starts_prompt`, nothing
    predicts it, and its log-probabilities are null.
    """

    def top_logprobs(sampled: SampledToken) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for token, logprob in [*_top(sampled), (sampled.token, sampled.logprob)]:
            by_text.setdefault(_token_text(tokenizer, token), max(_MIN_LOGPROB, logprob))
        return by_text

    nulls = [None] if starts_prompt else []
    predicted = tokens[len(nulls) :]
    logprobs = [max(_MIN_LOGPROB, sampled.logprob) for sampled in predicted]
    return {
        "tokens": [_token_text(tokenizer, sampled.token) for sampled in tokens],
        "token_logprobs": [*nulls, *logprobs],
        "top_logprobs": [*nulls, *map(top_logprobs, predicted)],
        "text_offset": offsets,
    }


def _top(sampled: SampledToken) -> list[tuple[int, float]]:
    """Returns the likeliest tokens at a sampled token's position, with their log-probabilities."""
    if not sampled.top:
        return []
    return list(zip(sampled.top.tokens.tolist(), sampled.top.logprobs.tolist(), strict=True))


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    """Returns a token's text, or OpenAI's notation for bytes that are not whole characters."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
