"""Reads JSON and JSON Lines alike, as a run of objects or of arrays of objects."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any

from tinsmith.core.errors import UserError
from tinsmith.data.readers.json_stream import JsonCursor
from tinsmith.data.readers.options import ReadOptions, RowTooLargeError
from tinsmith.data.record import Record, Scanned, column_name


def json_records(stream: IO[str], file: str, options: ReadOptions) -> Iterator[Scanned]:
    """An object that is the whole file, and has none of the expected columns, may have the rows as its `data`."""
    cursor = JsonCursor(stream, file, options)
    if _enter_data(cursor, file, options.expected):
        yield from _array(cursor, file)
        _leave_object(cursor)
        return
    cursor.rewind()
    while cursor.peek():
        if cursor.peek() == "[":
            yield from _array(cursor, file)
        else:
            try:
                yield _record(cursor, file)
            except UserError as error:
                yield error
                cursor.skip_to_next_row()
        cursor.take(",")


def _record(cursor: JsonCursor, file: str) -> Scanned:
    """Reads the next row. It raises if the cursor cannot get past the row."""
    start = cursor.peek(40).partition("\n")[0]
    origin = cursor.begin_row()
    if not start.startswith(("{", "[", '"', "null")):
        what = (
            "a comment, which JSON does not allow"
            if start.startswith(("//", "/*", "#"))
            else repr(start)
        )
        raise _not_an_object(origin, what)
    fields, text = cursor.value()
    if not isinstance(fields, dict):
        return _not_an_object(origin, f"{fields!r:.40}")
    if cursor.repeated_key is not None:
        return UserError(f"{origin}: the key {cursor.repeated_key!r} comes twice in an object")
    floats = [key for key, value in fields.items() if isinstance(value, float)]
    spelled = json.loads(text, parse_float=str, parse_constant=str) if floats else {}
    return Record(fields, origin, "json", {key: spelled[key] for key in floats}, file)


def _not_an_object(origin: str, found: str) -> UserError:
    return UserError(
        f'{origin}: a row should be a JSON object, such as {{"prompt": "..."}}, not {found}'
    )


def _array(cursor: JsonCursor, file: str) -> Iterator[Scanned]:
    opened = cursor.origin
    cursor.take("[")
    while not cursor.take("]"):
        if not cursor.peek():
            raise UserError(
                f"{opened}: the array that opens here never closes. Is the file cut short?"
            )
        yield _record(cursor, file)
        cursor.take(",")


def _enter_data(cursor: JsonCursor, file: str, expected: Collection[str]) -> bool:
    """Goes to the array of rows, if the file is one object that has them as its `data`."""
    if cursor.peek() != "{":
        return False
    try:
        first = _record(cursor, file)
    except RowTooLargeError:
        return _seek_data(cursor, expected)
    except UserError:
        return False
    if cursor.peek() or isinstance(first, UserError):
        return False
    has_expected_column = any(map(first.columns, expected))
    if _is_data_frame(first.fields):
        raise first.error(
            'this is a table by columns, not by rows. In pandas, save it with orient="records"'
        )
    return (
        isinstance(first.fields.get("data"), list)
        and not has_expected_column
        and _seek_data(cursor, expected)
    )


def _seek_data(cursor: JsonCursor, expected: Collection[str]) -> bool:
    """Walks through the keys of the file's first object, as far as an array named `data`."""
    cursor.rewind()
    try:
        while cursor.take("{") or cursor.take(","):
            name, _ = cursor.value()
            if column_name(str(name)) in map(column_name, expected) or not cursor.take(":"):
                return False
            if name == "data":
                return cursor.peek() == "["
            cursor.value()
    except UserError:
        return False
    return False


def _leave_object(cursor: JsonCursor) -> None:
    while cursor.take(",") or cursor.take(":"):
        cursor.value()
    if not cursor.take("}") or cursor.peek():
        raise UserError(
            f"{cursor.origin}: the object that holds the rows should end here, and the file with it"
        )


def _is_data_frame(fields: Mapping[str, Any]) -> bool:
    """As `to_json` writes one by default, or with `orient="split"` or `"index"`."""
    nested = bool(fields) and all(
        isinstance(value, dict) and "role" not in value for value in fields.values()
    )
    return nested or fields.keys() - {"index"} == {"columns", "data"}
