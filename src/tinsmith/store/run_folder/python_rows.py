"""Stores in a run's folder the rows that were passed in from Python, and so are in no data file."""

import base64
import datetime
import decimal
import fractions
import json
import pathlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.formats import checksums
from tinsmith.system.files import replace_file

FOLDER = "python_rows"

# A value of a type that JSON lacks is stored as `{_TYPE_KEY: the type's name, "value": ...}`.
_TYPE_KEY = "__tinsmith_type__"


class _Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_CODECS: dict[type, _Codec] = {
    tuple: _Codec(list, tuple),
    set: _Codec(list, set),
    frozenset: _Codec(list, frozenset),
    complex: _Codec(str, complex),
    decimal.Decimal: _Codec(str, decimal.Decimal),
    fractions.Fraction: _Codec(str, fractions.Fraction),
    pathlib.PosixPath: _Codec(str, pathlib.PosixPath),
    datetime.datetime: _Codec(str, datetime.datetime.fromisoformat),
    datetime.date: _Codec(str, datetime.date.fromisoformat),
    datetime.time: _Codec(str, datetime.time.fromisoformat),
    # This is for a dict that JSON's objects cannot hold, such as one with integer keys.
    dict: _Codec(lambda value: [list(item) for item in value.items()], dict),
    bytes: _Codec(lambda value: base64.b64encode(value).decode(), base64.b64decode),
    np.ndarray: _Codec(
        lambda array: [array.tolist(), array.dtype.str], lambda stored: np.array(*stored)
    ),
}
_CODECS_BY_NAME = {value_type.__name__: codec for value_type, codec in _CODECS.items()}


def write_rows(run: Path, rows_by_key: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Writes a file for each config key, with its rows or the reason why they cannot be stored."""
    folder = run / FOLDER
    for file in folder.glob("*.json"):
        if file.stem not in rows_by_key:
            file.unlink()
    for key, rows in rows_by_key.items():
        try:
            content = {"rows": _encode(rows)}
        except (TypeError, RecursionError) as error:
            content = {"reason": str(error)}
        content[checksums.KEY] = checksums.json_checksum(content)
        folder.mkdir(exist_ok=True)
        replace_file(folder / f"{key}.json", [json.dumps(content).encode()])


def read_rows(run: Path, key: str) -> list[dict[str, Any]]:
    """Returns the rows that were stored for a config key, or raises `UserError`."""
    file = run / FOLDER / f"{key}.json"
    if not file.exists():
        raise UserError(f"{run} has no copy of them")
    checksums.verify_json(file)
    content = json.loads(file.read_bytes(), object_hook=_decode_object)
    if "rows" not in content:
        raise UserError(f"the run could not keep them, because {content['reason']}")
    return list(content["rows"])


def _encode(value: Any) -> Any:
    """Returns the value in JSON's types, or raises `TypeError` if it would not read back equal."""
    if isinstance(value, np.generic):
        value = value.item()
    value_type = type(value)
    if value is None or value_type in (bool, int, float, str):
        return value
    if value_type is list:
        return list(map(_encode, value))
    if value_type is dict and _TYPE_KEY not in value and all(type(key) is str for key in value):
        return {key: _encode(item) for key, item in value.items()}
    if value_type not in _CODECS:
        raise TypeError(f"one holds a value of type {value_type.__name__}")
    return {_TYPE_KEY: value_type.__name__, "value": _encode(_CODECS[value_type].encode(value))}


def _decode_object(stored: dict[str, Any]) -> Any:
    if _TYPE_KEY not in stored:
        return stored
    return _CODECS_BY_NAME[stored[_TYPE_KEY]].decode(stored["value"])
