"""The routes that list and search the records: sessions, samplers, runs and checkpoints."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query

from tinsmith.core.checkpoints import CheckpointKind
from tinsmith.engine.ids import session_of
from tinsmith.server.codecs.records import (
    CHECKPOINT_TYPES,
    describe_checkpoint,
    describe_run,
    describe_session,
    metadata_as_text,
    to_datetime,
)
from tinsmith.server.codecs.searches import CheckpointSearch, SessionSearch
from tinsmith.server.middleware.auth import CurrentCaller
from tinsmith.server.state import ServerState
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.db.records import RunRecord, SessionRecord

_FIRST_SDK_WITH_EXTERNAL_WEIGHTS = (0, 43)


async def _kinds_known_to_client(user_agent: Annotated[str, Header()] = "") -> list[CheckpointKind]:
    """Leaves out external checkpoints for an older SDK, which fails on a list that holds one."""
    kinds = list(CHECKPOINT_TYPES)
    match = re.search(r"Tinker/Python (\d{1,9})\.(\d{1,9})", user_agent)
    if match and (int(match[1]), int(match[2])) < _FIRST_SDK_WITH_EXTERNAL_WEIGHTS:
        kinds.remove("external_weights")
    return kinds


_KnownKinds = Annotated[list[CheckpointKind], Depends(_kinds_known_to_client)]
_Count = Annotated[int, Query(ge=0, lt=2**31)]
_AccessScope = Literal["owned", "accessible"]  # These are the same, as only checkpoints are shared.


def listing_routes(state: ServerState) -> APIRouter:
    router = APIRouter()
    _add_session_routes(router, state)
    _add_run_routes(router, state)
    _add_checkpoint_routes(router, state)
    return router


def _add_session_routes(router: APIRouter, state: ServerState) -> None:
    store = state.store

    async def describe(session: SessionRecord) -> dict[str, Any]:
        checkpoints = await store.registry.of_session(session.id)
        return describe_session(session, checkpoints, active=state.sessions.is_active(session.id))

    @router.get("/sessions")
    async def list_sessions(
        caller: CurrentCaller,
        limit: _Count = 20,
        offset: _Count = 0,
        access_scope: _AccessScope = "owned",
    ) -> Any:
        sessions = await store.records.sessions(caller.user, limit, offset)
        return {"sessions": [session.id for session in sessions]}

    @router.get("/sessions/{session_id}")
    async def get_session(session_id: str, access_scope: _AccessScope = "owned") -> Any:
        session = await store.records.session(session_id)
        run_ids, sampler_ids = await store.records.run_and_sampler_ids(session_id)
        return {
            "training_run_ids": run_ids,
            "sampler_ids": sampler_ids,
            "display_name": session.display_name,
            "user_metadata": metadata_as_text(session.metadata) or None,
        }

    @router.post("/sessions/search")
    async def search_sessions(search: SessionSearch, caller: CurrentCaller) -> Any:
        def is_match(session: SessionRecord) -> bool:
            is_active = state.sessions.is_active(session.id)
            return search.matches(session, caller.user, active=is_active)

        matches = await store.records.search_sessions(caller.user, is_match, search.limit + 1)
        return {
            "sessions": [await describe(session) for session in matches[: search.limit]],
            "next_cursor": _next_cursor(matches, search.limit, "last_session_id"),
        }

    @router.get("/samplers/{sampler_id}")
    async def get_sampler(sampler_id: str) -> Any:
        # The replay records again any sampler whose row a crash has lost.
        await state.journal.wait_until_replayed(session_of(sampler_id))
        sampler = await store.records.sampler(sampler_id)
        return {
            "sampler_id": sampler_id,
            "base_model": state.engines.tinker_name(sampler.base_model),
            "model_path": sampler.path,
        }


def _add_run_routes(router: APIRouter, state: ServerState) -> None:
    store = state.store

    async def describe(run: RunRecord) -> dict[str, Any]:
        last_state = await store.registry.newest(run.id, "weights")
        last_for_sampler = await store.registry.newest(run.id, "sampler_weights")
        return describe_run(run, last_state, last_for_sampler, state.engines)

    @router.get("/training_runs")
    async def list_runs(
        caller: CurrentCaller,
        limit: _Count = 20,
        offset: _Count = 0,
        access_scope: _AccessScope = "owned",
        project_id: str | None = None,
    ) -> Any:
        runs, total = await store.records.runs(caller.user, limit, offset, project_id)
        cursor = {"offset": offset, "limit": limit, "total_count": total}
        return {"training_runs": [await describe(run) for run in runs], "cursor": cursor}

    @router.get("/training_runs/{run}")
    async def get_run(run: str, access_scope: _AccessScope = "owned") -> Any:
        return await describe(await store.records.run(run))


def _add_checkpoint_routes(router: APIRouter, state: ServerState) -> None:
    store = state.store

    def describe_all(checkpoints: Sequence[CheckpointRecord]) -> list[dict[str, Any]]:
        return [describe_checkpoint(checkpoint, state.engines) for checkpoint in checkpoints]

    @router.get("/training_runs/{run}/checkpoints")
    async def list_checkpoints_of_run(run: str, kinds: _KnownKinds) -> Any:
        await store.records.run(run)  # This raises if there is no such run.
        checkpoints = await store.registry.of_run(run)
        listed = [checkpoint for checkpoint in checkpoints if checkpoint.path.kind in kinds]
        return {"checkpoints": describe_all(listed)}

    @router.get("/checkpoints")
    async def list_checkpoints(
        caller: CurrentCaller, kinds: _KnownKinds, limit: _Count = 100, offset: _Count = 0
    ) -> Any:
        checkpoints, total = await store.registry.page(caller.user, kinds, limit, offset)
        cursor = {"offset": offset, "limit": limit, "total_count": total}
        return {"checkpoints": describe_all(checkpoints), "cursor": cursor}

    @router.post("/checkpoints/search")
    async def search_checkpoints(search: CheckpointSearch, caller: CurrentCaller) -> Any:
        def is_match(checkpoint: CheckpointRecord) -> bool:
            return search.matches(checkpoint, caller.user, state.engines)

        matches = await store.registry.search(caller.user, is_match, search.limit + 1)
        return {
            "checkpoints": describe_all(matches[: search.limit]),
            "next_cursor": _next_cursor(matches, search.limit, "last_checkpoint_uuid"),
        }


def _next_cursor(
    matches: Sequence[SessionRecord | CheckpointRecord], limit: int, id_field: str
) -> dict[str, Any] | None:
    """Returns where the next page starts. A match beyond `limit` shows that there is one."""
    if len(matches) <= limit:
        return None
    last_on_page = matches[limit - 1]
    return {"last_created_at": to_datetime(last_on_page.created_at), id_field: last_on_page.id}
