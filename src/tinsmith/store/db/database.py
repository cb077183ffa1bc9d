"""Opens and migrates the database, and runs all of its queries on one thread."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
import tenacity
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from tinsmith.core.errors import UserError
from tinsmith.store.db.dialects import Dialect, UnreachableError, dialect_for, reject_foreign_tables

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Queries wait for this long from the start of an outage, in case the database is only restarting.
# Later queries in the same outage fail at once.
_OUTAGE_WAIT_SECONDS = 20.0
_RETRY_SECONDS = 0.2


class Database:
    """The server's database. One thread runs all queries, in the order in which they were made.

    A failure of the database is raised as a `UserError` that a client may see.
    """

    def __init__(self, folder: Path, url: str | None = None) -> None:
        """Opens, locks and migrates the database at `url`, or else the one in the data folder."""
        self._dialect = dialect_for(folder, url)
        self._outage_deadline: float | None = None
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnreachableError),
            stop=lambda _: self._has_waited_out_outage(),
            wait=tenacity.wait_fixed(_RETRY_SECONDS),
            reraise=True,
        )
        with contextlib.ExitStack() as stack:
            self._engine = stack.enter_context(self._dialect.open())
            with (
                translate_database_errors(f"cannot open the database {self._dialect.name}"),
                self._engine.begin() as connection,
            ):
                migrate(connection, self._dialect)
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "tinsmith-database"))
            self.close = stack.pop_all().close

    async def transact(self, work: Callable[[sa.Connection], T]) -> T:
        """Runs `work` in a transaction, and again if the connection drops before the commit."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._run, work)

    def transact_blocking(self, work: Callable[[sa.Connection], T]) -> T:
        """Does what `transact` does, for a caller that has no event loop."""
        return self._thread.submit(self._run, work).result()

    async def page(
        self, query: sa.Select[Any], convert: Callable[[sa.Row[Any]], T], limit: int, offset: int
    ) -> tuple[list[T], int]:
        """Returns one page of the query's converted rows, and the number of rows in all pages."""
        count_query = sa.select(sa.func.count()).select_from(query.order_by(None).subquery())

        def work(connection: sa.Connection) -> tuple[list[T], int]:
            total = connection.scalar(count_query) or 0
            rows = connection.execute(query.limit(limit).offset(offset))
            return [convert(row) for row in rows], total

        return await self.transact(work)

    async def search(
        self,
        query: sa.Select[Any],
        convert: Callable[[sa.Row[Any]], T],
        predicate: Callable[[T], bool] | None = None,
        limit: int | None = None,
    ) -> list[T]:
        """Returns up to `limit` of the query's converted rows that satisfy `predicate`.

        The predicate is for conditions on which the SQL dialects disagree. It runs on the
        database's thread.
        """
        options = {"stream_results": predicate is not None}

        def work(connection: sa.Connection) -> list[T]:
            with connection.execute(query, execution_options=options) as rows:
                matches = filter(predicate, map(convert, rows))
                return list(itertools.islice(matches, limit))

        return await self.transact(work)

    def _run(self, work: Callable[[sa.Connection], T]) -> T:
        result: T = self._retrying(self._attempt, work)
        return result

    def _has_waited_out_outage(self) -> bool:
        """Starts the outage's clock if it is not running, and returns whether its time is up."""
        if self._outage_deadline is None:
            self._outage_deadline = time.monotonic() + _OUTAGE_WAIT_SECONDS
        return time.monotonic() >= self._outage_deadline

    def _attempt(self, work: Callable[[sa.Connection], T]) -> T:
        """Runs one transaction. It raises `UnreachableError` only if a retry is safe."""
        is_committing = False
        try:
            with self._engine.begin() as connection:
                result = work(connection)
                is_committing = True
        except sa.exc.StatementError as error:
            if isinstance(error.orig, UserError):
                raise error.orig from None
            if not isinstance(error, sa.exc.OperationalError | sa.exc.InternalError):
                raise
            if self._outage_deadline is None:
                logger.warning("The database %s failed: %s", self._dialect.name, _first_line(error))
            message = f"the server could not use its database: {self._dialect.reason(error)}"
            # A commit that gets no answer may have happened, so it must not be repeated.
            if self._dialect.is_outage(error) and not is_committing:
                raise UnreachableError(message) from None
            raise UserError(message) from None
        self._outage_deadline = None
        return result


def migrate(connection: sa.Connection, dialect: Dialect) -> None:
    """Brings the database to the newest revision, within the connection's transaction.

    Raises `UserError` if the database is another program's, or a newer release's.
    """
    tables = set(sa.inspect(connection).get_table_names())
    reject_foreign_tables(tables, dialect.name)
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "tinsmith.store.db:migrations")
    scripts = ScriptDirectory.from_config(config).walk_revisions()
    known_revisions = [script.revision for script in scripts]  # The newest comes first.
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision is not None and revision not in known_revisions:
        raise UserError(
            f"the database {dialect.name} was written by a newer release of Tinsmith: "
            f"it has revision {revision}, and this release reads up to {known_revisions[0]}"
        )
    command.upgrade(config, "head")


@contextlib.contextmanager
def translate_database_errors(failure: str) -> Iterator[None]:
    """Turns a driver's error into a `UserError` for the operator. It may name hosts and files."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        raise UserError(f"{failure}: {_first_line(error)}") from None


def _first_line(error: sa.exc.DBAPIError) -> str:
    return str(error.orig).strip().partition("\n")[0]
