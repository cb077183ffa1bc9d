"""Runs `json`'s `raw_decode` over a text stream, with only the current value in memory.

`json` can decode only a string, and a data set may be one line of many gigabytes. So the stream is
read into a buffer, which is extended whenever a value may run past its end.
"""

import json
import re
from collections import Counter
from typing import IO, Any

from tinsmith.core.errors import UserError
from tinsmith.data.readers.options import ReadOptions

# Files that were concatenated may each have a byte-order mark.
_WHITESPACE = re.compile(r"[\s\ufeff]*")
# A line that begins with whitespace, `}`, `]` or `"` continues a row that spans several lines.
_NEXT_ROW = re.compile(r'\n(?=[^\s}\]"])')
_CHUNK_CHARACTERS = 2**16
# A number or a keyword that ends this near the end of the buffer may have been cut off.
_END_MARGIN = 64


class JsonStream:
    """Reads the values and punctuation of a JSON text one at a time, and counts its lines."""

    def __init__(self, stream: IO[str], file: str, options: ReadOptions) -> None:
        self._stream = stream
        self._file = file
        self._options = options
        self._decoder = json.JSONDecoder(object_pairs_hook=self._make_object)
        # A key that came twice in an object within the last value, if any did.
        self.repeated_key: str | None = None
        self.rewind()

    @property
    def origin(self) -> str:
        """The file and the current line, for error messages."""
        return f"{self._file}, line {self.line}"

    def rewind(self) -> None:
        """Goes back to the start of the text."""
        self._stream.seek(0)
        self._buffer = ""
        self._position = 0  # in the buffer
        self._buffer_column = 0  # the column of the buffer's first character
        self._is_exhausted = False
        self.line = 1

    def peek(self, length: int = 1) -> str:
        """Skips whitespace, and returns the next characters without consuming them."""
        while True:
            whitespace = _WHITESPACE.match(self._buffer, self._position)
            assert whitespace is not None
            if whitespace[0]:
                self._advance_to(whitespace.end())
            end = self._position + length
            if self._is_exhausted or end <= len(self._buffer):
                return self._buffer[self._position : end]
            self._refill(_CHUNK_CHARACTERS)

    def accept(self, punctuation: str) -> bool:
        """Consumes the next character if it is this one, and returns whether it was."""
        if self.peek() != punctuation:
            return False
        self._position += 1
        return True

    def read_value(self) -> tuple[Any, str]:
        """Consumes the next value, and returns it with its text.

        For a value that is invalid or too large, it raises `UserError` and consumes nothing.
        """
        self.peek()
        while True:
            self.repeated_key = None
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
                if not self._may_be_cut_off(end):
                    break
            except json.JSONDecodeError as error:
                # For a string with no end, `error.pos` is where the string starts.
                is_unterminated = error.msg.startswith("Unterminated string")
                if not self._may_be_cut_off(len(self._buffer) if is_unterminated else error.pos):
                    raise self._syntax_error(error) from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self.origin}: {error}") from None
            self._double_buffer()
        text = self._buffer[self._position : end]
        self._advance_to(end)
        return value, text

    def skip_to_next_row(self) -> None:
        """Skips to the next line on which a row may begin, to recover from an invalid row."""
        while True:
            match = _NEXT_ROW.search(self._buffer, self._position)
            if match or self._is_exhausted:
                self._advance_to(match.end() if match else len(self._buffer))
                return
            # The last character is kept, because it may be the newline before a row.
            self._advance_to(max(self._position, len(self._buffer) - 1))
            self._refill(_CHUNK_CHARACTERS)

    def _make_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            key_counts = Counter(key for key, _ in pairs)
            self.repeated_key = key_counts.most_common(1)[0][0]
        return fields

    def _may_be_cut_off(self, position: int) -> bool:
        return not self._is_exhausted and position > len(self._buffer) - _END_MARGIN

    def _double_buffer(self) -> None:
        """Reads more of a long value. Doubling keeps the repeated decoding linear in its size."""
        buffered = len(self._buffer) - self._position
        allowed = self._options.max_row_size + _END_MARGIN - buffered
        if allowed <= 0:
            raise self._options.too_large_error(self.origin)
        self._refill(min(max(buffered, _CHUNK_CHARACTERS), allowed))

    def _refill(self, size: int) -> None:
        """Drops the consumed part of the buffer, and appends up to `size` characters."""
        self._buffer_column = self._column_at(self._position)
        chunk = self._stream.read(size)
        self._is_exhausted = not chunk
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0

    def _advance_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _column_at(self, position: int) -> int:
        """Returns the column of a position in the buffer, counted from 0."""
        newline = self._buffer.rfind("\n", 0, position)
        return self._buffer_column + position if newline < 0 else position - newline - 1

    def _syntax_error(self, error: json.JSONDecodeError) -> UserError:
        """Restates a decoding error, whose own line and column count from the buffer's start."""
        cause = error.msg.removesuffix(" at")
        valid_text = self._buffer[self._position : error.pos]
        if self._buffer.startswith(("}", "]"), error.pos) and valid_text.rstrip().endswith(","):
            cause = "a comma follows the last item"
        line = self.line + valid_text.count("\n")
        column = self._column_at(error.pos) + 1
        place = f"column {column}" if line == self.line else f"line {line}, column {column}"
        return UserError(f"{self.origin}: not valid JSON: {cause} at {place}")
