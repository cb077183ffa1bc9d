"""Steps through the JSON values of a text, with only the current one in memory, and knows each one's line."""

import json
import re
from collections import Counter
from typing import IO, Any

from tinsmith.core.errors import UserError
from tinsmith.data.readers.options import ReadOptions

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte-order mark each
_NEXT_ROW = re.compile(r'\n(?=[^\s}\]"])')  # the other lines continue a row that spans several
_CHUNK = 2**16
_MARGIN = 64  # this near the end of the buffer, a number or a keyword may have been cut


class _Repeats:
    """Makes the decoder's objects, and notes a key that comes twice in one."""

    def __init__(self) -> None:
        self.key: str | None = None

    def make_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            self.key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        return found


class JsonCursor:
    def __init__(self, stream: IO[str], file: str, options: ReadOptions) -> None:
        self._stream = stream
        self._file = file
        self._options = options
        self._repeats = _Repeats()
        self._decoder = json.JSONDecoder(object_pairs_hook=self._repeats.make_object)
        self.rewind()

    @property
    def origin(self) -> str:
        return f"{self._file}, line {self._line}"

    @property
    def repeated_key(self) -> str | None:
        """A key that came twice in an object of the last value."""
        return self._repeats.key

    def rewind(self) -> None:
        self._stream.seek(0)
        self._buffer = ""
        self._position = 0
        self._line = 1
        self._row_line = 0  # on which the last row began
        self._rows_on_line = 0
        self._column = 0  # of the buffer's first character
        self._exhausted = False

    def begin_row(self) -> str:
        """Returns the origin of the row that comes next. A line may have many rows, and each gets its own."""
        self._rows_on_line = self._rows_on_line + 1 if self._line == self._row_line else 1
        self._row_line = self._line
        return (
            self.origin if self._rows_on_line == 1 else f"{self.origin}, row {self._rows_on_line}"
        )

    def peek(self, length: int = 1) -> str:
        """Passes over any space, and returns the next characters. At the end of the text there are none."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space is not None
            self._move(space.end())
            if self._exhausted or len(self._buffer) - self._position >= length:
                return self._buffer[self._position : self._position + length]
            self._read(_CHUNK)

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        if found:
            self._move(self._position + 1)
        return found

    def value(self) -> tuple[Any, str]:
        """Returns the next value and its text. If that is not valid or too large, it raises and stays where it is."""
        self.peek()
        while True:
            self._repeats.key = None
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
                if not self._may_be_cut(end):
                    break
            except json.JSONDecodeError as error:
                reached = (
                    len(self._buffer) if error.msg.startswith("Unterminated string") else error.pos
                )
                if not self._may_be_cut(reached):
                    raise self._invalid(error) from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self.origin}: {error}") from None
            self._read_more_of_the_value()
        text = self._buffer[self._position : end]
        self._move(end)
        return value, text

    def skip_to_next_row(self) -> None:
        """Goes to the next line on which a row may begin."""
        while True:
            found = _NEXT_ROW.search(self._buffer, self._position)
            if found or self._exhausted:
                self._move(found.end() if found else len(self._buffer))
                return
            self._move(max(self._position, len(self._buffer) - 1))
            self._read(_CHUNK)

    def _may_be_cut(self, position: int) -> bool:
        return not self._exhausted and position > len(self._buffer) - _MARGIN

    def _read_more_of_the_value(self) -> None:
        """Doubles the buffer, so that parsing a long value again and again takes linear time."""
        held = len(self._buffer) - self._position
        allowed = self._options.max_row_size + _MARGIN - held
        if allowed <= 0:
            raise self._options.too_large(self.origin)
        self._read(min(max(held, _CHUNK), allowed))

    def _read(self, size: int) -> None:
        self._column = self._column_at(self._position)
        more = self._stream.read(size)
        self._exhausted = not more
        self._buffer = self._buffer[self._position :] + more
        self._position = 0

    def _move(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _column_at(self, position: int) -> int:
        line_end = self._buffer.rfind("\n", 0, position)
        return self._column + position if line_end < 0 else position - line_end - 1

    def _invalid(self, error: json.JSONDecodeError) -> UserError:
        cause = error.msg.removesuffix(" at")
        before = self._buffer[self._position : error.pos]
        if self._buffer.startswith(("}", "]"), error.pos) and before.rstrip().endswith(","):
            cause = "a comma follows the last item"
        line = self._line + before.count("\n")
        column = self._column_at(error.pos) + 1
        place = f"column {column}" if line == self._line else f"line {line}, column {column}"
        return UserError(f"{self.origin}: not valid JSON: {cause} at {place}")
