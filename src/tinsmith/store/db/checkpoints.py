"""The database's list of checkpoints. It knows nothing of their files."""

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

AUTOSAVE_PREFIX = "autosave-"  # and then the first 8 characters of the id
_IS_AUTOSAVE = checkpoints.c.name == AUTOSAVE_PREFIX + sa.func.substr(
    checkpoints.c.id, 1, 8, type_=sa.Text
)
_NEWEST_FIRST = (checkpoints.c.created_at.desc(), checkpoints.c.id.desc())


@dataclass(frozen=True)
class CheckpointRecord:
    id: str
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
    """Lists have the newest first. Rows are added and removed only by the store, which keeps the files in step."""

    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database = database
        self._clock = clock

    async def find(self, path: CheckpointPath) -> CheckpointRecord:
        for found in await self._database.search(self._alive().where(_at(path)), _checkpoint):
            return found
        raise checkpoint_not_found(path)

    async def of_run(self, run_id: str) -> list[CheckpointRecord]:
        return await self._database.search(self._of_run(run_id), _checkpoint)

    async def of_session(self, session_id: str) -> list[CheckpointRecord]:
        return await self._database.search(
            self._alive().where(sessions.c.id == session_id), _checkpoint
        )

    async def newest(self, run_id: str, kind: CheckpointKind) -> CheckpointRecord | None:
        """Returns an autosave only if there is no other."""
        query = self._of_run(run_id).where(checkpoints.c.kind == kind).limit(1)
        return next(iter(await self._database.search(query, _checkpoint)), None)

    async def page(
        self, owner: str, kinds: Collection[CheckpointKind], limit: int, offset: int
    ) -> tuple[list[CheckpointRecord], int]:
        """Some of a user's checkpoints, and how many there are."""
        query = self._alive().where(sessions.c.owner == owner, checkpoints.c.kind.in_(kinds))
        return await self._database.page(query, _checkpoint, limit, offset)

    async def search(
        self, user: str, keep: Callable[[CheckpointRecord], bool], limit: int
    ) -> list[CheckpointRecord]:
        """Among the user's own checkpoints, and those that anyone has published."""
        query = self._alive().where((sessions.c.owner == user) | checkpoints.c.public)
        return await self._database.search(query, _checkpoint, keep, limit)

    async def set_ttl(self, path: CheckpointPath, seconds: int | None) -> None:
        """Counted from now. None keeps the checkpoint for good."""
        check_ttl(seconds)
        await self._update(path, expires_at=None if seconds is None else self._clock() + seconds)

    async def set_public(self, path: CheckpointPath, public: bool) -> None:
        await self._update(path, public=public)

    async def has(self, checkpoint_id: str) -> bool:
        return await self._any(checkpoints.c.id == checkpoint_id)

    async def is_taken(self, path: CheckpointPath) -> bool:
        return await self._any(_at(path))

    def ids_now(self) -> set[str]:
        return self._database.transact_now(
            lambda connection: set(connection.scalars(sa.select(checkpoints.c.id)))
        )

    async def add(
        self,
        checkpoint_id: str,
        path: CheckpointPath,
        options: SaveOptions,
        *,
        size_bytes: int,
        encrypted: bool,
    ) -> list[str]:
        """Returns the id of the checkpoint that this one replaces, if any."""

        def replace(connection: sa.Connection) -> list[str]:
            replaced, now = _delete_rows(connection, _at(path)), self._clock()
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
            return [old for old in replaced if old != checkpoint_id]

        return await self._database.transact(replace)

    async def remove(self, path: CheckpointPath) -> list[str]:
        """Returns the id that it had."""
        ids = await self._database.transact(
            lambda connection: _delete_rows(connection, _at(path) & ~self._expired())
        )
        if not ids:
            raise checkpoint_not_found(path)
        return ids

    async def remove_expired(self) -> list[str]:
        return await self._database.transact(
            lambda connection: _delete_rows(connection, self._expired())
        )

    async def _any(self, condition: sa.ColumnElement[bool]) -> bool:
        return bool(
            await self._database.transact(
                lambda db: db.scalar(sa.select(checkpoints.c.id).where(condition))
            )
        )

    async def _update(self, path: CheckpointPath, **values: object) -> None:
        update = checkpoints.update().where(_at(path), ~self._expired()).values(**values)
        if not await self._database.transact(
            lambda connection: connection.execute(update).rowcount
        ):
            raise checkpoint_not_found(path)

    def _expired(self) -> sa.ColumnElement[bool]:
        return checkpoints.c.expires_at.is_not(None) & (checkpoints.c.expires_at <= self._clock())

    def _alive(self) -> sa.Select[Any]:
        query = sa.select(
            checkpoints, runs.c.base_model, runs.c.spec, sessions.c.owner, PROJECT.label("project")
        )
        query = query.select_from(checkpoints.join(runs).join(sessions)).where(~self._expired())
        return query.order_by(*_NEWEST_FIRST)

    def _of_run(self, run_id: str) -> sa.Select[Any]:
        """Autosaves come last. A script resumes from the first, and knows its place in the data only for its own."""
        return (
            self._alive()
            .where(runs.c.id == run_id)
            .order_by(None)
            .order_by(_IS_AUTOSAVE, *_NEWEST_FIRST)
        )


def _checkpoint(row: sa.Row[Any]) -> CheckpointRecord:
    return CheckpointRecord(
        row.id,
        CheckpointPath(row.run_id, row.kind, row.name),
        row.base_model,
        row.project,
        ModelSpec(**row.spec),
        row.size_bytes,
        row.user_metadata,
        row.created_at,
        row.expires_at,
        row.public,
        row.encrypted,
        row.owner,
    )


def checkpoint_not_found(path: CheckpointPath) -> NotFoundError:
    return NotFoundError(f"checkpoint {path} does not exist on this server, or has expired")


def _at(path: CheckpointPath) -> sa.ColumnElement[bool]:
    return sa.and_(
        checkpoints.c.run_id == path.run,
        checkpoints.c.kind == path.kind,
        checkpoints.c.name == path.name,
    )


def _delete_rows(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[str]:
    ids = list(connection.scalars(sa.select(checkpoints.c.id).where(condition)))
    if ids:
        connection.execute(checkpoints.delete().where(condition))
    return ids
