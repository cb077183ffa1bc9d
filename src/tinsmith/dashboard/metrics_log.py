"""Follows a run's log of metrics as it is written. It takes no lock and changes no file."""

import array
import codecs
import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pydantic_core

MetricsRow: TypeAlias = dict[str, float]

_OVERLAP_BYTES = 256
_LAST_ROW_SEARCH_BYTES = 2**16
_MAX_LISTED_LINES = 5
_MAX_INTEGER = 1e300  # A larger one may not fit in a float.


class MetricsLog:
    """The rows read so far from a JSON Lines log, stored as a column for each metric."""

    def __init__(self, file: Path) -> None:
        self.num_rows = 0
        self._file = file
        self._columns: dict[str, array.array[float]] = {}
        # Where the unread part of the file starts.
        self._offset = 0
        self._line_number = 1
        # The bytes just before the offset. They are read again, to notice a rewritten file.
        self._overlap = b""
        self._damaged_lines: list[int] = []
        self._read_error = ""
        self._has_partial_line = False

    def read_new_rows(self) -> list[MetricsRow] | None:
        """Returns the rows since the last call, or None if earlier ones have changed.

        They change when a run resumes from a checkpoint. This object is then of no further use.
        """
        self._read_error = ""
        try:
            with self._file.open("rb") as stream:
                stream.seek(self._offset - len(self._overlap))
                data = stream.read()
        except FileNotFoundError:
            data = b""
        except OSError as error:
            self._read_error = f"{self._file.name} cannot be read: {error.strerror}."
            return []
        if not data.startswith(self._overlap):
            return None

        *lines, partial_line = data[len(self._overlap) :].split(b"\n")
        rows = self._parse_lines(lines)
        row_without_newline = _parse_row(partial_line)
        if row_without_newline:
            rows.append(row_without_newline)
            partial_line = b""

        end = len(data) - len(partial_line)
        self._offset += end - len(self._overlap)
        self._line_number += len(lines)
        self._overlap = data[max(end - _OVERLAP_BYTES, 0) : end]
        self._has_partial_line = bool(partial_line.strip())
        self._append(rows)
        return rows

    @property
    def names(self) -> list[str]:
        """The names of all the metrics."""
        return [name for name in self._columns if name != "step"]

    def columns(self, start: int, only: Collection[str]) -> dict[str, list[float]]:
        """Returns `step` and the metrics in `only` (all if it is empty), from row `start` on."""
        if start >= self.num_rows:
            return {}
        names = [name for name in self.names if not only or name in only]
        return {name: self._columns[name][start:].tolist() for name in ("step", *names)}

    def problems(self, *, is_live: bool) -> list[str]:
        """Describes what could not be read.

        A live run's partial last line is still being written.
        """
        if self._read_error:
            return [self._read_error]
        lines = list(self._damaged_lines)
        if self._has_partial_line and not is_live:
            lines.append(self._line_number)
        return describe_damaged_lines(self._file.name, lines, "a step's row")

    def _parse_lines(self, lines: Sequence[bytes]) -> list[MetricsRow]:
        rows = []
        for number, line in enumerate(lines, self._line_number):
            row = _parse_row(line)
            if row:
                rows.append(row)
            elif line.strip():
                self._damaged_lines.append(number)
        return rows

    def _append(self, rows: Sequence[MetricsRow]) -> None:
        """Adds rows to the columns. A metric is NaN in each row that lacks it."""
        if not rows:
            return
        names = sorted(set(self._columns).union(*rows))
        cells = [list(map(row.get, names)) for row in rows]
        table = np.array(cells, np.float64)  # [rows, names], in which None has become NaN
        for name, values in zip(names, table.T, strict=True):
            if name not in self._columns:
                self._columns[name] = array.array("d", [math.nan]) * self.num_rows
            self._columns[name].frombytes(values.tobytes())
        self.num_rows += len(rows)


def read_last_row(file: Path) -> MetricsRow:
    """Returns a log's last valid row, or {} if it has none. Only the end of the file is read."""
    try:
        with file.open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(size - _LAST_ROW_SEARCH_BYTES, 0))
            lines = stream.read().split(b"\n")
    except OSError:
        return {}
    for line in reversed(lines):
        row = _parse_row(line)
        if row:
            return row
    return {}


def describe_damaged_lines(file_name: str, lines: Sequence[int], expected: str) -> list[str]:
    """Returns one sentence on the lines that are not what was `expected`, or [] if none."""
    if not lines:
        return []
    listing = ", ".join(map(str, lines[:_MAX_LISTED_LINES]))
    if len(lines) > _MAX_LISTED_LINES:
        listing += ", ..."
    subject = "one line is" if len(lines) == 1 else f"{len(lines):,} lines are"
    return [f"{file_name}: {subject} left out, for not being {expected} in UTF-8 JSON ({listing})."]


def _parse_row(line: bytes) -> MetricsRow | None:
    """Returns the numbers in a line, or None unless it is a JSON object with a valid `step`."""
    try:
        row = pydantic_core.from_json(line.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return None
    if not isinstance(row, dict):
        return None
    try:
        # This is the quickest way to see that all the values are numbers, as they nearly always
        # are.
        sum(row.values(), 0.0)
    except (TypeError, OverflowError):
        row = {name: value for name, value in row.items() if _is_number(value)}
    step = row.get("step", -1)
    return row if step >= 0 and step % 1 == 0 else None


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < _MAX_INTEGER)
