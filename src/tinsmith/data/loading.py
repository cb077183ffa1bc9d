"""Reads a source for a run, and says which of its columns the reader gave no meaning."""

from collections.abc import Sequence
from dataclasses import dataclass

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.rows import Example, Row, is_blank
from tinsmith.data.record import Record
from tinsmith.data.rl_rows import RunsOwnCode, to_rows
from tinsmith.data.sft_examples import to_examples
from tinsmith.data.sources import DataSource


@dataclass(frozen=True)
class Loaded:
    """The rows of a source that could be read, and the columns that the reader did not use.

    The columns have the source's own names. In RL they have gone into `Row.extras`, where an environment may read them.
    """

    rows: Sequence[Row] | Sequence[Example]
    unread_columns: tuple[str, ...]


def read_source(
    source: DataSource,
    *,
    sft: bool,
    problems: ErrorCollector,
    runs_own_code: RunsOwnCode | None = None,
) -> Loaded:
    """Returns the source's good rows, and adds every bad one to `problems`. It raises no `UserError`."""
    return load_from_records(
        source.records(problems), source, sft=sft, problems=problems, runs_own_code=runs_own_code
    )


def load_from_records(
    records: Sequence[Record],
    source: DataSource,
    *,
    sft: bool,
    problems: ErrorCollector,
    runs_own_code: RunsOwnCode | None = None,
) -> Loaded:
    """Does the work of `read_source` for records that have been read already."""
    rows = (
        to_examples(records, source, problems)
        if sft
        else to_rows(records, source, problems, runs_own_code)
    )
    return Loaded(rows, _unread_columns(records) if rows else ())


def _unread_columns(records: Sequence[Record]) -> tuple[str, ...]:
    filled = dict.fromkeys(
        key for record in records for key, value in record.fields.items() if not is_blank(value)
    )
    used = {key for record in records for key in record.used}
    return tuple(key for key in filled if key not in used)
