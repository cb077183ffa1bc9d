"""Reads CSV and TSV files as people save them. Every cell stays text."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO

from tinsmith.core.errors import UserError
from tinsmith.data.readers.options import ReadOptions
from tinsmith.data.record import Record, Scanned, column_name

_log = logging.getLogger(__name__)

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 30  # lines
_HEADER_CHARACTERS = 100_000  # of each line that are searched for the names of columns
_QUOTING = 'Put double quotes around the whole cell, and write each one inside it twice ("")'


def delimited_records(
    stream: IO[str], file: str, suffix: str, options: ReadOptions
) -> Iterator[Scanned]:
    """A file whose `suffix` does not say that it is a table must have a header that names an expected column."""
    csv.field_size_limit(2**31 - 1)
    lines = _lines(stream, options)
    head = _first_lines(lines)
    separators = ("\t" if suffix == ".tsv" else ",") + _SEPARATORS
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t ]*\n', head[0], re.IGNORECASE) if head else None
    if declared:
        separators = declared[1]
        head[0] = "\n"
    expected = {column_name(name) for name in options.expected}
    start, separator = _find_header(head, separators, expected)
    if start == len(head):
        return
    has_expected_column = expected.intersection(
        map(column_name, _filled_cells(head[start], separator))
    )
    if expected and not has_expected_column and suffix not in (".csv", ".tsv") and not declared:
        raise _not_a_table(file, head[start], options)

    rows = _rows(chain(head[start:], lines), start, separator, file, options)
    first = next(rows, None)
    if first is None:
        return
    if isinstance(first, UserError):
        raise first
    header = _header(*first)
    _pass_over_title(head[:start], head[start], separator, len(header), file)
    for index, row in enumerate(rows):
        if isinstance(row, UserError):
            yield row
            continue
        origin, cells = row
        if (
            not index
            and separator == "|"
            and all(re.fullmatch(":?-+:?", cell) for cell in cells if cell)
        ):  # Markdown
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            yield UserError(
                f"{origin}: the header has {len(header)} columns, but this row has {len(cells)}. "
                "Give every row a cell "
                f"for each column, and put double quotes around text that holds {separator!r} or "
                "a line break"
            )
            continue
        pairs = list(zip(header, cells, strict=False))
        if all(
            column_name(cell[:200]) == name for name, cell in pairs
        ):  # as where two files were joined
            continue
        fields = {
            name or f"column_{number}": cell
            for number, (name, cell) in enumerate(pairs, 1)
            if name or cell
        }
        yield Record(fields, origin, "delimited", file=file)


def _not_a_table(file: str, first_line: str, options: ReadOptions) -> UserError:
    example = next(iter(options.expected))
    remedy = options.offer(
        ". If this is a table, name its column of prompts with {}", "columns.prompt", "NAME"
    )
    return UserError(
        f"{file} looks like plain text, which has no rows: it begins {first_line[:60].strip()!r}, "
        "and has no header "
        f"with a column such as {example!r}. Save the data as JSON Lines, CSV or Parquet{remedy}"
    )


def _lines(stream: IO[str], options: ReadOptions) -> Iterator[str]:
    """Yields the lines as far as the first that is over the limit of size, which is cut just beyond it."""
    while True:
        line = stream.readline(options.max_row_size + 1)
        if line:
            yield line
        if not line or len(line) > options.max_row_size:
            return


def _first_lines(lines: Iterator[str]) -> list[str]:
    """Takes the lines among which the header must be."""
    head = []
    filled = 0
    for line in lines:
        head.append(line)
        filled += _is_filled(line, _SEPARATORS)
        if filled > _HEADER_WITHIN:
            break
    return head


def _is_filled(line: str, separators: str) -> bool:
    return bool(line[:_HEADER_CHARACTERS].strip(f'{separators} "\n'))


def _filled_cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(
            csv.reader([line[:_HEADER_CHARACTERS]], delimiter=separator, skipinitialspace=True)
        )
        return [cell for cell in cells if cell.strip()]
    return []


def _find_header(lines: list[str], separators: str, expected: set[str]) -> tuple[int, str]:
    """The first line that names most of the expected columns, or else the first line, and what splits it best."""

    def merit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, separator = candidate
        cells = _filled_cells(lines[index], separator)
        return len(expected.intersection(map(column_name, cells))), bool(cells), -index, len(cells)

    filled = [index for index, line in enumerate(lines) if _is_filled(line, separators)]
    candidates = [
        (index, separator) for index in filled[:_HEADER_WITHIN] for separator in separators
    ]
    return max(candidates, key=merit, default=(len(lines), separators[0]))


def _header(origin: str, cells: list[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{origin}: two columns are named {name!r}. Rename one")
    return names


def _pass_over_title(lines: list[str], header: str, separator: str, width: int, file: str) -> None:
    """A line with a cell for each column is taken for a title only if it is set apart, or is spaced as prose is."""
    widths = [len(_filled_cells(line, separator)) for line in lines]
    for number, (line, filled) in enumerate(zip(lines, widths, strict=True), 1):
        is_prose = f"{separator} " not in header and 0 < line.count(separator) == line.count(
            f"{separator} "
        )
        if filled >= width and all(widths[number:]) and not is_prose:
            raise UserError(
                f"{file}, line {number}: this looks like a row, "
                f"but the header is on line {len(lines) + 1}. "
                "Remove it, or move it below the header"
            )
    if any(widths):
        _log.warning(
            "%s: the header is on line %d, and the text above it is not read", file, len(lines) + 1
        )


class _RowLines:
    """Feeds lines to the CSV reader, keeps those of the current row, and refuses a row that grows too large."""

    def __init__(self, lines: Iterable[str], skipped: int, file: str, options: ReadOptions) -> None:
        self._lines = iter(lines)
        self._file = file
        self._options = options
        self._size = 0
        self.first_line = skipped + 1
        self.held: list[str] = []

    @property
    def origin(self) -> str:
        return f"{self._file}, line {self.first_line}"

    def begin_row(self) -> None:
        self.first_line += len(self.held)
        self.held = []
        self._size = 0

    def __iter__(self) -> "_RowLines":
        return self

    def __next__(self) -> str:
        line = next(self._lines)
        self._size += len(line)
        if self._size > self._options.max_row_size:
            hint = ". Or does a quote that opens in it never close?" if self.held else ""
            raise UserError(f"{self._options.too_large(self.origin)}{hint}")
        self.held.append(line)
        return line


def _rows(
    lines: Iterable[str], skipped: int, separator: str, file: str, options: ReadOptions
) -> Iterator[tuple[str, list[str]] | UserError]:
    """Yields the origin and cells of each row that is not blank. `skipped` lines of the file come before `lines`."""
    row = _RowLines(lines, skipped, file, options)
    reader = csv.reader(row, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        row.begin_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = "never closes" if "end of data" in str(error) else "closes before its cell ends"
            yield UserError(f"{row.origin}: a quote that opens in this row {cause}. {_QUOTING}")
            continue
        if separator == "\t" and _joins_rows(row.held, cells):
            last_line = row.first_line + len(row.held) - 1
            yield UserError(
                f"{row.origin}: a quote joins the rows from here to line {last_line} into one. "
                f"{_QUOTING}. "
                "If they are one row, save the file as CSV or JSON Lines"
            )
        elif any(cell.strip() for cell in cells):
            yield row.origin, [cell.rstrip(" ") for cell in cells]


def _joins_rows(lines: list[str], cells: list[str]) -> bool:
    """Many programs write TSV with no quoting, and there two stray quotes would join the rows between them."""
    return (
        len(lines) > 1
        and len(cells) > 1
        and all(line.count("\t") == len(cells) - 1 for line in lines)
    )
