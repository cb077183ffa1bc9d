"""Reads JSON and JSON Lines alike, as a run of objects or of arrays of objects, and knows each object's line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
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
        return Record(fields, origin, "json", {key: spelled[key] for key in floats})


def json_records(text: str, file: str) -> Iterator[Record]:
    cursor = _Cursor(text, file)
    while not cursor.ended:
        opened = cursor.line
        if not cursor.take("["):
            yield cursor.record()
            cursor.take(",")
            continue
        while not cursor.take("]"):
            if cursor.ended:
                raise UserError(
                    f"{file}, line {opened}: the array that opens here never closes. Is the file cut short?"
                )
            yield cursor.record()
            cursor.take(",")
