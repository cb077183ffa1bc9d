"""The record of sessions, and of the training runs and samplers that they made. Lists have the newest first."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelSpec
from tinsmith.store.db.database import Database
from tinsmith.store.db.tables import runs, samplers, sessions

LOCAL_USER = "local"  # the one user of a server that has no keys
DEFAULT_PROJECT = "default"
PROJECT = sa.func.coalesce(sessions.c.details["project_id"].as_string(), DEFAULT_PROJECT)

_SESSIONS = sa.select(sessions).order_by(sessions.c.created_at.desc(), sessions.c.id.desc())
_RUNS = (
    sa.select(runs, sessions.c.owner)
    .join(sessions)
    .order_by(runs.c.created_at.desc(), runs.c.id.desc())
)


@dataclass(frozen=True)
class SessionRecord:
    id: str
    owner: str
    project: str
    display_name: str | None
    metadata: Mapping[str, Any]
    created_at: float
    finished: bool
    finish_reason: str | None
    finish_detail: str | None


@dataclass(frozen=True)
class RunRecord:
    id: str
    owner: str
    base_model: str
    spec: ModelSpec
    metadata: Mapping[str, Any]
    last_request_at: float


@dataclass(frozen=True)
class SamplerRecord:
    id: str
    session_id: str
    base_model: str
    path: str | None
    created_at: float


class Records:
    """What happens at every training step is only noted, and is written before it is next read."""

    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database = database
        self._clock = clock
        self._requests: dict[str, float] = {}
        self._samplers: dict[str, SamplerRecord | None] = {}  # None: to be deleted
        unfinished = sa.select(sessions.c.id, sessions.c.owner).where(
            sessions.c.finished_at.is_(None)
        )
        rows = database.transact_now(lambda connection: connection.execute(unfinished).all())
        self._owners: dict[str, str] = {row.id: row.owner for row in rows}

    @property
    def unfinished(self) -> Mapping[str, str]:
        """The owner of each such session. It is in memory, because nearly every request asks."""
        return self._owners

    async def owner(self, session_id: str) -> str | None:
        """None if there is no such session."""
        if owner := self._owners.get(session_id):
            return owner
        query = sa.select(sessions.c.owner).where(sessions.c.id == session_id)
        found: list[str] = await self._database.search(query, lambda row: row.owner)
        return found[0] if found else None

    async def open_session(
        self, session_id: str, details: Mapping[str, Any], owner: str = LOCAL_USER
    ) -> None:
        """Does nothing the second time."""
        if session_id not in self._owners:
            await self._insert_once(sessions, session_id, details=details, owner=owner)
            self._owners[session_id] = (await self.session(session_id)).owner

    async def finish_session(self, session_id: str, reason: str | None, detail: str | None) -> None:
        update = sessions.update().where(
            sessions.c.id == session_id, sessions.c.finished_at.is_(None)
        )
        update = update.values(
            finished_at=self._clock(), finish_reason=reason, finish_detail=detail
        )
        await self._database.transact(lambda connection: connection.execute(update))
        self._owners.pop(session_id, None)
        await self.flush()

    async def add_run(
        self,
        run_id: str,
        session_id: str,
        base_model: str,
        spec: ModelSpec,
        metadata: Mapping[str, Any],
    ) -> None:
        """Does nothing the second time."""
        fields = {
            "base_model": base_model,
            "spec": dataclasses.asdict(spec),
            "user_metadata": metadata,
        }
        await self._insert_once(runs, run_id, session_id=session_id, **fields)

    def buffer_request_time(self, run_id: str) -> None:
        self._requests[run_id] = self._clock()

    def buffer_sampler(
        self, sampler_id: str, session_id: str, base_model: str, path: str | None
    ) -> None:
        """Does nothing for an id that is already recorded."""
        if not self._samplers.get(sampler_id):
            self._samplers[sampler_id] = SamplerRecord(
                sampler_id, session_id, base_model, path, self._clock()
            )

    def buffer_sampler_deletions(self, ids: Iterable[str]) -> None:
        self._samplers.update(dict.fromkeys(ids))

    async def flush(self) -> None:
        await self._database.transact(self._take_notes())

    def close(self) -> None:
        if self._requests or self._samplers:
            self._database.transact_now(self._take_notes())

    async def session(self, session_id: str) -> SessionRecord:
        for found in await self._database.search(
            _SESSIONS.where(sessions.c.id == session_id), _session
        ):
            return found
        raise NotFoundError(f"session {session_id!r} does not exist on this server")

    async def sessions(self, owner: str, limit: int, offset: int) -> list[SessionRecord]:
        return await self._database.search(
            _SESSIONS.where(sessions.c.owner == owner).limit(limit).offset(offset), _session
        )

    async def search_sessions(
        self, owner: str, keep: Callable[[SessionRecord], bool], limit: int
    ) -> list[SessionRecord]:
        return await self._database.search(
            _SESSIONS.where(sessions.c.owner == owner), _session, keep, limit
        )

    async def run_and_sampler_ids(self, session_id: str) -> tuple[list[str], list[str]]:
        """The ids of a session's runs and of its samplers, the oldest first."""

        def ids(connection: sa.Connection, table: sa.Table) -> list[str]:
            query = (
                sa.select(table.c.id)
                .where(table.c.session_id == session_id)
                .order_by(table.c.created_at)
            )
            return list(connection.scalars(query))

        await self.flush()
        return await self._database.transact(
            lambda connection: (ids(connection, runs), ids(connection, samplers))
        )

    async def run(self, run_id: str) -> RunRecord:
        await self.flush()
        for found in await self._database.search(_RUNS.where(runs.c.id == run_id), _run):
            return found
        raise NotFoundError(f"training run {run_id!r} does not exist on this server")

    async def runs(
        self, owner: str, limit: int, offset: int, project: str | None
    ) -> tuple[list[RunRecord], int]:
        """Some of them, and how many there are."""
        await self.flush()
        query = _RUNS.where(sessions.c.owner == owner)
        if project is not None:
            query = query.where(PROJECT.in_([project]))
        return await self._database.page(query, _run, limit, offset)

    async def sampler(self, sampler_id: str) -> SamplerRecord:
        await self.flush()
        query = sa.select(samplers).where(samplers.c.id == sampler_id)
        for found in await self._database.search(query, lambda row: SamplerRecord(**row._asdict())):
            return found
        raise NotFoundError(f"sampler {sampler_id!r} does not exist on this server")

    async def _insert_once(self, table: sa.Table, row_id: str, **fields: object) -> None:
        def insert(connection: sa.Connection) -> None:
            if not _has_row(connection, table, row_id):
                connection.execute(
                    table.insert().values(id=row_id, created_at=self._clock(), **fields)
                )

        await self._database.transact(insert)

    def _take_notes(self) -> Callable[[sa.Connection], None]:
        requests, noted = self._requests, self._samplers
        self._requests, self._samplers = {}, {}

        def write(connection: sa.Connection) -> None:
            for run_id, time in requests.items():
                connection.execute(
                    runs.update().where(runs.c.id == run_id).values(last_request_at=time)
                )
            for sampler_id, sampler in noted.items():
                if sampler is None:
                    connection.execute(samplers.delete().where(samplers.c.id == sampler_id))
                    continue
                # The journal can hold a session that a lost or restored database does not.
                has_session = _has_row(connection, sessions, sampler.session_id)
                if has_session and not _has_row(connection, samplers, sampler_id):
                    connection.execute(samplers.insert().values(dataclasses.asdict(sampler)))

        return write


def _has_row(connection: sa.Connection, table: sa.Table, row_id: str) -> bool:
    return bool(connection.scalar(sa.select(table.c.id).where(table.c.id == row_id)))


def _session(row: sa.Row[Any]) -> SessionRecord:
    return SessionRecord(
        row.id,
        row.owner,
        row.details.get("project_id", DEFAULT_PROJECT),
        row.details.get("display_name"),
        row.details.get("user_metadata") or {},
        row.created_at,
        row.finished_at is not None,
        row.finish_reason,
        row.finish_detail,
    )


def _run(row: sa.Row[Any]) -> RunRecord:
    last_request_at = row.last_request_at or row.created_at
    return RunRecord(
        row.id, row.owner, row.base_model, ModelSpec(**row.spec), row.user_metadata, last_request_at
    )
