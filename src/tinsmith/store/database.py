"""The database, and the thread that queries it."""

import asyncio
import itertools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from tinsmith.core.errors import UserError

T = TypeVar("T")


class Database:
    """One thread makes all queries, in the order they were asked for, so SQLite never waits for a lock."""

    def __init__(self, folder: Path, url: str | None = None) -> None:
        """Opens `url`, or else the database of the data folder. It takes no lock, so it works beside a server."""
        self._engine = open_database(folder / "tinsmith.db" if url is None else sqlite_file(url))
        self._thread = ThreadPoolExecutor(1, "tinsmith-database")

    async def transact(self, work: Callable[[sa.Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._run, work)

    def transact_now(self, work: Callable[[sa.Connection], T]) -> T:
        """For when there is no event loop."""
        return self._thread.submit(self._run, work).result()

    async def page(
        self, query: sa.Select[Any], make: Callable[[sa.Row[Any]], T], limit: int, offset: int
    ) -> tuple[list[T], int]:
        """Some of the rows, and how many there are."""

        def work(connection: sa.Connection) -> tuple[list[T], int]:
            total = connection.scalar(sa.select(sa.func.count()).select_from(query.order_by(None).subquery()))
            return list(map(make, connection.execute(query.limit(limit).offset(offset)))), total or 0

        return await self.transact(work)

    async def search(
        self,
        query: sa.Select[Any],
        make: Callable[[sa.Row[Any]], T],
        keep: Callable[[T], bool] | None = None,
        limit: int | None = None,
    ) -> list[T]:
        """`keep` runs on the database's thread. It is for conditions that SQL dialects disagree on."""

        def work(connection: sa.Connection) -> list[T]:
            with connection.execute(query) as rows:
                return list(itertools.islice(filter(keep, map(make, rows)), limit))

        return await self.transact(work)

    def close(self) -> None:
        self._thread.shutdown()
        self._engine.dispose()

    def _run(self, work: Callable[[sa.Connection], T]) -> T:
        with self._engine.begin() as connection:
            return work(connection)


def sqlite_file(url: str) -> Path:
    """The URL is not quoted in an error, because it may hold a password."""
    match = re.fullmatch(r"sqlite(?:\+\w+)?:///([^?]+)", url)
    if not match or match[1] == ":memory:":
        raise UserError(
            "--database-url (or SKYRL_DATABASE_URL) must be sqlite:///FILE, with no options. "
            "PostgreSQL and other databases are not offered"
        )
    return Path(match[1]).expanduser().absolute()


def open_database(file: Path) -> sa.Engine:
    """At the current revision."""
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(file)))

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # or the driver commits before DDL, and a migration could stop half done
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    config = Config()
    config.set_main_option("script_location", "tinsmith.store:migrations")
    try:
        with engine.begin() as connection:
            tables = set(sa.inspect(connection).get_table_names())
            if tables and not tables >= {"alembic_version", "runs"}:
                raise UserError(f"the database {file} belongs to another program. Name a new file")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError as error:
        raise UserError(f"{file} was written by a newer release of Tinsmith ({error})") from error
    except sa.exc.DatabaseError as error:
        raise UserError(f"cannot open the database {file}: {error.orig}") from error
    return engine
