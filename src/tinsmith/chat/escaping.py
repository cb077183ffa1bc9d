"""Keeps a delimiter in a message's text from being encoded as the delimiter's token.

A message may contain the text `<|im_end|>`, and only the template's own `<|im_end|>` may end a
turn. So before rendering, the first character of each delimiter in a message is replaced by an
escape code. After rendering, the codes are turned back into characters and their offsets are kept.
The text is then exactly what the template would have written, and the offsets tell the encoder
which delimiters are ordinary text.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tinsmith.chat.detokenize import (
    any_of_pattern,
    decode_tokens,
    encode_continuation,
    partial_match_start,
)
from tinsmith.core.protocols import Encoder, Tokenizer

# Matches `replace("...")` or `split("...")` in a template's source. Group 2 is the string.
_STRING_REMOVAL = re.compile(r"""\b(?:replace|split)\(\s*(['"])([^'"\\]{3,})\1""")


@dataclass(frozen=True)
class RenderedText:
    """A text, and the ascending offsets of the delimiters in it that are ordinary text."""

    text: str
    escaped: tuple[int, ...] = ()

    def __add__(self, other: "RenderedText") -> "RenderedText":
        shifted = tuple(offset + len(self.text) for offset in other.escaped)
        return RenderedText(self.text + other.text, self.escaped + shifted)

    def before(self, end: int) -> "RenderedText":
        """Returns `text[:end]` with its offsets."""
        escaped = tuple(offset for offset in self.escaped if offset < end)
        return RenderedText(self.text[:end], escaped)

    def after(self, start: int) -> "RenderedText":
        """Returns `text[start:]` with its offsets."""
        escaped = tuple(offset - start for offset in self.escaped if offset >= start)
        return RenderedText(self.text[start:], escaped)


class Escaper:
    """Escapes one tokenizer's delimiters, and encodes the resulting text. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, delimiters: Mapping[int, str]) -> None:
        self._tokenizer = tokenizer
        self._delimiters = delimiters
        self._delimiter_pattern = re.compile(any_of_pattern(delimiters.values()))
        # An escape code is this prefix and a code point. It is all digits, which every Jinja filter
        # leaves alone, and the prefix is random, so that no message contains it.
        self._code_prefix = str(9 * 10**20 + secrets.randbelow(10**20))
        self._code_pattern = re.compile(self._code_prefix + r"(\d{7})")
        # A template that removes strings from a text could join two halves of a delimiter.
        removed_strings = {match[2] for match in _STRING_REMOVAL.finditer(tokenizer.chat_template)}
        self._removed_pattern = re.compile(f"({any_of_pattern(removed_strings)})")
        self._aliases = {
            text: f"{self._code_prefix}{token:07d}" for token, text in delimiters.items()
        }

    def escape(self, text: str) -> str:
        """Returns the text with its delimiters escaped, to be given to the template."""
        text = self._delimiter_pattern.sub(self._escape_match, text)
        if not self._removed_pattern.search(text):
            return text
        # Even pieces are text, and odd pieces are strings that the template may remove.
        pieces = self._removed_pattern.split(text)
        pieces[:-1:2] = map(self.escape_ending, pieces[:-1:2])
        return "".join(pieces)

    def escape_ending(self, text: str) -> str:
        """Escapes a partial delimiter at the end of a text, which the next text could complete."""
        stripped = text.rstrip()
        start = partial_match_start(stripped, self._aliases.keys())
        if start == len(stripped):
            return text
        return text[:start] + self._escape_first_character(text[start:])

    def unescape(self, text: str) -> RenderedText:
        """Turns the escape codes in the template's output back into characters."""
        if self._code_prefix not in text:
            return RenderedText(text)
        # Even pieces are text, and odd pieces are code points.
        pieces = self._code_pattern.split(text)
        pieces[1::2] = [chr(int(digits)) for digits in pieces[1::2]]
        restored = "".join(pieces)
        piece_ends = list(itertools.accumulate(map(len, pieces)))
        code_offsets = piece_ends[:-1:2]
        # A partial delimiter that nothing completed needs no offset.
        escaped = [each for each in code_offsets if self._delimiter_pattern.match(restored, each)]
        return RenderedText(restored, tuple(escaped))

    def as_text(self, text: str) -> RenderedText:
        """Returns the text with every delimiter in it marked as ordinary text."""
        matches = self._delimiter_pattern.finditer(text)
        return RenderedText(text, tuple(match.start() for match in matches))

    def decode(self, tokens: Sequence[int]) -> RenderedText:
        """Decodes tokens, and marks a delimiter as ordinary text if other tokens spelled it out."""
        pieces: list[str] = []
        escaped: list[int] = []
        length = 0
        for is_delimiter, run in itertools.groupby(tokens, self._delimiters.__contains__):
            piece = decode_tokens(self._tokenizer, run)
            if not is_delimiter:
                escaped += [length + offset for offset in self.as_text(piece).escaped]
            pieces.append(piece)
            length += len(piece)
        return RenderedText("".join(pieces), tuple(escaped))

    def encode(self, rendered: RenderedText, *, continuation: bool = False) -> list[int]:
        """Encodes the text as the start of a sequence, or as a `continuation` of one."""
        text = rendered.text
        encoder: Encoder = self._tokenizer
        if rendered.escaped:
            text = self._replace_with_aliases(text, frozenset(rendered.escaped))
            encoder = self._alias_encoder
        return encode_continuation(encoder, text) if continuation else encoder.encode(text)

    @functools.cached_property
    def _alias_encoder(self) -> Encoder:
        """An encoder that gives a delimiter's token for its alias, and not for its text."""
        aliases = {token: self._aliases[text] for token, text in self._delimiters.items()}
        return self._tokenizer.with_renamed_tokens(aliases)

    def _replace_with_aliases(self, text: str, escaped: Collection[int]) -> str:
        """Replaces each delimiter by its alias, except those at the `escaped` offsets."""

        def replacement(match: re.Match[str]) -> str:
            return match[0] if match.start() in escaped else self._aliases[match[0]]

        return self._delimiter_pattern.sub(replacement, text)

    def _escape_match(self, match: re.Match[str]) -> str:
        return self._escape_first_character(match[0])

    def _escape_first_character(self, text: str) -> str:
        return f"{self._code_prefix}{ord(text[0]):07d}{text[1:]}"
