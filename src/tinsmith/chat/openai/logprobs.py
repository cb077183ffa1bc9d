"""Log-probabilities in the forms of the two APIs."""

from collections.abc import Sequence
from typing import Any

from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampledToken

_UNLIKELY = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[SampledToken]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": _name(tokenizer, token),
            "logprob": logprob,
            "bytes": list(tokenizer.token_bytes(token)),
        }

    return {
        "content": [
            entry(*_own(each)) | {"top_logprobs": [entry(*top) for top in _top(each)]}
            for each in tokens
        ]
    }


def completion_logprobs(
    tokenizer: Tokenizer,
    tokens: Sequence[SampledToken],
    offsets: Sequence[int],
    *,
    starts_prompt: bool,
) -> dict[str, Any]:
    """Nothing predicts the first token of a prompt, so it has nulls."""

    def alternatives(drawn: SampledToken) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in [*_top(drawn), _own(drawn)]:
            named.setdefault(_name(tokenizer, token), logprob)
        return named

    nulls, scored = [None] * starts_prompt, tokens[starts_prompt:]
    return {
        "tokens": [_name(tokenizer, each.token) for each in tokens],
        "token_logprobs": [*nulls, *(_own(each)[1] for each in scored)],
        "top_logprobs": [*nulls, *map(alternatives, scored)],
        "text_offset": offsets,
    }


def _own(drawn: SampledToken) -> tuple[int, float]:
    return drawn.token, max(_UNLIKELY, drawn.logprob)


def _top(drawn: SampledToken) -> list[tuple[int, float]]:
    pairs = (
        zip(drawn.top.tokens.tolist(), drawn.top.logprobs.tolist(), strict=True)
        if drawn.top
        else ()
    )
    return [(token, max(_UNLIKELY, logprob)) for token, logprob in pairs]


def _name(tokenizer: Tokenizer, token: int) -> str:
    """The text of the token or, if that is not whole characters, its bytes as OpenAI writes them."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
