"""Keeps in a run's folder the rows that were given in Python, which no file that the config names holds."""

import base64
import datetime
import decimal
import fractions
import json
import pathlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.formats import checksums
from tinsmith.system.files import replace_file

FOLDER = "python_rows"

_TYPE = "__tinsmith_type__"
# The types that JSON lacks, each with the way to write a value and the way to read it back.
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind: (list, kind) for kind in (tuple, set, frozenset)},
    **{
        kind: (str, kind)
        for kind in (complex, decimal.Decimal, fractions.Fraction, pathlib.PosixPath)
    },
    **{
        kind: (str, kind.fromisoformat)
        for kind in (datetime.datetime, datetime.date, datetime.time)
    },
    dict: (lambda value: [list(item) for item in value.items()], dict),
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    np.ndarray: (lambda value: [value.tolist(), value.dtype.str], lambda parts: np.array(*parts)),
}
_READERS = {kind.__name__: read for kind, (_, read) in _CODECS.items()}


def write_rows(run: Path, sources: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Stores the rows of each source under its key in the config, or the reason why they cannot be stored."""
    folder = run / FOLDER
    for file in folder.glob("*.json"):
        if file.stem not in sources:
            file.unlink()
    for key, rows in sources.items():
        try:
            stored = {"rows": _encoded(rows)}
        except (TypeError, RecursionError) as error:
            stored = {"reason": str(error)}
        folder.mkdir(exist_ok=True)
        sealed = {**stored, checksums.KEY: checksums.json_checksum(stored)}
        replace_file(folder / f"{key}.json", [json.dumps(sealed).encode()])


def read_rows(run: Path, key: str) -> list[dict[str, Any]]:
    file = run / FOLDER / f"{key}.json"
    if not file.exists():
        raise UserError(f"{run} has no copy of them")
    checksums.verify_json(file)
    stored = json.loads(file.read_bytes(), object_hook=_decoded)
    if "rows" not in stored:
        raise UserError(f"the run could not keep them, because {stored['reason']}")
    return list(stored["rows"])


def _encoded(value: Any) -> Any:
    """Raises `TypeError` for a value that would not come back as it is."""
    if isinstance(value, np.generic):
        value = value.item()
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return list(map(_encoded, value))
    if kind is dict and _TYPE not in value and all(type(key) is str for key in value):
        return {key: _encoded(each) for key, each in value.items()}
    if kind not in _CODECS:
        raise TypeError(f"one holds a value of type {kind.__name__}")
    write, _ = _CODECS[kind]
    return {_TYPE: kind.__name__, "value": _encoded(write(value))}


def _decoded(table: dict[str, Any]) -> Any:
    return _READERS[table[_TYPE]](table["value"]) if _TYPE in table else table
