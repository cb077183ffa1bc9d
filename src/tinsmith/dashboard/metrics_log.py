"""Follows a log of metrics as it is written, and keeps it as columns. It takes no lock and changes nothing."""

import array
import codecs
import math
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pydantic_core

Row: TypeAlias = dict[str, float]

_MARK_BYTES = 256
_LAST_ROW_BYTES = 2**16
_LISTED_LINES = 5
_LARGEST = 1e300


class FollowedLog:
    def __init__(self, file: Path) -> None:
        self.count = 0  # of rows
        self._file = file
        self._columns: dict[str, array.array[float]] = {}
        self._offset, self._line = 0, 1
        self._mark = b""  # the bytes before the offset
        self._damaged: list[int] = []
        self._error = ""
        self._is_cut = False

    def read(self) -> list[Row] | None:
        """The rows since the last call, or None if those before have changed, as they do when a run resumes."""
        self._error = ""
        try:
            with self._file.open("rb") as stream:
                stream.seek(self._offset - len(self._mark))
                text = stream.read()
        except FileNotFoundError:
            text = b""
        except OSError as error:
            self._error = f"{self._file.name} cannot be read: {error.strerror}."
            return []
        if not text.startswith(self._mark):
            return None
        *lines, rest = text[len(self._mark) :].split(b"\n")
        rows = []
        for number, line in enumerate(lines, self._line):
            if row := _row(line):
                rows.append(row)
            elif line.strip():
                self._damaged.append(number)
        if last := _row(rest):  # which lacks only its line feed
            rows, rest = [*rows, last], b""
        used = len(text) - len(rest)
        self._offset, self._line = self._offset + used - len(self._mark), self._line + len(lines)
        self._mark, self._is_cut = text[max(used - _MARK_BYTES, 0) : used], bool(rest.strip())
        self._append(rows)
        return rows

    @property
    def names(self) -> list[str]:
        return [name for name in self._columns if name != "step"]

    def columns(self, start: int, only: Collection[str]) -> dict[str, list[float]]:
        """The steps, with the metrics in `only`, or with all if it is empty."""
        names = (
            ["step", *(name for name in self.names if not only or name in only)]
            if start < self.count
            else []
        )
        return {name: self._columns[name][start:].tolist() for name in names}

    def problems(self, *, is_live: bool) -> list[str]:
        cut = [self._line] if self._is_cut and not is_live else []
        return (
            [self._error]
            if self._error
            else left_out(self._file.name, [*self._damaged, *cut], "a step's row")
        )

    def _append(self, rows: Sequence[Row]) -> None:
        names = sorted(set(self._columns).union(*rows)) if rows else []
        table = np.array([[*map(row.get, names)] for row in rows], np.float64)  # None becomes NaN
        for name, values in zip(names, table.T, strict=True):
            if name not in self._columns:
                self._columns[name] = array.array("d", [math.nan]) * self.count
            self._columns[name].frombytes(values.tobytes())
        self.count += len(rows)


def last_row(file: Path) -> Row:
    """Empty if there is none. It reads only the end of the file."""
    try:
        with file.open("rb") as stream:
            stream.seek(max(stream.seek(0, os.SEEK_END) - _LAST_ROW_BYTES, 0))
            return next(filter(None, map(_row, reversed(stream.read().split(b"\n")))), {})
    except OSError:
        return {}


def left_out(name: str, lines: Sequence[int], what: str) -> list[str]:
    """A sentence on a file's damaged lines, if it has any."""
    if not lines:
        return []
    listed: Iterable[object] = (
        lines if len(lines) <= _LISTED_LINES else [*lines[:_LISTED_LINES], "..."]
    )
    subject = "one line is" if len(lines) == 1 else f"{len(lines):,} lines are"
    return [
        f"{name}: {subject} left out, "
        f"for not being {what} in UTF-8 JSON ({', '.join(map(str, listed))})."
    ]


def _row(line: bytes) -> Row | None:
    """Only its numbers."""
    try:
        row = pydantic_core.from_json(line.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return None
    if not isinstance(row, dict):
        return None
    try:
        sum(
            row.values(), 0.0
        )  # the quickest way to see that all are numbers, as they nearly always are
    except (TypeError, OverflowError):
        row = {
            k: v
            for k, v in row.items()
            if isinstance(v, float) or (isinstance(v, int) and abs(v) < _LARGEST)
        }
    return row if row.get("step", -1) >= 0 and row["step"] % 1 == 0 else None
