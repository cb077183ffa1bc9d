"""Runs one query on a SQLite database that it cannot change.

The module is meant for a worker process, since its limit on memory binds every connection there.
"""

import contextlib
import functools
import hashlib
import itertools
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

MAX_ROWS = 1_000_000
_PREVIEW_ROWS = 50
_PREVIEW_CHARACTERS = 9000
_MAX_HEAP_BYTES = 1 << 30
_MAX_VALUE_BYTES = 64 << 20
_READ_ACTIONS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
_ALLOWED_PRAGMAS = {
    "table_info",
    "table_xinfo",
    "table_list",
    "foreign_key_list",
    "index_list",
    "index_info",
    "data_version",
}

# A result is given as a table for the model, a hash to compare, or the lines of its one column.
ResultForm = Literal["preview", "digest", "lines"]


class QueryResult(NamedTuple):
    """The result of a query as text, or else what is wrong with the query."""

    text: str | None = None
    error: str | None = None


def run_query(database: str, sql: str, form: ResultForm, seconds: float) -> QueryResult:
    """Runs a query for at most `seconds` of processor time. A database that won't open raises."""
    with contextlib.closing(_connect(database)) as connection:
        # Unlike the wall clock, processor time does not run out sooner on a busy machine.
        deadline = time.process_time() + seconds
        connection.set_progress_handler(lambda: time.process_time() > deadline, 10_000)
        try:
            cursor = connection.execute(sql)
            if cursor.description is None:
                return QueryResult(error="there is no query to run")
            if form == "lines":
                return QueryResult("\n".join(line for (line,) in cursor))
            return QueryResult(_digest(cursor) if form == "digest" else _preview(cursor))
        except MemoryError:
            return QueryResult(error="the query needs too much memory")
        except (sqlite3.Error, ValueError) as error:
            if time.process_time() > deadline:
                return timed_out(seconds)
            return QueryResult(error=str(error)[:500])


def timed_out(seconds: float) -> QueryResult:
    return QueryResult(error=f"the query took more than {seconds:g} s")


def _connect(database: str) -> sqlite3.Connection:
    """Opens a database file, or a copy of what a `.sql` script builds, for reading only."""
    if database.lower().endswith(".sql"):
        connection = sqlite3.connect(":memory:")
        _build_from_script(database).backup(connection)
    else:
        connection = sqlite3.connect(f"{Path(database).absolute().as_uri()}?mode=ro", uri=True)
    # Sorting stays in memory, and so under the heap's limit and off the disk.
    connection.executescript(
        f"PRAGMA hard_heap_limit={_MAX_HEAP_BYTES}; PRAGMA temp_store=MEMORY; PRAGMA query_only=ON"
    )
    # Only the first read finds a damaged file.
    connection.execute("SELECT count(*) FROM sqlite_master")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.set_authorizer(_authorize)
    # Public data sets have bad UTF-8.
    connection.text_factory = lambda text: text.decode(errors="backslashreplace")
    return connection


@functools.cache
def _build_from_script(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:")
    connection.executescript(Path(path).read_text(encoding="utf-8-sig"))
    connection.commit()
    return connection


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    """Allows only reading. What `first` and `second` name depends on SQLite's `action`."""
    if action == sqlite3.SQLITE_FUNCTION:
        allowed = second not in ("load_extension", "fts3_tokenizer")
    elif action == sqlite3.SQLITE_PRAGMA:
        allowed = str(first).lower() in _ALLOWED_PRAGMAS
    elif action == sqlite3.SQLITE_UPDATE:
        # SQLite asks this on behalf of a function such as json_each, and writes nothing.
        allowed = first == "sqlite_master"
    else:
        allowed = action in _READ_ACTIONS
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _digest(rows: Iterable[tuple[Any, ...]]) -> str:
    """Returns a hash that is the same for equal sets of rows, in which 2.0 equals 2."""
    hashes = set()
    for count, row in enumerate(rows):
        if count == MAX_ROWS:
            raise ValueError(f"the query gives more than {MAX_ROWS:,} rows")
        values = [
            int(value) if isinstance(value, float) and value.is_integer() else value
            for value in row
        ]
        hashes.add(hashlib.sha256(repr(values).encode()).digest())
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()


def _preview(cursor: sqlite3.Cursor) -> str:
    """Returns the first rows as a table under the columns' names."""
    text = " | ".join(column[0] for column in cursor.description)
    for row in itertools.islice(cursor, _PREVIEW_ROWS):
        cells = ["NULL" if value is None else str(value) for value in row]
        text += "\n" + " | ".join(cells)
        if len(text) > _PREVIEW_CHARACTERS:
            break
    is_cut = len(text) > _PREVIEW_CHARACTERS or cursor.fetchone() is not None
    return text[:_PREVIEW_CHARACTERS] + ("\n(the rest is left out)" if is_cut else "")
