"""Reads JSON and JSON Lines alike, as a sequence of objects and of arrays of objects."""

import json
from collections.abc import Iterator, Mapping
from typing import IO, Any

from tinsmith.core.errors import UserError
from tinsmith.data.readers.json_stream import JsonStream
from tinsmith.data.readers.options import ReadOptions, RowTooLargeError
from tinsmith.data.record import Record, RecordOrError, column_name

_QUOTED_CHARACTERS = 40  # of something that is not a row, in the error about it


def json_records(text: IO[str], file: str, options: ReadOptions) -> Iterator[RecordOrError]:
    """Yields the rows of a JSON or JSON Lines file.

    A file that is one object, with none of the expected columns, may have its rows in `data`.
    """
    reader = _JsonRowReader(text, file, options)
    if reader.enter_data_array():
        yield from reader.read_array()
        reader.leave_wrapper()
    else:
        reader.rewind()
        yield from reader.read_top_level()


class _JsonRowReader:
    """Finds the rows in one JSON text."""

    def __init__(self, text: IO[str], file: str, options: ReadOptions) -> None:
        self._stream = JsonStream(text, file, options)
        self._file = file
        self._expected_columns = options.expected_columns
        self._last_row_line = 0
        self._rows_on_line = 0

    def rewind(self) -> None:
        self._stream.rewind()
        self._last_row_line = 0

    def read_top_level(self) -> Iterator[RecordOrError]:
        """Yields rows and the rows of arrays to the end, and resumes after an invalid row."""
        stream = self._stream
        while first_character := stream.peek():
            if first_character == "[":
                yield from self.read_array()
            else:
                try:
                    yield self._read_row()
                except UserError as error:
                    yield error
                    stream.skip_to_next_row()
            stream.accept(",")

    def read_array(self) -> Iterator[RecordOrError]:
        """Yields the rows of the array that comes next. Invalid JSON within it ends the file."""
        stream = self._stream
        array_origin = stream.origin
        stream.accept("[")
        while not stream.accept("]"):
            if not stream.peek():
                raise UserError(
                    f"{array_origin}: the array that opens here never closes. "
                    "Is the file cut short?"
                )
            yield self._read_row()
            stream.accept(",")

    def enter_data_array(self) -> bool:
        """Goes to the array of rows and returns True, if the file is like `{"data": [...]}`."""
        if self._stream.peek() != "{":
            return False
        try:
            first = self._read_row()
        except RowTooLargeError:
            return self._seek_data_key()
        except UserError:
            return False
        if self._stream.peek() or isinstance(first, UserError):
            return False
        if _is_data_frame(first.fields):
            raise first.error(
                'this is a table by columns, not by rows. In pandas, save it with orient="records"'
            )
        has_data_array = isinstance(first.fields.get("data"), list)
        is_row = first.has_column(*self._expected_columns)
        return has_data_array and not is_row and self._seek_data_key()

    def leave_wrapper(self) -> None:
        """Skips the rest of the object that holds the array of rows, which must end the file."""
        stream = self._stream
        while stream.accept(",") or stream.accept(":"):
            stream.read_value()
        if not stream.accept("}") or stream.peek():
            raise UserError(
                f"{stream.origin}: the object that holds the rows should end here, "
                "and the file with it"
            )

    def _seek_data_key(self) -> bool:
        """Walks the first object's keys, and returns whether it reached a `data` array."""
        self.rewind()
        stream = self._stream
        expected = {column_name(name) for name in self._expected_columns}
        try:
            while stream.accept("{") or stream.accept(","):
                key, _ = stream.read_value()
                if column_name(str(key)) in expected or not stream.accept(":"):
                    return False
                if key == "data":
                    return stream.peek() == "["
                stream.read_value()
        except UserError:
            return False
        return False

    def _read_row(self) -> RecordOrError:
        """Reads the next row. An error is returned if the row was consumed, and raised if not."""
        stream = self._stream
        start = stream.peek(_QUOTED_CHARACTERS).partition("\n")[0]
        origin = self._next_row_origin()
        if start.startswith(("//", "/*", "#")):
            raise _not_an_object_error(origin, "a comment, which JSON does not allow")
        if not start.startswith(("{", "[", '"', "null")):
            raise _not_an_object_error(origin, repr(start))
        fields, text = stream.read_value()
        if not isinstance(fields, dict):
            return _not_an_object_error(origin, repr(fields)[:_QUOTED_CHARACTERS])
        if stream.repeated_key is not None:
            return UserError(f"{origin}: the key {stream.repeated_key!r} comes twice in an object")
        return Record(fields, origin, "json", _float_texts(fields, text), self._file)

    def _next_row_origin(self) -> str:
        """Returns the next row's origin. Rows that share a line are told apart by a number."""
        if self._stream.line == self._last_row_line:
            self._rows_on_line += 1
            return f"{self._stream.origin}, row {self._rows_on_line}"
        self._last_row_line = self._stream.line
        self._rows_on_line = 1
        return self._stream.origin


def _float_texts(fields: Mapping[str, Any], text: str) -> dict[str, str]:
    """Returns how a row's JSON text spells each of its top-level floats, as in "1.50"."""
    float_keys = [key for key, value in fields.items() if isinstance(value, float)]
    if not float_keys:
        return {}
    with_floats_as_text = json.loads(text, parse_float=str, parse_constant=str)
    return {key: with_floats_as_text[key] for key in float_keys}


def _not_an_object_error(origin: str, actual: str) -> UserError:
    return UserError(
        f'{origin}: a row should be a JSON object, such as {{"prompt": "..."}}, not {actual}'
    )


def _is_data_frame(fields: Mapping[str, Any]) -> bool:
    """Recognises pandas' `to_json` with `orient` as "columns" (the default), "index" or "split"."""
    if fields.keys() - {"index"} == {"columns", "data"}:
        return True
    values = fields.values()
    return bool(values) and all(isinstance(each, dict) and "role" not in each for each in values)
