"""Tells that a text is far too long from its beginning alone, since tokenizing takes over 100 bytes a character."""

import re
from collections.abc import Iterator

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer

_CHUNK = 2**15  # characters
_BYTES_PER_TOKEN = 6  # more than ordinary text has, so a prompt that fits is seldom counted twice

# A cut changes only the tokens next to it. Both margins are far more than that.
_TOKENS_PER_CUT = 32
_MARGIN = 1.125

_LONG_SPACE = re.compile(r"(?<!\s)\s{16,}")


class TooLongError(UserError):
    """A text has more tokens than the limit. How many more was not counted."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__(f"the text has more than {max_tokens} tokens")
        self.max_tokens = max_tokens


def max_unchecked_bytes(max_tokens: int) -> int:
    """Returns the bytes up to which a text is simply tokenized."""
    return _BYTES_PER_TOKEN * max_tokens + _CHUNK


def check_length(tokenizer: Tokenizer, text: str, max_tokens: int | None) -> None:
    """Raises `TooLongError` for a text that cannot fit. One that passes may still be a little too long."""
    if (
        max_tokens is not None
        and overflowing_prefix_length(tokenizer, text, max_tokens) is not None
    ):
        raise TooLongError(max_tokens)


def overflowing_prefix_length(tokenizer: Tokenizer, text: str, max_tokens: int) -> int | None:
    """Returns the length of a prefix that is not small and surely has over `max_tokens` tokens, or None.

    A ratio of characters to tokens could not tell: one token may stand for hundreds of characters.
    """
    small = max_unchecked_bytes(max_tokens)
    if len(text) <= small // 4 or (
        len(text) <= small and len(text.encode(errors="replace")) <= small
    ):
        return None
    # An added token that is cut in two may become a token for each of its bytes.
    per_cut = _TOKENS_PER_CUT + max(
        (len(each.text.encode()) for each in tokenizer.added_tokens.values()), default=0
    )
    count = 0
    start = 0
    for end, resume in _counted_spans(tokenizer, text):
        for cut in range(start, end, _CHUNK):
            chunk = text[cut : min(cut + _CHUNK, end)]
            count += max(len(tokenizer.encode(chunk)) - per_cut, 1)
            if count > _MARGIN * max_tokens:
                return max(cut + len(chunk), small + 1)
        start = resume
    return None


def _counted_spans(tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, int]]:
    """Yields where the count breaks off and resumes, around white space that an added token swallows."""
    swallowers = tuple(
        token.text for token in tokenizer.added_tokens.values() if token.strips_space
    )
    for space in _LONG_SPACE.finditer(text) if swallowers else ():
        if text.endswith(swallowers, 0, space.start()) or text.startswith(swallowers, space.end()):
            yield space.span()
    yield len(text), len(text)
