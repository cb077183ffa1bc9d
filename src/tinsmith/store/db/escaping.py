"""Lets any Python string pass through the database unchanged, in text and in JSON columns.

PostgreSQL accepts no NUL, and UTF-8 has no lone surrogates. One of them in a JSON value would also
fail every query that looks inside that column. Each such character is therefore stored as the
noncharacter U+FFFF followed by four hex digits, and so is U+FFFF itself.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from tinsmith.core.errors import UserError

_MARKER = "\uffff"
_UNSAFE_CHARACTER = re.compile("[\0\ud800-\udfff\uffff]")
_ESCAPED_CHARACTER = re.compile(_MARKER + "([0-9a-f]{4})")
_JSON_ESCAPE = re.compile(r"\\(u0000|.)")


def create_engine(url: sa.URL, **options: Any) -> sa.Engine:
    """Creates an engine that escapes every column and parameter, so that no query has to."""
    engine = sa.create_engine(
        url,
        json_serializer=_dump_json,
        json_deserializer=_load_json,
        hide_parameters=True,
        **options,
    )
    engine.dialect.colspecs = {**engine.dialect.colspecs, sa.String: _EscapedString}
    return engine


class _EscapedString(sa.String):
    render_bind_cast = True

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[Any], Any]:
        return lambda value: _escape(value) if isinstance(value, str) else value

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], Any]:
        return lambda value: _unescape(value) if isinstance(value, str) else value


def _escape(text: str) -> str:
    return _UNSAFE_CHARACTER.sub(lambda match: f"{_MARKER}{ord(match[0]):04x}", text)


def _unescape(text: str) -> str:
    return _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), text)


def _dump_json(value: object) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise UserError(
            "metadata cannot hold NaN or an infinity, which JSON does not have"
        ) from None
    return _JSON_ESCAPE.sub(_replace_nul_escape, _escape(text))


def _replace_nul_escape(match: re.Match[str]) -> str:
    """Replaces JSON's own escape for NUL with ours, and leaves JSON's other escapes alone."""
    return f"{_MARKER}0000" if match[1] == "u0000" else match[0]


def _load_json(stored: str | bytes) -> Any:
    text = stored if isinstance(stored, str) else stored.decode()
    return json.loads(_ESCAPED_CHARACTER.sub(r"\\u\1", text))
