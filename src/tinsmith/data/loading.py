"""Loads a data source for a run, and reports which of its columns were given no meaning."""

from collections.abc import Sequence
from dataclasses import dataclass

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.rows import Example, Row, is_blank
from tinsmith.data.record import Record
from tinsmith.data.rl_rows import RunsUserCode, to_rows
from tinsmith.data.sft_examples import to_examples
from tinsmith.data.sources import DataSource


@dataclass(frozen=True)
class LoadedSource:
    """The rows of a source that could be read, and the columns that the reader did not use."""

    rows: Sequence[Row] | Sequence[Example]
    # The source's own names. In RL these columns are in `Row.extras`, for an environment to read.
    unread_columns: tuple[str, ...]


def read_source(
    source: DataSource,
    *,
    sft: bool,
    problems: ErrorCollector,
    runs_own_code: RunsUserCode | None = None,
) -> LoadedSource:
    """Returns a source's good rows, and adds an error to `problems` for each bad one."""
    records = source.records(problems)
    return load_from_records(
        records, source, sft=sft, problems=problems, runs_own_code=runs_own_code
    )


def load_from_records(
    records: Sequence[Record],
    source: DataSource,
    *,
    sft: bool,
    problems: ErrorCollector,
    runs_own_code: RunsUserCode | None = None,
) -> LoadedSource:
    """Does the work of `read_source` for records that have been read already."""
    rows: Sequence[Row] | Sequence[Example]
    if sft:
        rows = to_examples(records, source, problems)
    else:
        rows = to_rows(records, source, problems, runs_own_code)
    return LoadedSource(rows, _unread_columns(records) if rows else ())


def _unread_columns(records: Sequence[Record]) -> tuple[str, ...]:
    """Returns the columns that have a value in some record and were used in none."""
    used_keys = {key for record in records for key in record.used_keys}
    unread: dict[str, None] = {}  # an ordered set
    for record in records:
        for key, value in record.fields.items():
            if key not in used_keys and not is_blank(value):
                unread[key] = None
    return tuple(unread)
