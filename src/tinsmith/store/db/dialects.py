"""Parses a database URL, and connects to SQLite or to PostgreSQL.

No message quotes the URL, because it may hold a password.
"""

import contextlib
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import sqlalchemy as sa

from tinsmith.core.errors import UserError
from tinsmith.store.db import escaping
from tinsmith.system.files import LockedError, lock_exclusively
from tinsmith.system.permissions import PRIVATE_FILE, make_private

_SERVER_OPTION = "--database-url (or SKYRL_DATABASE_URL)"
_SERVER_LOCK = int.from_bytes(b"tinsmith")  # The key of PostgreSQL's advisory lock.
_KEEPALIVES = {"keepalives_idle": "15", "keepalives_interval": "5", "keepalives_count": "3"}
_CONNECTION_DEFAULTS = {
    "connect_timeout": "10",
    "tcp_user_timeout": "30000",
    "application_name": "tinsmith",
}


class UnreachableError(UserError):
    """The database cannot be used now, though it may be in a moment."""


class _PostgresLockedError(UnreachableError, LockedError):
    """Another server holds the advisory lock, which it may have taken during an outage."""


def reject_foreign_tables(tables: set[str], name: str) -> None:
    """Raises `UserError` unless the database with these tables is empty, or is ours."""
    if tables and not tables >= {"alembic_version", "runs"}:
        raise UserError(
            f"the database {name} belongs to another program. Name a new or an empty one"
        )


class Sqlite:
    """A SQLite database in a local file."""

    def __init__(self, file: Path) -> None:
        self.name = str(file)
        self.file = file

    @contextlib.contextmanager
    def open(self) -> Iterator[sa.Engine]:
        """Locks the database, creates it if need be, and yields an engine for it."""
        # This comes first, because opening changes the file's permissions and journal mode.
        reject_foreign_tables(self._existing_tables(), self.name)
        # Links are followed, so that all the paths to one database share its lock.
        lock_file = Path(f"{os.path.realpath(self.file)}.lock")
        with lock_exclusively(lock_file, self.file, role="the database", option="--database-url"):
            self._create_privately()
            url = sa.URL.create("sqlite", database=self.name)
            engine = escaping.create_engine(url, connect_args={"timeout": 30})
            sa.event.listen(engine, "connect", _configure_sqlite)
            sa.event.listen(engine, "begin", _begin_immediate)
            try:
                yield engine
            finally:
                engine.dispose()

    def _existing_tables(self) -> set[str]:
        """Returns the names of the file's tables without writing to it."""
        uri = f"{self.file.absolute().as_uri()}?mode=ro"
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
        try:
            with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=0)) as connection:
                return {name for (name,) in connection.execute(query)}
        except sqlite3.Error:  # The file is new, or opening it will report what is wrong.
            return set()

    def _create_privately(self) -> None:
        with contextlib.suppress(OSError):  # SQLite will report what is wrong.
            # SQLite gives its other files the mode of this one.
            self.file.touch(PRIVATE_FILE, exist_ok=False)
        for suffix in ("", "-wal", "-shm"):
            file = Path(f"{self.file}{suffix}")
            if file.is_file():
                make_private(file)

    def is_outage(self, error: sa.exc.DBAPIError) -> bool:
        """Returns whether the error may pass by itself, which is never so for a local file."""
        return False

    def reason(self, error: sa.exc.DBAPIError) -> str:
        """Describes the error to a client. SQLite's own messages name no file."""
        return str(error.orig)


def _configure_sqlite(connection: Any, _: object) -> None:
    # By default the driver commits before DDL, with which a migration could stop half done.
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_immediate(connection: sa.Connection) -> None:
    # A plain BEGIN fails without waiting if another process writes between its first read and its
    # first write.
    connection.exec_driver_sql("BEGIN IMMEDIATE")


