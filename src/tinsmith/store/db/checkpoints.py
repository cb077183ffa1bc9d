"""The database's registry of checkpoints. It knows nothing of their files."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tinsmith.core.checkpoints import CheckpointKind, CheckpointPath, SaveOptions, check_ttl
from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelSpec
from tinsmith.store.db.database import Database
from tinsmith.store.db.records import PROJECT
from tinsmith.store.db.tables import checkpoints, runs, sessions

# The name of an autosave is this prefix, followed by the first 8 characters of its id.
AUTOSAVE_PREFIX = "autosave-"

_SHORT_ID = sa.func.substr(checkpoints.c.id, 1, 8, type_=sa.Text)
_IS_AUTOSAVE = checkpoints.c.name == AUTOSAVE_PREFIX + _SHORT_ID
_NEWEST_FIRST = (checkpoints.c.created_at.desc(), checkpoints.c.id.desc())


@dataclass(frozen=True)
class CheckpointRecord:
    """What the database knows of a checkpoint. Times are seconds since the epoch."""

    id: str  # It also names the checkpoint's folder in the storage.
    path: CheckpointPath
    base_model: str
    project: str
    spec: ModelSpec
    size_bytes: int
    metadata: Mapping[str, str]
    created_at: float
    expires_at: float | None
    public: bool
    encrypted: bool
    owner: str


class CheckpointRegistry:
    """Finds and lists the checkpoints that have not expired, newest first.

    Only the `Store` adds and removes rows, since it keeps the files in step with them.
    """

    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database = database
        self._clock = clock

    async def find(self, path: CheckpointPath) -> CheckpointRecord:
        """Returns the checkpoint at the path, or raises `NotFoundError`."""
        query = self._select_unexpired().where(_has_path(path))
        records = await self._database.search(query, _to_record)
        if not records:
            raise checkpoint_not_found(path)
        return records[0]

    async def of_run(self, run_id: str) -> list[CheckpointRecord]:
        """Returns a training run's checkpoints, with its autosaves last."""
        return await self._database.search(self._select_of_run(run_id), _to_record)

    async def of_session(self, session_id: str) -> list[CheckpointRecord]:
        query = self._select_unexpired().where(sessions.c.id == session_id)
        return await self._database.search(query, _to_record)

    async def newest(self, run_id: str, kind: CheckpointKind) -> CheckpointRecord | None:
        """Returns a run's newest checkpoint of a kind, or an autosave if it has no other."""
        query = self._select_of_run(run_id).where(checkpoints.c.kind == kind).limit(1)
        records = await self._database.search(query, _to_record)
        return records[0] if records else None

    async def page(
        self, owner: str, kinds: Collection[CheckpointKind], limit: int, offset: int
    ) -> tuple[list[CheckpointRecord], int]:
        """Returns one page of a user's checkpoints, and their total number."""
        query = self._select_unexpired().where(
            sessions.c.owner == owner, checkpoints.c.kind.in_(kinds)
        )
        return await self._database.page(query, _to_record, limit, offset)

    async def search(
        self, user: str, predicate: Callable[[CheckpointRecord], bool], limit: int
    ) -> list[CheckpointRecord]:
        """Returns the matches among the user's own checkpoints and everyone's public ones."""
        query = self._select_unexpired().where((sessions.c.owner == user) | checkpoints.c.public)
        return await self._database.search(query, _to_record, predicate, limit)

    async def set_ttl(self, path: CheckpointPath, seconds: int | None) -> None:
        """Makes the checkpoint expire that many seconds from now, or with None never."""
        check_ttl(seconds)
        await self._update(path, expires_at=None if seconds is None else self._clock() + seconds)

    async def set_public(self, path: CheckpointPath, public: bool) -> None:
        await self._update(path, public=public)

    async def has(self, checkpoint_id: str) -> bool:
        """Returns whether there is a row with this id, even an expired one."""
        return await self._exists(checkpoints.c.id == checkpoint_id)

    async def is_taken(self, path: CheckpointPath) -> bool:
        """Returns whether there is a row with this path, even an expired one."""
        return await self._exists(_has_path(path))

    def all_ids_blocking(self) -> set[str]:
        """Returns the ids of all rows, without needing an event loop."""
        query = sa.select(checkpoints.c.id)
        return self._database.transact_blocking(lambda connection: set(connection.scalars(query)))

    async def add(
        self,
        checkpoint_id: str,
        path: CheckpointPath,
        options: SaveOptions,
        *,
        size_bytes: int,
        encrypted: bool,
    ) -> list[str]:
        """Adds a checkpoint, and returns the id of the one that it replaces, if there is one."""

        def replace(connection: sa.Connection) -> list[str]:
            replaced_ids = _delete_rows(connection, _has_path(path))
            now = self._clock()
            insert = checkpoints.insert().values(
                id=checkpoint_id,
                run_id=path.run,
                kind=path.kind,
                name=path.name,
                size_bytes=size_bytes,
                user_metadata=options.metadata or {},
                created_at=now,
                expires_at=None if options.ttl_seconds is None else now + options.ttl_seconds,
                encrypted=encrypted,
            )
            connection.execute(insert)
            return [old_id for old_id in replaced_ids if old_id != checkpoint_id]

        return await self._database.transact(replace)

    async def remove(self, path: CheckpointPath) -> list[str]:
        """Removes a checkpoint and returns its id, or raises `NotFoundError`."""
        ids = await self._database.transact(
            lambda connection: _delete_rows(connection, _has_path(path) & ~self._is_expired())
        )
        if not ids:
            raise checkpoint_not_found(path)
        return ids

    async def remove_expired(self) -> list[str]:
        """Removes the checkpoints that have expired, and returns their ids."""
        return await self._database.transact(
            lambda connection: _delete_rows(connection, self._is_expired())
        )

    async def _exists(self, condition: sa.ColumnElement[bool]) -> bool:
        query = sa.select(checkpoints.c.id).where(condition)
        return bool(await self._database.transact(lambda connection: connection.scalar(query)))

    async def _update(self, path: CheckpointPath, **values: object) -> None:
        update = checkpoints.update().where(_has_path(path), ~self._is_expired()).values(**values)
        count = await self._database.transact(
            lambda connection: connection.execute(update).rowcount
        )
        if not count:
            raise checkpoint_not_found(path)

    def _is_expired(self) -> sa.ColumnElement[bool]:
        return checkpoints.c.expires_at.is_not(None) & (checkpoints.c.expires_at <= self._clock())

    def _select_unexpired(self) -> sa.Select[Any]:
        columns = sa.select(
            checkpoints, runs.c.base_model, runs.c.spec, sessions.c.owner, PROJECT.label("project")
        )
        joined = columns.select_from(checkpoints.join(runs).join(sessions))
        return joined.where(~self._is_expired()).order_by(*_NEWEST_FIRST)

    def _select_of_run(self, run_id: str) -> sa.Select[Any]:
        # Autosaves come last. A script resumes from the first checkpoint in the list, and it knows
        # its position in the data only for those that it saved itself.
        unordered = self._select_unexpired().where(runs.c.id == run_id).order_by(None)
        return unordered.order_by(_IS_AUTOSAVE, *_NEWEST_FIRST)


def checkpoint_not_found(path: CheckpointPath) -> NotFoundError:
    return NotFoundError(f"checkpoint {path} does not exist on this server, or has expired")


def _to_record(row: sa.Row[Any]) -> CheckpointRecord:
    return CheckpointRecord(
        id=row.id,
        path=CheckpointPath(row.run_id, row.kind, row.name),
        base_model=row.base_model,
        project=row.project,
        spec=ModelSpec(**row.spec),
        size_bytes=row.size_bytes,
        metadata=row.user_metadata,
        created_at=row.created_at,
        expires_at=row.expires_at,
        public=row.public,
        encrypted=row.encrypted,
        owner=row.owner,
    )


def _has_path(path: CheckpointPath) -> sa.ColumnElement[bool]:
    return sa.and_(
        checkpoints.c.run_id == path.run,
        checkpoints.c.kind == path.kind,
        checkpoints.c.name == path.name,
    )


def _delete_rows(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[str]:
    """Deletes the rows that meet the condition, and returns their ids."""
    ids = list(connection.scalars(sa.select(checkpoints.c.id).where(condition)))
    if ids:
        connection.execute(checkpoints.delete().where(condition))
    return ids
