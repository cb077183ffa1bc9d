"""Reads CSV and TSV files as people save them, with titles, any separator and blank rows.

Every cell stays text.
"""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, NamedTuple

from tinsmith.core.errors import UserError
from tinsmith.data.readers.options import ReadOptions
from tinsmith.data.record import Record, RecordOrError, column_name

logger = logging.getLogger(__name__)

_SEPARATORS = ",\t;|"
# The header is looked for in so many lines that are not blank, and in so many characters of each.
_HEADER_SEARCH_LINES = 30
_HEADER_SEARCH_CHARACTERS = 100_000
# Excel reads a first line such as `sep=;` as naming the separator.
_SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_MARKDOWN_RULE = re.compile(":?-+:?")
_HOW_TO_QUOTE = 'Put double quotes around the whole cell, and write each one inside it twice ("")'


class _CsvRow(NamedTuple):
    origin: str
    cells: list[str]


def csv_records(
    stream: IO[str], file: str, suffix: str, options: ReadOptions
) -> Iterator[RecordOrError]:
    """Yields the rows below a table's header.

    Unless the file's `suffix` says that it is a table, its header must name an expected column.
    """
    csv.field_size_limit(2**31 - 1)
    lines = _read_lines(stream, options)
    head = _take_head(lines)
    declaration = _SEPARATOR_DECLARATION.fullmatch(head[0]) if head else None
    if declaration:
        separators = declaration[1]
        head[0] = "\n"
    else:
        # The first separator wins a tie, as it does in a table with one column.
        separators = ("\t" if suffix == ".tsv" else ",") + _SEPARATORS

    expected = {column_name(name) for name in options.expected_columns}
    header_index, separator = _find_header(head, separators, expected)
    if header_index == len(head):
        return
    header_line = head[header_index]
    is_surely_table = declaration or suffix in (".csv", ".tsv")
    if expected and not is_surely_table:
        header_cells = _filled_cells(header_line, separator)
        if not _count_expected(header_cells, expected):
            raise _not_a_table_error(file, header_line, options)

    rows = _parse_rows(chain(head[header_index:], lines), header_index, separator, file, options)
    header_row = next(rows, None)
    if header_row is None:
        return
    if isinstance(header_row, UserError):
        raise header_row
    names = _column_names(header_row)
    _check_title(head[:header_index], header_line, separator, len(names), file)
    yield from _to_records(rows, names, separator, file)


def _to_records(
    rows: Iterable[_CsvRow | UserError], names: list[str], separator: str, file: str
) -> Iterator[RecordOrError]:
    """Pairs each row's cells with the column names, and skips rows that hold no data."""
    for index, row in enumerate(rows):
        if isinstance(row, UserError):
            yield row
        elif index == 0 and separator == "|" and _is_markdown_rule(row.cells):
            continue
        elif len(row.cells) < len(names) or any(row.cells[len(names) :]):
            yield UserError(
                f"{row.origin}: the header has {len(names)} columns, but this row has "
                f"{len(row.cells)}. Give every row a cell for each column, and put double quotes "
                f"around text that holds {separator!r} or a line break"
            )
        elif not _repeats_header(row.cells, names):
            fields = {}
            for number, (name, cell) in enumerate(zip(names, row.cells, strict=False), 1):
                if name or cell:
                    fields[name or f"column_{number}"] = cell
            yield Record(fields, row.origin, "csv", file=file)


def _is_markdown_rule(cells: list[str]) -> bool:
    return all(_MARKDOWN_RULE.fullmatch(cell) for cell in cells if cell)


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Returns whether a row is the header again, as it is where two files were concatenated."""
    return all(column_name(cell[:200]) == name for name, cell in zip(names, cells, strict=False))


def _not_a_table_error(file: str, first_line: str, options: ReadOptions) -> UserError:
    example = next(iter(options.expected_columns))
    remedy = options.suggest_setting(
        ". If this is a table, name its column of prompts with {}", "columns.prompt", "NAME"
    )
    return UserError(
        f"{file} looks like plain text, which has no rows: it begins {first_line[:60].strip()!r}, "
        f"and has no header with a column such as {example!r}. Save the data as JSON Lines, CSV or "
        f"Parquet{remedy}"
    )


def _read_lines(stream: IO[str], options: ReadOptions) -> Iterator[str]:
    """Yields the lines. One that is over the size limit is cut just beyond it, and is the last."""
    while line := stream.readline(options.max_row_size + 1):
        yield line
        if len(line) > options.max_row_size:
            return


def _take_head(lines: Iterator[str]) -> list[str]:
    """Consumes and returns the lines among which the header must be."""
    head = []
    num_filled = 0
    for line in lines:
        head.append(line)
        num_filled += _is_filled(line, _SEPARATORS)
        if num_filled > _HEADER_SEARCH_LINES:
            break
    return head


def _is_filled(line: str, separators: str) -> bool:
    return bool(line[:_HEADER_SEARCH_CHARACTERS].strip(f'{separators} "\n'))


def _filled_cells(line: str, separator: str) -> list[str]:
    """Returns the cells of one line that are not blank, or [] if it cannot be parsed."""
    start = line[:_HEADER_SEARCH_CHARACTERS]
    try:
        cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell for cell in cells if cell.strip()]


def _count_expected(cells: list[str], expected: set[str]) -> int:
    return len(expected.intersection(map(column_name, cells)))


def _find_header(lines: list[str], separators: str, expected: set[str]) -> tuple[int, str]:
    """Returns the header's index, which is `len(lines)` if all are blank, and its separator.

    The header is the first of the lines that name the most expected columns. Its separator is the
    one that splits it into the most cells.
    """

    def rank(candidate: tuple[int, str]) -> tuple[int, ...]:
        index, separator = candidate
        cells = _filled_cells(lines[index], separator)
        return _count_expected(cells, expected), bool(cells), -index, len(cells)

    filled = [index for index, line in enumerate(lines) if _is_filled(line, separators)]
    candidates = [
        (index, separator) for index in filled[:_HEADER_SEARCH_LINES] for separator in separators
    ]
    return max(candidates, key=rank, default=(len(lines), separators[0]))


def _column_names(header: _CsvRow) -> list[str]:
    """Returns the header's normalised names, without any empty ones at its end."""
    names = [column_name(cell) for cell in header.cells]
    while names and not names[-1]:
        names.pop()
    for name in names:
        if name and names.count(name) > 1:
            raise UserError(f"{header.origin}: two columns are named {name!r}. Rename one")
    return names


