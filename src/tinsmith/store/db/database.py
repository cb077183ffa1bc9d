"""The database, its migration at start-up, and the thread that queries it."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from tinsmith.core.errors import UserError
from tinsmith.store.db import dialects

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE_SECONDS = (
    20.0  # for a database that restarts. Later queries of the same outage fail at once.
)
_RETRY_SECONDS = 0.2


class Database:
    """One thread makes all queries, in the order they were asked for. A failure of the database is a `UserError`."""

    def __init__(self, folder: Path, url: str | None = None, *, exclusive: bool = False) -> None:
        """Opens `url`, or else the data folder's database. A server is `exclusive`, and a command beside it is not."""
        self._dialect = dialects.choose(folder, url)
        self._deadline: float | None = None
        with contextlib.ExitStack() as stack:
            self._engine = self._dialect.open(stack, exclusive=exclusive)
            stack.callback(self._engine.dispose)
            try:
                with self._engine.begin() as connection:
                    self._dialect.prepare_migration(connection)
                    _migrate(connection, self._dialect.name)
            except sa.exc.DBAPIError as error:
                raise UserError(
                    f"cannot open the database {self._dialect.name}: {_first_line(error)}"
                ) from None
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "tinsmith-database"))
            self.close = stack.pop_all().close

    async def transact(self, work: Callable[[sa.Connection], T]) -> T:
        """`work` runs again if the connection drops before it has committed."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._run, work)

    def transact_now(self, work: Callable[[sa.Connection], T]) -> T:
        """For when there is no event loop."""
        return self._thread.submit(self._run, work).result()

    async def page(
        self, query: sa.Select[Any], make: Callable[[sa.Row[Any]], T], limit: int, offset: int
    ) -> tuple[list[T], int]:
        """Some of the rows, and how many there are."""

        def work(connection: sa.Connection) -> tuple[list[T], int]:
            total = connection.scalar(
                sa.select(sa.func.count()).select_from(query.order_by(None).subquery())
            )
            return list(
                map(make, connection.execute(query.limit(limit).offset(offset)))
            ), total or 0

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
            with connection.execute(
                query, execution_options={"stream_results": keep is not None}
            ) as rows:
                return list(itertools.islice(filter(keep, map(make, rows)), limit))

        return await self.transact(work)

    def _run(self, work: Callable[[sa.Connection], T]) -> T:
        while True:
            try:
                return self._attempt(work)
            except dialects.UnreachableError:
                self._deadline = self._deadline or time.monotonic() + _PATIENCE_SECONDS
                if time.monotonic() >= self._deadline:
                    raise
                time.sleep(_RETRY_SECONDS)

    def _attempt(self, work: Callable[[sa.Connection], T]) -> T:
        committing = False
        try:
            with self._engine.begin() as connection:
                result = work(connection)
                committing = (
                    True  # a commit that gets no answer may have happened, so it is not repeated
                )
        except sa.exc.StatementError as error:
            if isinstance(error.orig, UserError):
                raise error.orig from None
            if not isinstance(error, sa.exc.OperationalError | sa.exc.InternalError):
                raise
            if self._deadline is None:
                logger.warning("The database %s failed: %s", self._dialect.name, _first_line(error))
            kind = (
                dialects.UnreachableError
                if self._dialect.is_outage(error) and not committing
                else UserError
            )
            raise kind(
                f"the server could not use its database: {self._dialect.reason(error)}"
            ) from None
        self._deadline = None
        return result


def _migrate(connection: sa.Connection, name: str) -> None:
    tables = set(sa.inspect(connection).get_table_names())
    if tables and not tables >= {"alembic_version", "runs"}:
        raise UserError(
            f"the database {name} belongs to another program. Name a new or an empty one"
        )
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "tinsmith.store.db:migrations")
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    if (found := MigrationContext.configure(connection).get_current_revision()) not in (
        None,
        *known,
    ):
        raise UserError(
            f"the database {name} was written by a newer release of Tinsmith: "
            f"it has revision {found}, and this release reads up to {known[0]}"
        )
    command.upgrade(config, "head")


def _first_line(error: sa.exc.DBAPIError) -> str:
    return str(error.orig).strip().partition("\n")[0]
