"""Lets any Python string through the database unchanged, in text and in JSON.

PostgreSQL takes no NUL, and UTF-8 has no lone surrogates. One of them in a JSON value would also fail every query that
looks inside that column. Each is stored as the noncharacter U+FFFF and four hex digits, and so is U+FFFF itself.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from tinsmith.core.errors import UserError

_MARK = "\uffff"
_UNSAFE = re.compile("[\0\ud800-\udfff\uffff]")
_ESCAPED = re.compile(_MARK + "([0-9a-f]{4})")
_JSON_ESCAPE = re.compile(r"\\(u0000|.)")


def create_engine(url: sa.URL, **options: Any) -> sa.Engine:
    """It escapes in every column and parameter, so that no table or query has to ask."""
    engine = sa.create_engine(
        url, json_serializer=_dump, json_deserializer=_load, hide_parameters=True, **options
    )
    engine.dialect.colspecs = {**engine.dialect.colspecs, sa.String: _Text}
    return engine


class _Text(sa.String):
    render_bind_cast = True

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[Any], Any]:
        return lambda value: _escape(value) if isinstance(value, str) else value

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], Any]:
        return lambda value: _unescape(value) if isinstance(value, str) else value


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"{_MARK}{ord(match[0]):04x}", text)


def _unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)


def _dump(value: object) -> str:
    try:
        text = _escape(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except ValueError:
        raise UserError(
            "metadata cannot hold NaN or an infinity, which JSON does not have"
        ) from None
    return _JSON_ESCAPE.sub(lambda match: f"{_MARK}0000" if match[1] == "u0000" else match[0], text)


def _load(text: str | bytes) -> Any:
    return json.loads(_ESCAPED.sub(r"\\u\1", text if isinstance(text, str) else text.decode()))
