"""Turns sampled tokens into text, all at once or as they arrive, and finds partial matches."""

import codecs
import os
import re
from collections.abc import Collection, Iterable
from typing import AnyStr

from tinsmith.core.protocols import Encoder, Tokenizer
from tinsmith.core.sampling import SamplingParams, StopReason


class IncrementalDetokenizer:
    """Decodes a sample token by token, up to the stop string or stop token that ends it.

    Bytes are held back while they are an incomplete character or may begin a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = params.stop_tokens
        self._stop_strings = [string.encode() for string in params.stop_strings]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = b""

    def push(self, token: int, stop_reason: StopReason | None = None) -> str:
        """Returns the text that this token makes final. Only the last has a `stop_reason`."""
        data = self._pending + self._tokenizer.token_bytes(token)
        if stop_reason is None:
            end = partial_match_start(data, self._stop_strings)
        elif stop_reason == "length":
            end = len(data)
        else:
            end = self._stop_offset(data, token)
        self._pending = data[end:]
        return self._decoder.decode(data[:end], final=stop_reason is not None)

    def _stop_offset(self, data: bytes, last_token: int) -> int:
        """Returns where the text ends in `data`, whose last token has stopped the sample."""
        token_start = len(self._pending)
        offsets = [data.find(stop) for stop in self._stop_strings if stop in data]
        end = min(offsets, default=token_start)
        if last_token in self._stop_tokens or self._tokenizer.is_added_token(last_token):
            # A stop string within such a token must not leave half of the token in the text.
            return min(end, token_start)
        return end


def decode_tokens(tokenizer: Tokenizer, tokens: Iterable[int]) -> str:
    """Decodes tokens as the middle of a text, keeping special tokens and any leading space."""
    return b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")


def encode_continuation(tokenizer: Encoder, text: str) -> list[int]:
    """Encodes the middle of a text, without the space that some tokenizers put at the start."""
    anchor = tokenizer.encode("\n")
    tokens = tokenizer.encode("\n" + text)
    if tokens[: len(anchor)] == anchor:
        return tokens[len(anchor) :]
    return tokenizer.encode(text)


def any_of_pattern(texts: Iterable[str]) -> str:
    """Returns a regex that matches the longest of the texts, or never matches if there are none."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def shared_start(first: str, second: str) -> str:
    """Returns the longest text that both texts begin with."""
    return os.path.commonprefix([first, second])  # noqa: RUF071


def partial_match_start(text: AnyStr, needles: Collection[AnyStr]) -> int:
    """Returns the start of the longest suffix of `text` that begins a needle, or `len(text)`."""
    longest_needle = max(map(len, needles), default=0)
    for start in range(max(len(text) - longest_needle, 0), len(text)):
        suffix = text[start:]
        if any(needle.startswith(suffix) for needle in needles):
            return start
    return len(text)