class Postgres:
    """A database on a PostgreSQL server. Its `name` has no user and no password."""

    def __init__(self, url_text: str, option: str) -> None:
        self._option = option
        try:
            url = sa.make_url(url_text)
        except (ValueError, sa.exc.ArgumentError):
            url = None
        # With a second @, the end of a password would be taken for the host, and be shown.
        if url is None or url_text.count("@") > 1:
            raise UserError(
                f"{option} is not postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
                "Write any other @ as %40"
            )
        # `ssl` is asyncpg's name for `sslmode`.
        options = {"sslmode" if key == "ssl" else key: value for key, value in url.query.items()}
        query = _CONNECTION_DEFAULTS | _KEEPALIVES | options | {"client_encoding": "utf8"}
        self._url = url.set(drivername="postgresql+psycopg", query=query)
        port = f":{url.port}" if url.port else ""
        self.name = f"postgresql://{url.host or ''}{port}/{url.database or ''}"

    @contextlib.contextmanager
    def open(self) -> Iterator[sa.Engine]:
        """Yields an engine that has one connection, which takes the lock whenever it connects.

        A server that has lost the lock has therefore lost its connection too, and writes nothing.
        """
        try:
            import psycopg  # noqa: F401
        except ImportError:
            raise UserError(
                "PostgreSQL needs the postgres extra: pip install 'tinsmith[postgres]'"
            ) from None
        try:
            engine = escaping.create_engine(self._url, pool_size=1, max_overflow=0)
        except sa.exc.ArgumentError:
            raise UserError(
                f"{self._option} has hosts or ports that cannot be understood"
            ) from None
        sa.event.listen(engine, "connect", _configure_and_lock_postgres)
        try:
            yield engine
        finally:
            engine.dispose()

    def is_outage(self, error: sa.exc.DBAPIError) -> bool:
        """Returns whether the error says that the server could not be reached."""
        has_answer = getattr(error.orig, "sqlstate", None) is not None
        is_unanswered = isinstance(error, sa.exc.OperationalError) and not has_answer
        return error.connection_invalidated or is_unanswered

    def reason(self, error: sa.exc.DBAPIError) -> str:
        """Describes the error to a client by its type, since its message names hosts and files."""
        if self.is_outage(error):
            return "it cannot be reached"
        return f"PostgreSQL reports {type(error.orig).__name__}"


def _configure_and_lock_postgres(connection: Any, _: object) -> None:
    import psycopg

    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise UserError(
            f"the database has the encoding {encoding}. Create one with ENCODING 'UTF8'"
        )
    # With keepalives, PostgreSQL frees the lock of a machine that vanishes.
    for name, value in _KEEPALIVES.items():
        connection.execute(f"SET tcp_{name} = {value}")
    try:
        # The connection of a server that was just killed takes a moment to close.
        connection.execute("SET LOCAL lock_timeout = '1s'")
        connection.execute("SELECT pg_advisory_lock(%s)", [_SERVER_LOCK])
    except psycopg.errors.LockNotAvailable:
        raise _PostgresLockedError(
            "another server is using the database. Give each its own --database-url"
        ) from None
    connection.commit()


Dialect: TypeAlias = Sqlite | Postgres


def dialect_for(data_folder: Path, url: str | None, option: str = _SERVER_OPTION) -> Dialect:
    """Returns the database that `url` names, or without a URL the one in the data folder.

    `option` is the flag or argument that gave the URL, for error messages.
    """
    if url is None:
        return Sqlite(data_folder / "tinsmith.db")
    if re.match(r"postgres(ql)?(\+\w+)?://", url):
        return Postgres(url, option)
    match = re.fullmatch(r"sqlite(?:\+\w+)?:///([^?]+)", url)
    if not match or match[1] == ":memory:":
        raise UserError(
            f"{option} must be sqlite:///FILE, with no options, or postgresql://USER@HOST/DATABASE"
        )
    return Sqlite(Path(match[1]).expanduser().absolute())
