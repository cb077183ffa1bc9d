"""Reads CSV and TSV files as people save them. Every cell stays text."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from tinsmith.core.errors import UserError
from tinsmith.data.record import Record, column_name

_log = logging.getLogger(__name__)

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 30  # lines


def delimited_records(text: str, file: str, expected: Collection[str], usual_separator: str) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    separators = usual_separator + _SEPARATORS
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        separators, text = declared[1], text[declared.end() :]
    lines = io.StringIO(text).readlines()
    start, separator = _find_header(lines, separators, {column_name(name) for name in expected})
    rows = _rows(lines, start, separator, file)
    if (first := next(rows, None)) is None:
        return
    header = _header(*first)
    _pass_over_title(lines[:start], lines[start], separator, len(header), file)
    for index, (origin, cells) in enumerate(rows):
        if not index and separator == "|" and all(re.fullmatch(":?-+:?", cell) for cell in cells if cell):  # Markdown
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise UserError(
                f"{origin}: the header has {len(header)} columns, but this row has {len(cells)}. Give every row a cell "
                f"for each column, and put double quotes around text that holds {separator!r} or a line break"
            )
        if [column_name(cell[:200]) for cell in cells[: len(header)]] == header:  # as where two files were joined
            continue
        named = enumerate(zip(header, cells, strict=False), 1)
        fields = {name or f"column_{number}": cell for number, (name, cell) in named if name or cell}
        yield Record(fields, origin, "delimited", file=file)


def _filled_cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return [cell for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if cell.strip()]
    return []


def _find_header(lines: list[str], separators: str, expected: set[str]) -> tuple[int, str]:
    """The first line that names most of the expected columns, or else the first line, and what splits it best."""

    def merit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, separator = candidate
        cells = _filled_cells(lines[index], separator)
        return len(expected.intersection(map(column_name, cells))), bool(cells), -index, len(cells)

    filled = (index for index, line in enumerate(lines) if line.strip(f'{separators} "\n'))
    candidates = [(index, separator) for index in islice(filled, _HEADER_WITHIN) for separator in separators]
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
        is_prose = f"{separator} " not in header and 0 < line.count(separator) == line.count(f"{separator} ")
        if filled >= width and all(widths[number:]) and not is_prose:
            raise UserError(
                f"{file}, line {number}: this looks like a row, but the header is on line {len(lines) + 1}. "
                "Remove it, or move it below the header"
            )
    if any(widths):
        _log.warning("%s: the header is on line %d, and the text above it is not read", file, len(lines) + 1)


def _rows(lines: list[str], start: int, separator: str, file: str) -> Iterator[tuple[str, list[str]]]:
    """The origin and cells of each row that is not blank, from `lines[start]` on."""
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    remedy = 'Put double quotes around the whole cell, and write each one inside it twice ("")'
    index = start
    try:
        for cells in reader:
            origin, end = f"{file}, line {index + 1}", start + reader.line_num
            # Many programs write TSV with no quoting, and there two stray quotes would join the rows between them.
            if separator == "\t" and end - index > 1 and len(cells) > 1:
                tabs = {line.count("\t") for line in lines[index:end]}
                if tabs == {len(cells) - 1}:
                    raise UserError(
                        f"{origin}: a quote joins the rows from here to line {end} into one. {remedy}. "
                        "If they are one row, save the file as CSV or JSON Lines"
                    )
            if any(cell.strip() for cell in cells):
                yield origin, [cell.rstrip(" ") for cell in cells]
            index = end
    except csv.Error as error:
        cause = "never closes" if "end of data" in str(error) else "closes before its cell ends"
        raise UserError(f"{file}, line {index + 1}: a quote that opens in this row {cause}. {remedy}") from None
