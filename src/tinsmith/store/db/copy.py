"""Copies a server's database into an empty one, such as from SQLite to PostgreSQL."""

import contextlib
from collections.abc import Iterator

import sqlalchemy as sa

from tinsmith.core.errors import UserError
from tinsmith.store.db.database import migrate, translate_database_errors
from tinsmith.store.db.dialects import Dialect, Sqlite
from tinsmith.store.db.tables import metadata
from tinsmith.system.files import LockedError

_BATCH_ROWS = 1000


def copy_database(source: Dialect, target: Dialect) -> dict[str, int]:
    """Copies all rows in one transaction, and returns their number for each table.

    The source is left as it was, even if it has an earlier revision. The target gets the newest
    revision. Raises `UserError` if a server is using either, or if the target has any rows.
    """
    no_source = UserError(
        f"there is no Tinsmith database at {source.name}. Check --data-dir, or give --from"
    )
    if isinstance(source, Sqlite) and not source.file.is_file():
        raise no_source  # Connecting would create the file.
    with _connect(source, f"a server is using {source.name}. Stop it first") as reader:
        if not sa.inspect(reader).has_table("runs"):
            raise no_source
        in_use = f"the target {target.name} is the source itself, or a server is using it"
        with (
            _connect(target, in_use) as writer,
            translate_database_errors(f"cannot copy {source.name} to {target.name}"),
        ):
            migrate(reader, source)  # This transaction is never committed.
            migrate(writer, target)
            _check_empty(writer, target)
            # The tables are sorted so that each comes after those to which it refers.
            counts = {
                table.name: _copy_table(table, reader, writer) for table in metadata.sorted_tables
            }
            writer.commit()
    return counts


@contextlib.contextmanager
def _connect(dialect: Dialect, in_use_message: str) -> Iterator[sa.Connection]:
    """Yields a connection that holds a server's lock. It rolls back what was not committed."""
    with contextlib.ExitStack() as stack:
        try:
            with translate_database_errors(f"cannot open the database {dialect.name}"):
                engine = stack.enter_context(dialect.open())
                connection = stack.enter_context(engine.connect())
                connection.begin()
        except LockedError:
            raise UserError(in_use_message) from None
        yield connection


def _check_empty(connection: sa.Connection, target: Dialect) -> None:
    for table in metadata.sorted_tables:
        if connection.execute(table.select().limit(1)).first():
            raise UserError(
                f"the database {target.name} already has {table.name}, and is never overwritten. "
                "Name a new or an empty one"
            )


def _copy_table(table: sa.Table, reader: sa.Connection, writer: sa.Connection) -> int:
    count = 0
    with reader.execute(table.select(), execution_options={"stream_results": True}) as rows:
        for batch in rows.partitions(_BATCH_ROWS):
            writer.execute(table.insert(), [row._asdict() for row in batch])
            count += len(batch)
    return count