def _check_title(
    lines: list[str], header_line: str, separator: str, num_columns: int, file: str
) -> None:
    """Warns that the lines above the header are skipped, or raises if one looks like a row.

    A line with a cell for each column is taken for a title only if a blank line follows it, or if
    it is spaced like prose and the header is not.
    """
    header_number = len(lines) + 1
    spaced_separator = f"{separator} "
    cell_counts = [len(_filled_cells(line, separator)) for line in lines]
    for index, line in enumerate(lines):
        is_spaced = 0 < line.count(separator) == line.count(spaced_separator)
        is_prose = is_spaced and spaced_separator not in header_line
        is_set_apart = 0 in cell_counts[index + 1 :]
        if cell_counts[index] >= num_columns and not is_set_apart and not is_prose:
            raise UserError(
                f"{file}, line {index + 1}: this looks like a row, but the header is on line "
                f"{header_number}. Remove it, or move it below the header"
            )
    if any(cell_counts):
        logger.warning(
            "%s: the header is on line %d, and the text above it is not read", file, header_number
        )


class _LineFeeder:
    """Feeds lines to `csv.reader`, keeps the current row's, and rejects a row that is too large."""

    def __init__(self, lines: Iterable[str], skipped: int, file: str, options: ReadOptions) -> None:
        self._lines = iter(lines)
        self._file = file
        self._options = options
        self._row_size = 0
        self.row_lines: list[str] = []
        self.first_line_number = skipped + 1

    @property
    def origin(self) -> str:
        return f"{self._file}, line {self.first_line_number}"

    def begin_row(self) -> None:
        self.first_line_number += len(self.row_lines)
        self.row_lines = []
        self._row_size = 0

    def __iter__(self) -> "_LineFeeder":
        return self

    def __next__(self) -> str:
        line = next(self._lines)
        self._row_size += len(line)
        if self._row_size > self._options.max_row_size:
            hint = ". Or does a quote that opens in it never close?" if self.row_lines else ""
            raise UserError(f"{self._options.too_large_error(self.origin)}{hint}")
        self.row_lines.append(line)
        return line


def _parse_rows(
    lines: Iterable[str], skipped: int, separator: str, file: str, options: ReadOptions
) -> Iterator[_CsvRow | UserError]:
    """Yields each row that is not blank. `skipped` lines of the file come before `lines`."""
    feeder = _LineFeeder(lines, skipped, file, options)
    reader = csv.reader(feeder, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        feeder.begin_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = "never closes" if "end of data" in str(error) else "closes before its cell ends"
            yield UserError(
                f"{feeder.origin}: a quote that opens in this row {cause}. {_HOW_TO_QUOTE}"
            )
            continue
        if separator == "\t" and _quotes_join_rows(feeder.row_lines, cells):
            last_line_number = feeder.first_line_number + len(feeder.row_lines) - 1
            yield UserError(
                f"{feeder.origin}: a quote joins the rows from here to line "
                f"{last_line_number} into "
                f"one. {_HOW_TO_QUOTE}. If they are one row, save the file as CSV or JSON Lines"
            )
        elif any(cell.strip() for cell in cells):
            yield _CsvRow(feeder.origin, [cell.rstrip(" ") for cell in cells])


def _quotes_join_rows(lines: list[str], cells: list[str]) -> bool:
    """Returns whether a TSV row spans several lines that each look like a whole row.

    Many programs write TSV without quoting, and two stray quotes would then join the rows between.
    """
    num_tabs = len(cells) - 1
    return len(lines) > 1 and num_tabs > 0 and all(line.count("\t") == num_tabs for line in lines)
