"""Detects a text that is far too long for the context, by tokenizing only its beginning.

Tokenizing takes over 100 bytes of memory a character, so a huge text must not be tokenized whole.
A ratio of characters to tokens would not do, because one token may stand for hundreds of
characters.
"""

import re
from collections.abc import Iterator

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer

_CHUNK_CHARACTERS = 2**15
# Ordinary text has fewer bytes a token, so a prompt that fits is seldom tokenized twice.
_BYTES_PER_TOKEN = 6
_MAX_BYTES_PER_CHARACTER = 4

# Cutting a text into chunks changes only the tokens next to each cut. Both of these margins are far
# larger than that error.
_SLACK_TOKENS_PER_CHUNK = 32
_SLACK_FACTOR = 1.125

_LONG_WHITESPACE = re.compile(r"(?<!\s)\s{16,}")


class TooLongError(UserError):
    """A text has more tokens than the limit. How many more was not counted."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__(f"the text has more than {max_tokens} tokens")
        self.max_tokens = max_tokens


def max_unchecked_bytes(max_tokens: int) -> int:
    """Returns the size in bytes up to which a text is cheap enough to be tokenized whole."""
    return _BYTES_PER_TOKEN * max_tokens + _CHUNK_CHARACTERS


def check_length(tokenizer: Tokenizer, text: str, max_tokens: int | None) -> None:
    """Raises `TooLongError` if the text cannot fit. A text that passes may still be too long."""
    if max_tokens is None:
        return
    if overflowing_prefix_length(tokenizer, text, max_tokens) is not None:
        raise TooLongError(max_tokens)


def overflowing_prefix_length(tokenizer: Tokenizer, text: str, max_tokens: int) -> int | None:
    """Returns the length of a prefix that surely has over `max_tokens` tokens, or None.

    The length is above `max_unchecked_bytes`, so the prefix itself fails `check_length`.
    """
    unchecked_bytes = max_unchecked_bytes(max_tokens)
    if _has_at_most_bytes(text, unchecked_bytes):
        return None
    # An added token that is cut in two may become one token for each of its bytes.
    added_sizes = [len(token.text.encode()) for token in tokenizer.added_tokens.values()]
    slack = _SLACK_TOKENS_PER_CHUNK + max(added_sizes, default=0)
    num_tokens = 0
    for start, end in _spans_to_count(tokenizer, text):
        for chunk_start in range(start, end, _CHUNK_CHARACTERS):
            chunk_end = min(chunk_start + _CHUNK_CHARACTERS, end)
            chunk_tokens = tokenizer.encode(text[chunk_start:chunk_end])
            num_tokens += max(len(chunk_tokens) - slack, 1)
            if num_tokens > _SLACK_FACTOR * max_tokens:
                return max(chunk_end, unchecked_bytes + 1)
    return None


def _has_at_most_bytes(text: str, limit: int) -> bool:
    """Compares a text's UTF-8 size with the limit, encoding it only if its length cannot tell."""
    if len(text) <= limit // _MAX_BYTES_PER_CHARACTER:
        return True
    return len(text) <= limit and len(text.encode(errors="replace")) <= limit


def _spans_to_count(tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each span between the whitespace that added tokens strip."""
    stripping = tuple(token.text for token in tokenizer.added_tokens.values() if token.strips_space)
    start = 0
    if stripping:
        for space in _LONG_WHITESPACE.finditer(text):
            follows_token = text.endswith(stripping, 0, space.start())
            if follows_token or text.startswith(stripping, space.end()):
                yield start, space.start()
                start = space.end()
    yield start, len(text)
