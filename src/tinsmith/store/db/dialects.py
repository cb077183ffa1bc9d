"""Reads `--database-url`, and connects to SQLite or to PostgreSQL. No message quotes the URL, for its password."""

import contextlib
import re
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tinsmith.core.errors import UserError
from tinsmith.store.db import escaping
from tinsmith.system.files import lock_exclusively
from tinsmith.system.permissions import PRIVATE_FILE, make_private

_FLAG = "--database-url (or SKYRL_DATABASE_URL)"
_SERVER_LOCK, _MIGRATION_LOCK = (int.from_bytes(name) for name in (b"tinsmith", b"tinsmigr"))
_KEEPALIVES = {"keepalives_idle": "15", "keepalives_interval": "5", "keepalives_count": "3"}
_CONNECTION_DEFAULTS = {
    "connect_timeout": "10",
    "tcp_user_timeout": "30000",
    "application_name": "tinsmith",
}


class UnreachableError(UserError):
    """The database cannot be used now, though it may in a moment."""


def choose(folder: Path, url: str | None) -> "Sqlite | Postgres":
    if url is None:
        return Sqlite(folder / "tinsmith.db")
    if re.match(r"postgres(ql)?(\+\w+)?://", url):
        return Postgres(url)
    match = re.fullmatch(r"sqlite(?:\+\w+)?:///([^?]+)", url)
    if not match or match[1] == ":memory:":
        raise UserError(
            f"{_FLAG} must be sqlite:///FILE, with no options, or postgresql://USER@HOST/DATABASE"
        )
    return Sqlite(Path(match[1]).expanduser().absolute())


class Sqlite:
    def __init__(self, file: Path) -> None:
        self.name = str(file)
        self._file = file

    def open(self, stack: contextlib.ExitStack, *, exclusive: bool) -> sa.Engine:
        if exclusive:
            stack.enter_context(
                lock_exclusively(
                    Path(f"{self._file}.lock"),
                    self._file,
                    role="the database",
                    option="--database-url",
                )
            )
        with contextlib.suppress(OSError):  # SQLite reports it
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.touch(
                PRIVATE_FILE, exist_ok=False
            )  # SQLite gives its other files the mode of this one
        for suffix in ("", "-wal", "-shm"):
            if Path(f"{self._file}{suffix}").is_file():
                make_private(Path(f"{self._file}{suffix}"))
        engine = escaping.create_engine(
            sa.URL.create("sqlite", database=self.name), connect_args={"timeout": 30}
        )

        @sa.event.listens_for(engine, "connect")
        def configure(connection: Any, _: object) -> None:
            connection.isolation_level = (
                None  # or the driver commits before DDL, and a migration could stop half done
            )
            for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
                connection.execute(f"PRAGMA {pragma}")

        @sa.event.listens_for(engine, "begin")
        def begin(connection: sa.Connection) -> None:
            # A plain BEGIN fails, and does not wait, if another process writes between its first read and write.
            connection.exec_driver_sql("BEGIN IMMEDIATE")

        return engine

    def prepare_migration(self, connection: sa.Connection) -> None:
        """Every transaction is alone already."""

    def is_outage(self, error: sa.exc.DBAPIError) -> bool:
        return False

    def reason(self, error: sa.exc.DBAPIError) -> str:
        """For a client. SQLite's messages name no file."""
        return str(error.orig)


class Postgres:
    def __init__(self, text: str) -> None:
        try:
            url = sa.make_url(text)
        except (ValueError, sa.exc.ArgumentError):
            url = None
        if (
            url is None or text.count("@") > 1
        ):  # or the end of a password would be taken for the host, and be shown
            raise UserError(
                f"{_FLAG} is not postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
                "Write any other @ as %40"
            )
        given = {
            "sslmode" if key == "ssl" else key: value for key, value in url.query.items()
        }  # asyncpg's name
        query = _CONNECTION_DEFAULTS | _KEEPALIVES | given | {"client_encoding": "utf8"}
        self._url = url.set(drivername="postgresql+psycopg", query=query)
        self.name = f"postgresql://{url.host or ''}{f':{url.port}' if url.port else ''}/{url.database or ''}"

    def open(self, stack: contextlib.ExitStack, *, exclusive: bool) -> sa.Engine:
        """There is one connection, and it holds the lock. So nothing is written by a server that has lost the lock."""
        try:
            import psycopg
        except ImportError:
            raise UserError(
                "PostgreSQL needs the postgres extra: pip install 'tinsmith[postgres]'"
            ) from None
        try:
            engine = escaping.create_engine(self._url, pool_size=1, max_overflow=0)
        except sa.exc.ArgumentError:
            raise UserError(f"{_FLAG} has hosts or ports that cannot be understood") from None

        @sa.event.listens_for(engine, "connect")
        def configure(connection: psycopg.Connection[Any], _: object) -> None:
            if (encoding := connection.info.parameter_status("server_encoding")) not in (
                "UTF8",
                "SQL_ASCII",
            ):
                raise UserError(
                    f"the database has the encoding {encoding}. Create one with ENCODING 'UTF8'"
                )
            for (
                name,
                value,
            ) in _KEEPALIVES.items():  # so the lock of a machine that vanishes is freed
                connection.execute(f"SET tcp_{name} = {value}")
            if exclusive:
                try:
                    connection.execute(
                        "SET LOCAL lock_timeout = '1s'"
                    )  # a killed server's connection takes a moment
                    connection.execute("SELECT pg_advisory_lock(%s)", [_SERVER_LOCK])
                except psycopg.errors.LockNotAvailable:
                    raise UnreachableError(
                        "another server is using the database. Give each its own --database-url"
                    ) from None
            connection.commit()

        return engine

    def prepare_migration(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")

    def is_outage(self, error: sa.exc.DBAPIError) -> bool:
        unanswered = (
            isinstance(error, sa.exc.OperationalError)
            and getattr(error.orig, "sqlstate", None) is None
        )
        return error.connection_invalidated or unanswered

    def reason(self, error: sa.exc.DBAPIError) -> str:
        """For a client. PostgreSQL's messages name hosts and files, and its kinds of error, like DiskFull, do not."""
        return (
            "it cannot be reached"
            if self.is_outage(error)
            else f"PostgreSQL reports {type(error.orig).__name__}"
        )
