"""Reads JSON and JSON Lines alike, as a run of objects or of arrays of objects, and knows each object's line."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.data.record import Record

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte-order mark each


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} comes twice in an object")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


class _Cursor:
    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self.position, self.line = 0, 1
        self._move(0)

    @property
    def origin(self) -> str:
        return f"{self.file}, line {self.line}"

    @property
    def ended(self) -> bool:
        return self.position == len(self.text)

    def _move(self, to: int) -> None:
        space = _SPACE.match(self.text, to)
        assert space is not None
        self.line += self.text.count("\n", self.position, space.end())
        self.position = space.end()

    def take(self, mark: str) -> bool:
        if found := self.text.startswith(mark, self.position):
            self._move(self.position + 1)
        return found

    def enter(self, key: str) -> None:
        """Goes to the value of `key`, in the valid object that starts here."""
        while self.take("{") or self.take(","):
            name = self._value()
            self.take(":")
            if name == key:
                return
            self._value()

    def _value(self) -> Any:
        value, end = _DECODER.raw_decode(self.text, self.position)
        self._move(end)
        return value

    def record(self) -> Record:
        origin, start = self.origin, self.position
        if not self.text.startswith("{", start):
            found = self.text[start : start + 40].partition("\n")[0]
            what = "a comment, which JSON does not allow" if found.startswith(("//", "/*", "#")) else repr(found)
            raise UserError(f'{origin}: a row should be a JSON object, such as {{"prompt": "..."}}, not {what}')
        try:
            fields, end = _DECODER.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at")
            if self.text.startswith(("}", "]"), error.pos) and self.text[start : error.pos].rstrip().endswith(","):
                cause = "a comma follows the last item"
            raise UserError(f"{origin}: not valid JSON: {cause} at line {error.lineno}, column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin}: {error}") from None
        floats = [key for key, value in fields.items() if isinstance(value, float)]
        spelled = json.loads(self.text[start:end], parse_float=str, parse_constant=str) if floats else {}
        self._move(end)
        return Record(fields, origin, "json", {key: spelled[key] for key in floats}, self.file)


def json_records(text: str, file: str, expected: Collection[str]) -> Iterator[Record]:
    """An object that is the whole file, and has none of the `expected` columns, may have the rows as its `data`."""
    cursor = _Cursor(text, file)
    if text.startswith("{", cursor.position):
        first = cursor.record()
        if cursor.ended and _is_data_frame(first.fields):
            raise first.error('this is a table by columns, not by rows. In pandas, save it with orient="records"')
        if cursor.ended and isinstance(first.fields.get("data"), list) and not any(map(first.columns, expected)):
            cursor = _Cursor(text, file)
            cursor.enter("data")
            yield from _array(cursor)
            return
        yield first
        cursor.take(",")
    while not cursor.ended:
        yield from _array(cursor) if text.startswith("[", cursor.position) else [cursor.record()]
        cursor.take(",")


def _array(cursor: _Cursor) -> Iterator[Record]:
    opened = cursor.origin
    cursor.take("[")
    while not cursor.take("]"):
        if cursor.ended:
            raise UserError(f"{opened}: the array that opens here never closes. Is the file cut short?")
        yield cursor.record()
        cursor.take(",")


def _is_data_frame(fields: Mapping[str, Any]) -> bool:
    """As `to_json` writes one by default, or with `orient="split"` or `"index"`."""
    nested = bool(fields) and all(isinstance(value, dict) for value in fields.values())
    return nested or fields.keys() - {"index"} == {"columns", "data"}
