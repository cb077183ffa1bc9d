"""The routes of a service client: the SDK's handshake, its session, and the polling of futures."""

import asyncio
import random
from typing import Annotated, Any

from fastapi import APIRouter, Header, Response
from fastapi.responses import JSONResponse

from tinsmith.core.errors import NotFoundError
from tinsmith.core.lora_options import LORA_OPTIONS_FLAG
from tinsmith.server.codecs import schemas
from tinsmith.server.errors import error_response
from tinsmith.server.middleware.auth import CurrentCaller
from tinsmith.server.session_finisher import SessionFinisher
from tinsmith.server.state import ServerState

# A poll is held for a random time in this range, so that those which came together do not end
# together. The SDK gives up after 45 seconds.
_MIN_POLL_SECONDS = 20
_MAX_POLL_SECONDS = 40
_HEARTBEAT_TIMEOUT_SECONDS = 60.0  # The SDK sends a heartbeat every 10.

_CLIENT_CONFIG = {
    # Parallel chunks arrive out of order, and an error on one of them hangs the client.
    "parallel_fwdbwd_chunks": False,
    # One call is then one request, which is validated whole and shares prefixes throughout.
    "fwdbwd_max_chunk_len": 2**20,
    "fwdbwd_dispatch_bytes_semaphore_size": 2**29,
    # `whoami` reads a token, and has no route of its own.
    "pjwt_auth_enabled": True,
    # Copies of a sampling client then number their requests apart for certain, and not by chance.
    "sample_join_sampling_session": True,
    # This is for SDK 0.25.0, whose other way to resume cannot describe every model.
    "create_model_via_load_weights": True,
    LORA_OPTIONS_FLAG: True,
}


def session_routes(state: ServerState) -> APIRouter:
    router = APIRouter()
    _add_handshake_routes(router, state)
    _add_lifecycle_routes(router, state)
    _add_future_routes(router, state)
    return router


def _add_handshake_routes(router: APIRouter, state: ServerState) -> None:
    @router.post("/client/config")
    async def client_config() -> Any:
        # The SDK splits a call by its own count of the bytes, which leaves out a little overhead on
        # each datum. Half of the limit is a safe margin.
        chunk_bytes = state.access.limits.pass_bytes // 2
        return {**_CLIENT_CONFIG, "fwdbwd_max_chunk_bytes_count": chunk_bytes}

    @router.post("/client/dynamic_config")
    async def dynamic_config() -> Any:
        return {"sample_cancel_enabled": True}

    @router.post("/telemetry")
    async def discard_telemetry() -> Any:
        return {"status": "accepted"}

    @router.get("/get_server_capabilities")
    async def capabilities() -> Any:
        models = [
            {
                "model_name": state.engines.tinker_name(engine.info.name),
                "max_context_length": engine.capacity,
                "trainable": True,
                "sampleable": True,
            }
            for engine in state.engines
        ]
        for checkpoint in state.engines.named_checkpoints.values():
            models.append(
                {
                    "model_name": checkpoint.name,
                    "max_context_length": checkpoint.engine.capacity,
                    "trainable": False,
                    "sampleable": True,
                }
            )
        return {"supported_models": models}


def _add_lifecycle_routes(router: APIRouter, state: ServerState) -> None:
    heartbeats = _HeartbeatMonitor(state)
    finisher = SessionFinisher(state)

    @router.post("/create_session")
    async def create_session(
        body: schemas.CreateSession,
        caller: CurrentCaller,
        x_idempotency_key: Annotated[str, Header()] = "",
    ) -> Any:
        session_id = state.access.signer.id_for(caller.user, x_idempotency_key)
        details = body.model_dump(exclude={"type"}, exclude_none=True)
        await state.session_manager.open(session_id, details, caller.user)
        heartbeats.record(session_id)
        return {"type": "create_session", "session_id": session_id}

    @router.post("/session_heartbeat")
    async def heartbeat(body: schemas.SessionBody) -> Response:
        if body.session_id not in state.sessions:
            return error_response(410, "the session has finished")
        heartbeats.record(body.session_id)
        return JSONResponse({"type": "session_heartbeat"})

    @router.post("/sessions/{session_id}/finish")
    async def finish(
        session_id: str,
        caller: CurrentCaller,
        body: schemas.FinishSession | None = None,
        user_agent: Annotated[str, Header()] = "",
    ) -> Any:
        if "Tinker/Python" in user_agent:
            finisher.require_one_retry(session_id)
        body = body or schemas.FinishSession()
        reason = body.reason.type if body.reason else None
        await finisher.finish(session_id, caller.user, reason, body.detail)
        return {}


def _add_future_routes(router: APIRouter, state: ServerState) -> None:
    @router.post("/retrieve_future")
    async def retrieve_future(body: schemas.FutureBody) -> Response:
        timeout = random.uniform(_MIN_POLL_SECONDS, _MAX_POLL_SECONDS)
        try:
            reply = await state.futures.poll(body.request_id, timeout)
        except NotFoundError as error:
            return error_response(410, str(error))
        if reply is None:
            return JSONResponse({"queue_state": "active"}, 408)
        if isinstance(reply, bytes):
            return Response(reply, media_type="application/x-protobuf")
        return JSONResponse(reply)

    @router.post("/cancel_future")
    async def cancel_future(body: schemas.FutureBody) -> Any:
        state.futures.cancel(body.request_id)
        return {}


class _HeartbeatMonitor:
    """Drops a session's samples when its heartbeats stop.

    A script that was killed says nothing, and its samples would go on competing with everyone's.
    """

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def record(self, session_id: str) -> None:
        self._state.sessions.mark_seen(session_id)
        if session_id in self._timers:
            self._timers[session_id].cancel()
        self._timers[session_id] = asyncio.get_running_loop().call_later(
            _HEARTBEAT_TIMEOUT_SECONDS, self._on_timeout, session_id
        )

    def _on_timeout(self, session_id: str) -> None:
        del self._timers[session_id]
        self._state.futures.drop_samples(session_id, even_if_polled=False)
