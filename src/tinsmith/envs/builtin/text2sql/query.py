"""Runs one query on a SQLite database that it cannot change. It is meant for a worker process: see `_connect`."""

import contextlib
import functools
import hashlib
import itertools
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

MAX_ROWS = 1_000_000
_SHOWN_ROWS, _SHOWN_CHARACTERS = 50, 9000
_MEMORY, _VALUE_BYTES = 1 << 30, 64 << 20
_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
_PRAGMAS = {
    "table_info",
    "table_xinfo",
    "table_list",
    "foreign_key_list",
    "index_list",
    "index_info",
    "data_version",
}

Form = Literal["preview", "digest", "lines"]


def query(database: str, sql: str, form: Form, seconds: float) -> tuple[str | None, str | None]:
    """Gives the result in that `form`, or else what is wrong with the query. A database that does not open raises."""
    with contextlib.closing(_connect(database)) as connection:
        deadline = time.process_time() + seconds  # which a busy machine does not bring nearer
        connection.set_progress_handler(lambda: time.process_time() > deadline, 10_000)
        try:
            cursor = connection.execute(sql)
            if cursor.description is None:
                return None, "there is no query to run"
            if form == "lines":
                return "\n".join(line for (line,) in cursor), None
            return _digest(cursor) if form == "digest" else _preview(cursor), None
        except MemoryError:
            return None, "the query needs too much memory"
        except (sqlite3.Error, ValueError) as error:
            return None, too_slow(seconds) if time.process_time() > deadline else str(error)[:500]


def too_slow(seconds: float) -> str:
    return f"the query took more than {seconds:g} s"


def _connect(database: str) -> sqlite3.Connection:
    if database.lower().endswith(".sql"):
        connection = sqlite3.connect(":memory:")
        _built(database).backup(connection)
    else:
        connection = sqlite3.connect(f"{Path(database).absolute().as_uri()}?mode=ro", uri=True)
    # The heap's limit binds every connection of the process. Sorting stays under it, and so off the disk.
    connection.executescript(
        f"PRAGMA hard_heap_limit={_MEMORY}; PRAGMA temp_store=MEMORY; PRAGMA query_only=ON"
    )
    connection.execute(
        "SELECT count(*) FROM sqlite_master"
    )  # the first read is what finds a damaged file
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _VALUE_BYTES)
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.set_authorizer(_authorise)
    connection.text_factory = lambda text: text.decode(
        errors="backslashreplace"
    )  # public data sets have bad UTF-8
    return connection


@functools.cache
def _built(script: str) -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:")
    connection.executescript(Path(script).read_text(encoding="utf-8-sig"))
    connection.commit()
    return connection


def _authorise(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    allowed = (
        action in _READS
        or (
            action == sqlite3.SQLITE_FUNCTION and second not in ("load_extension", "fts3_tokenizer")
        )
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() in _PRAGMAS)
        # SQLite asks this on behalf of a function such as json_each, and writes nothing.
        or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _digest(rows: Iterable[tuple[Any, ...]]) -> str:
    """The same for results that are equal as sets of rows, where 2.0 equals 2."""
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
    text = " | ".join(column[0] for column in cursor.description)
    for row in itertools.islice(cursor, _SHOWN_ROWS):
        text += "\n" + " | ".join("NULL" if value is None else str(value) for value in row)
        if len(text) > _SHOWN_CHARACTERS:
            break
    is_cut = len(text) > _SHOWN_CHARACTERS or cursor.fetchone() is not None
    return text[:_SHOWN_CHARACTERS] + ("\n(the rest is left out)" if is_cut else "")
