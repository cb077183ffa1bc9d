"""Keeps a delimiter that a message spells apart from one that the template writes, from rendering to encoding.

Before rendering, the first character of each delimiter in a message is replaced by a code. Afterwards the codes are
taken out again and their offsets are kept, so the text is exactly the template's own.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tinsmith.chat.detokenize import any_of, decode_tokens, encode_continuation, undecided_from
from tinsmith.core.protocols import Encoder, Tokenizer

_CUTTING_CALL = re.compile(r"""\b(?:replace|split)\(\s*(['"])([^'"\\]{3,})\1""")


@dataclass(frozen=True)
class RenderedText:
    """A text, with the offsets at which a delimiter's spelling is ordinary text, in ascending order."""

    text: str
    escaped: tuple[int, ...] = ()

    def __add__(self, other: "RenderedText") -> "RenderedText":
        shifted = tuple(offset + len(self.text) for offset in other.escaped)
        return RenderedText(self.text + other.text, self.escaped + shifted)

    def before(self, end: int) -> "RenderedText":
        return RenderedText(
            self.text[:end], tuple(offset for offset in self.escaped if offset < end)
        )

    def after(self, start: int) -> "RenderedText":
        return RenderedText(
            self.text[start:], tuple(offset - start for offset in self.escaped if offset >= start)
        )


class Escaper:
    """Escapes one tokenizer's delimiters, and encodes the text that results. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, delimiters: Mapping[int, str]) -> None:
        self._tokenizer = tokenizer
        self._delimiters = delimiters
        self._pattern = re.compile(any_of(delimiters.values()))
        # Codes are digits, which every filter of a template leaves alone, and random, so that no text holds one.
        self._prefix = str(9 * 10**20 + secrets.randbelow(10**20))
        self._code = re.compile(self._prefix + r"(\d{7})")
        # A template that cuts words out of a text could join two halves of a delimiter.
        cuts = {match[2] for match in _CUTTING_CALL.finditer(tokenizer.chat_template)}
        self._cut = re.compile(f"({any_of(cuts)})")
        self._aliases = {text: f"{self._prefix}{token:07d}" for token, text in delimiters.items()}

    def escape(self, text: str) -> str:
        """Returns what to give the template in place of the text."""
        text = self._pattern.sub(self._coded_match, text)
        if not self._cut.search(text):
            return text
        pieces = self._cut.split(text)  # text and what the template may cut out, in turn
        pieces[:-1:2] = map(self.escape_ending, pieces[:-1:2])
        return "".join(pieces)

    def escape_ending(self, text: str) -> str:
        """Escapes the start of a delimiter at the end of a text, which the next text could complete."""
        body = text.rstrip()
        start = undecided_from(body, self._aliases.keys())
        return text if start == len(body) else text[:start] + self._with_code(text[start:])

    def unescape(self, text: str) -> RenderedText:
        """Takes the codes out of what the template has rendered."""
        if self._prefix not in text:
            return RenderedText(text)
        pieces = self._code.split(text)  # text and code points, in turn
        pieces[1::2] = [chr(int(digits)) for digits in pieces[1::2]]
        ends = list(itertools.accumulate(map(len, pieces)))
        whole = "".join(pieces)
        return RenderedText(
            whole, tuple(offset for offset in ends[:-1:2] if self._pattern.match(whole, offset))
        )

    def as_text(self, text: str) -> RenderedText:
        """Marks every delimiter in the text as ordinary text."""
        return RenderedText(text, tuple(match.start() for match in self._pattern.finditer(text)))

    def as_sampled(self, tokens: Sequence[int]) -> RenderedText:
        """Spells the tokens, and marks as ordinary text each delimiter that was written in several of them."""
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
            text = self._with_aliases(text, frozenset(rendered.escaped))
            encoder = self._alias_encoder
        return encode_continuation(encoder, text) if continuation else encoder.encode(text)

    @functools.cached_property
    def _alias_encoder(self) -> Encoder:
        """To this encoder a delimiter is ordinary text, and only its alias is its token."""
        return self._tokenizer.with_renamed_tokens(
            {token: self._aliases[text] for token, text in self._delimiters.items()}
        )

    def _with_aliases(self, text: str, escaped: Collection[int]) -> str:
        return self._pattern.sub(
            lambda match: match[0] if match.start() in escaped else self._aliases[match[0]], text
        )

    def _coded_match(self, match: re.Match[str]) -> str:
        return self._with_code(match[0])

    def _with_code(self, text: str) -> str:
        return f"{self._prefix}{ord(text[0]):07d}{text[1:]}"
