"""The SDK's handshake, its sessions, and the polling of futures."""

import asyncio
import random
from typing import Annotated, Any

from fastapi import APIRouter, Header, Response
from fastapi.responses import JSONResponse

from tinsmith.core.errors import NotFoundError
from tinsmith.engine.sessions import Sessions
from tinsmith.server.auth.access import Access
from tinsmith.server.codecs import schemas
from tinsmith.server.futures import Futures
from tinsmith.server.routes.identity import Calling
from tinsmith.server.session_finisher import Finishing

_POLL_SECONDS = (
    20,
    40,
)  # spread, so that polls that came together do not end together. The SDK gives up after 45.
_SILENCE_SECONDS = 60.0  # the SDK sends a heartbeat every 10

_CLIENT_CONFIG = {
    # Parallel chunks arrive out of order, and an error on one of them hangs the client.
    "parallel_fwdbwd_chunks": False,
    # One call is then one request, which is validated whole and shares prefixes throughout.
    "fwdbwd_max_chunk_len": 2**20,
    "fwdbwd_dispatch_bytes_semaphore_size": 2**29,
    # `whoami` reads a token, and has no route of its own.
    "pjwt_auth_enabled": True,
    # Copies of a sampling client then number their requests apart for certain, and not just by chance.
    "sample_join_sampling_session": True,
    # For SDK 0.25.0, whose other way to resume cannot describe every model.
    "create_model_via_load_weights": True,
}


def session_routes(
    sessions: Sessions, futures: Futures, access: Access, finishing: Finishing
) -> APIRouter:
    router = APIRouter()
    # The SDK counts at least the bytes that it sends, but for a little overhead on each datum.
    config = {**_CLIENT_CONFIG, "fwdbwd_max_chunk_bytes_count": access.limits.pass_bytes // 2}
    silences: dict[str, asyncio.TimerHandle] = {}

    def heard_from(session_id: str) -> None:
        """A script that was killed says nothing, and its samples would go on competing with everyone's."""

        def silent() -> None:
            del silences[session_id]
            futures.drop_samples(session_id, even_if_polled=False)

        sessions.heard_from(session_id)
        if session_id in silences:
            silences[session_id].cancel()
        silences[session_id] = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, silent)

    @router.post("/client/config")
    async def client_config() -> Any:
        return config

    @router.post("/client/dynamic_config")
    async def dynamic_config() -> Any:
        return {"sample_cancel_enabled": True}

    @router.post("/telemetry")
    async def discard_telemetry() -> Any:
        return {"status": "accepted"}

    @router.get("/get_server_capabilities")
    async def capabilities() -> Any:
        models = [
            {"model_name": each.info.name, "max_context_length": each.capacity}
            for each in sessions.engines
        ]
        return {
            "supported_models": [
                {**model, "trainable": True, "sampleable": True} for model in models
            ]
        }

    @router.post("/create_session")
    async def create_session(
        body: schemas.CreateSession,
        caller: Calling,
        x_idempotency_key: Annotated[str, Header()] = "",
    ) -> Any:
        session_id = access.signer.id_for(caller.user, x_idempotency_key)
        await sessions.open(
            session_id, body.model_dump(exclude={"type"}, exclude_none=True), caller.user
        )
        heard_from(session_id)
        return {"type": "create_session", "session_id": session_id}

    @router.post("/session_heartbeat")
    async def heartbeat(body: schemas.InSession) -> Response:
        if body.session_id not in sessions:
            return JSONResponse({"detail": "the session has finished"}, 410)
        heard_from(body.session_id)
        return JSONResponse({"type": "session_heartbeat"})

    @router.post("/sessions/{session_id}/finish")
    async def finish(
        session_id: str,
        caller: Calling,
        body: schemas.FinishSession | None = None,
        user_agent: Annotated[str, Header()] = "",
    ) -> Any:
        if "Tinker/Python" in user_agent:
            finishing.sync_with_sdk(session_id)
        reason, detail = (body.reason, body.detail) if body else (None, None)
        await finishing.finish(session_id, caller.user, reason.type if reason else None, detail)
        return {}

    @router.post("/retrieve_future")
    async def retrieve_future(body: schemas.OnFuture) -> Response:
        try:
            reply = await futures.wait(body.request_id, random.uniform(*_POLL_SECONDS))
        except NotFoundError as error:
            return JSONResponse({"detail": str(error)}, 410)
        if reply is None:
            return JSONResponse({"queue_state": "active"}, 408)
        return (
            Response(reply, media_type="application/x-protobuf")
            if isinstance(reply, bytes)
            else JSONResponse(reply)
        )

    @router.post("/cancel_future")
    async def cancel_future(body: schemas.OnFuture) -> Any:
        futures.cancel(body.request_id)
        return {}

    return router
