"""Turns a sample's tokens into text as they arrive."""

import codecs
import re
from collections.abc import Collection, Iterable
from typing import AnyStr

from tinsmith.core.protocols import Encoder, Tokenizer
from tinsmith.core.sampling import SamplingParams, StopReason


class IncrementalDetokenizer:
    """Gives out whole characters, up to the stop string or the token that ends the sample."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = params.stop_tokens
        self._stops = [string.encode() for string in params.stop_strings]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = b""

    def push(self, token: int, stop_reason: StopReason | None = None) -> str:
        """The text that this token makes certain. Only the last token has a `stop_reason`."""
        data = self._held + self._tokenizer.token_bytes(token)
        if stop_reason is None:
            end = undecided_from(data, self._stops)
        elif stop_reason == "length":
            end = len(data)
        else:
            end = min(
                (data.find(stop) for stop in self._stops if stop in data), default=len(self._held)
            )
            if token in self._stop_tokens or self._tokenizer.is_added_token(token):
                end = min(
                    end, len(self._held)
                )  # a stop string within such a token must not leave half of it
        self._held = data[end:]
        return self._decoder.decode(data[:end], final=stop_reason is not None)


def decode_tokens(tokenizer: Tokenizer, tokens: Iterable[int]) -> str:
    """What the tokens add in the middle of a text, special ones included."""
    return b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")


def encode_continuation(tokenizer: Encoder, text: str) -> list[int]:
    """For the middle of a text, so without the space that some tokenizers put at the start of one."""
    anchor, tokens = tokenizer.encode("\n"), tokenizer.encode("\n" + text)
    return tokens[len(anchor) :] if tokens[: len(anchor)] == anchor else tokenizer.encode(text)


def any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression that matches the longest of these texts, or nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def undecided_from(text: AnyStr, marks: Collection[AnyStr]) -> int:
    """Where the longest ending of `text` starts that could still grow into one of the marks."""
    for start in range(max(len(text) - max(map(len, marks), default=0), 0), len(text)):
        ending = text[start:]
        if any(mark.startswith(ending) for mark in marks):
            return start
    return len(text)
