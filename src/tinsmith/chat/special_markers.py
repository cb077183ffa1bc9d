"""Keeps ordinary tokens that spell a special token, such as `<|end|>`, from counting as markup."""

import codecs
import collections
import itertools
import re
from collections.abc import Sequence

from tinsmith.chat.detokenize import any_of_pattern
from tinsmith.chat.response_template import ESCAPE
from tinsmith.core.protocols import Tokenizer


class SpecialMarkers:
    """Those of a tokenizer's special tokens that a text about its markup mentions."""

    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        self.tokenizer = tokenizer
        self.texts = {
            token: added.text
            for token, added in tokenizer.added_tokens.items()
            if added.special and len(added.text) > 1 and added.text in markup
        }
        self.pattern = re.compile(any_of_pattern(self.texts.values()))
        self.longest = max(map(len, self.texts.values()), default=0)


class SpellingEscaper:
    """Puts `ESCAPE` before the last character of each marker that one reply spells out.

    It follows the tokens apart from the text, which may lag behind them or stop short of them.
    """

    def __init__(self, markers: SpecialMarkers) -> None:
        self._markers = markers
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._ordinary_ending = ""  # the last characters, as far back as they are ordinary text
        self._num_decoded = 0
        self._num_escaped = 0
        self._offsets: collections.deque[int] = collections.deque()

    def escape(self, text: str, tokens: Sequence[int]) -> str:
        """Takes the reply's next tokens and its next text, and returns that text escaped."""
        for is_marker, run in itertools.groupby(tokens, self._markers.texts.__contains__):
            decoded = self._decoder.decode(b"".join(map(self._markers.tokenizer.token_bytes, run)))
            if is_marker:
                self._ordinary_ending = ""
            else:
                self._find_spellings(decoded)
            self._num_decoded += len(decoded)

        start = self._num_escaped
        self._num_escaped += len(text)
        cuts = [0]
        while self._offsets and self._offsets[0] < self._num_escaped:
            cuts.append(self._offsets.popleft() - start)
        return ESCAPE.join(text[begin:end] for begin, end in itertools.pairwise([*cuts, len(text)]))

    def _find_spellings(self, decoded: str) -> None:
        """Notes the offset of the last character of each marker that ends in this ordinary text."""
        num_earlier = len(self._ordinary_ending)
        text = self._ordinary_ending + decoded
        for match in self._markers.pattern.finditer(text):
            if match.end() > num_earlier:
                self._offsets.append(self._num_decoded - num_earlier + match.end() - 1)
        self._ordinary_ending = text[max(len(text) - self._markers.longest, 0) :]
