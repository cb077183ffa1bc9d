"""The routes that list and search what is on record: sessions, samplers, training runs and checkpoints."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query

from tinsmith.core.checkpoints import CheckpointKind
from tinsmith.engine.ids import session_of
from tinsmith.engine.sessions import Sessions
from tinsmith.server.codecs import records
from tinsmith.server.codecs.records import describe_checkpoint
from tinsmith.server.codecs.searches import CheckpointSearch, SessionSearch
from tinsmith.server.routes.identity import Calling
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.db.records import RunRecord, SessionRecord

_KNOWS_EXTERNAL = (0, 43)


async def _kinds(user_agent: Annotated[str, Header()] = "") -> list[CheckpointKind]:
    """An older SDK fails on a whole list if it holds one external checkpoint."""
    version = re.search(r"Tinker/Python (\d{1,9})\.(\d{1,9})", user_agent)
    old = version is not None and (int(version[1]), int(version[2])) < _KNOWS_EXTERNAL
    return [kind for kind in records.CHECKPOINT_TYPES if not (old and kind == "external_weights")]


Kinds = Annotated[list[CheckpointKind], Depends(_kinds)]
Count = Annotated[int, Query(ge=0, lt=2**31)]
Scope = Literal["owned", "accessible"]  # the same, since only checkpoints can be shared


def listing_routes(sessions: Sessions) -> APIRouter:
    router = APIRouter()

    async def describe_run(run: RunRecord) -> dict[str, Any]:
        newest = sessions.store.registry.newest
        return records.describe_run(
            run, await newest(run.id, "weights"), await newest(run.id, "sampler_weights")
        )

    async def describe_session(session: SessionRecord) -> dict[str, Any]:
        checkpoints = await sessions.store.registry.of_session(session.id)
        return records.describe_session(session, checkpoints, active=sessions.is_active(session.id))

    @router.get("/sessions")
    async def list_sessions(
        caller: Calling, limit: Count = 20, offset: Count = 0, access_scope: Scope = "owned"
    ) -> Any:
        return {
            "sessions": [
                session.id
                for session in await sessions.store.records.sessions(caller.user, limit, offset)
            ]
        }

    @router.get("/sessions/{session_id}")
    async def get_session(session_id: str, access_scope: Scope = "owned") -> Any:
        session = await sessions.store.records.session(session_id)
        runs, samplers = await sessions.store.records.run_and_sampler_ids(session_id)
        labels = {
            "display_name": session.display_name,
            "user_metadata": records.texts(session.metadata) or None,
        }
        return {"training_run_ids": runs, "sampler_ids": samplers, **labels}

    @router.post("/sessions/search")
    async def search_sessions(search: SessionSearch, caller: Calling) -> Any:
        found = await sessions.store.records.search_sessions(
            caller.user,
            lambda session: search.matches(
                session, caller.user, active=sessions.is_active(session.id)
            ),
            search.limit + 1,
        )
        page = [await describe_session(session) for session in found[: search.limit]]
        return {
            "sessions": page,
            "next_cursor": _next_cursor(found, search.limit, "last_session_id"),
        }

    @router.get("/samplers/{sampler_id}")
    async def get_sampler(sampler_id: str) -> Any:
        await sessions.journal.replayed(
            session_of(sampler_id)
        )  # which records again what a crash has lost
        sampler = await sessions.store.records.sampler(sampler_id)
        return {
            "sampler_id": sampler_id,
            "base_model": sampler.base_model,
            "model_path": sampler.path,
        }

    @router.get("/training_runs")
    async def list_runs(
        caller: Calling,
        limit: Count = 20,
        offset: Count = 0,
        access_scope: Scope = "owned",
        project_id: str | None = None,
    ) -> Any:
        page, total = await sessions.store.records.runs(caller.user, limit, offset, project_id)
        cursor = {"offset": offset, "limit": limit, "total_count": total}
        return {"training_runs": [await describe_run(run) for run in page], "cursor": cursor}

    @router.get("/training_runs/{run}")
    async def get_run(run: str, access_scope: Scope = "owned") -> Any:
        return await describe_run(await sessions.store.records.run(run))

    @router.get("/training_runs/{run}/checkpoints")
    async def list_checkpoints_of_run(run: str, kinds: Kinds) -> Any:
        await sessions.store.records.run(run)
        found = await sessions.store.registry.of_run(run)
        return {
            "checkpoints": [describe_checkpoint(each) for each in found if each.path.kind in kinds]
        }

    @router.get("/checkpoints")
    async def list_checkpoints(
        caller: Calling, kinds: Kinds, limit: Count = 100, offset: Count = 0
    ) -> Any:
        page, total = await sessions.store.registry.page(caller.user, kinds, limit, offset)
        cursor = {"offset": offset, "limit": limit, "total_count": total}
        return {"checkpoints": list(map(describe_checkpoint, page)), "cursor": cursor}

    @router.post("/checkpoints/search")
    async def search_checkpoints(search: CheckpointSearch, caller: Calling) -> Any:
        found = await sessions.store.registry.search(
            caller.user, lambda each: search.matches(each, caller.user), search.limit + 1
        )
        page = list(map(describe_checkpoint, found[: search.limit]))
        return {
            "checkpoints": page,
            "next_cursor": _next_cursor(found, search.limit, "last_checkpoint_uuid"),
        }

    return router


def _next_cursor(
    found: Sequence[SessionRecord | CheckpointRecord], limit: int, id_field: str
) -> dict[str, Any] | None:
    if len(found) <= limit:
        return None
    return {
        "last_created_at": records.moment(found[limit - 1].created_at),
        id_field: found[limit - 1].id,
    }
