"""The routes that download and upload checkpoints.

A client with a key asks for links. The links need no key, because each holds a signed token.
"""

import time
from datetime import datetime
from typing import Any

from fastapi import APIRouter, Request, Response

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.uploads import UPLOAD_FILES, UPLOAD_LIFETIME_SECONDS
from tinsmith.server.auth.access import Access, Caller, Grant
from tinsmith.server.auth.ownership import check_readable
from tinsmith.server.auth.signing import Purpose
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs.records import to_datetime
from tinsmith.server.middleware.auth import CurrentCaller
from tinsmith.server.middleware.body_limit import BodyLimit
from tinsmith.server.routes.checkpoints import CHECKPOINT_ROUTE, CheckpointInUrl
from tinsmith.server.routes.downloads import ARCHIVE_NAME, DownloadResponse, downloadable_files
from tinsmith.server.state import ServerState
from tinsmith.store.db.checkpoints import CheckpointRecord

_DOWNLOAD_LINK_SECONDS = 3600


def transfer_routes(state: ServerState) -> APIRouter:
    """Returns the routes that need a key: those that give out links, and finish an upload."""
    router = APIRouter()
    access = state.access

    @router.get(f"{CHECKPOINT_ROUTE}/external_weights_urls")
    async def file_links(path: CheckpointInUrl, request: Request, caller: CurrentCaller) -> Any:
        async with state.store.hold(path) as checkpoint:
            names = list(await downloadable_files(state.store, checkpoint))
        token = _download_token(access, caller, checkpoint)
        urls = {name: _link(access, request, "download", token=token, name=name) for name in names}
        return {"urls": urls, "expires": _from_now(_DOWNLOAD_LINK_SECONDS)}

    @router.get(f"{CHECKPOINT_ROUTE}/archive")
    async def archive_link(path: CheckpointInUrl, request: Request, caller: CurrentCaller) -> Any:
        token = _download_token(access, caller, await state.store.find(path))
        url = _link(access, request, "download", token=token, name=ARCHIVE_NAME)
        return {"url": url, "expires": _from_now(_DOWNLOAD_LINK_SECONDS)}

    @router.post("/external_weights_upload_start")
    async def start_upload(
        body: schemas.StartUpload, request: Request, caller: CurrentCaller
    ) -> Any:
        """Starts an upload, and returns a link for each of the adapter's files."""
        # A seed would only choose initial weights, which the uploaded files replace.
        declared = ModelSpec(**body.lora_config.model_dump(exclude={"seed"}))
        access.limits.check("rank", "rank", declared.rank)
        engine = state.engines.by_name(body.base_model)
        upload_id = await state.uploads.start(
            engine, declared, body.destination_project_id, caller.user
        )
        # The client knows the upload only by this token.
        token = access.issue("upload", caller, UPLOAD_LIFETIME_SECONDS, id=upload_id)
        targets = {}
        for name in UPLOAD_FILES:
            url = _link(access, request, "upload", upload_id=token, name=name)
            targets[name] = {"url": url, "headers": {}}
        expires = _from_now(UPLOAD_LIFETIME_SECONDS)
        return {"upload_id": token, "urls_v2": targets, "expires": expires}

    @router.post("/external_weights_upload_finish")
    async def finish_upload(body: schemas.FinishUpload, caller: CurrentCaller) -> Any:
        grant = _verify_link(access, "upload", body.upload_id)
        if grant.caller.user != caller.user:
            raise _invalid_link_error("upload")
        path = await state.uploads.finish(grant.claims["id"])
        return {"tinker_path": str(path)}

    return router


def signed_link_routes(state: ServerState) -> APIRouter:
    """Returns the routes behind the links. `_link` finds each by the name of its function."""
    router = APIRouter()
    access = state.access

    @router.get("/downloads/{token}/{name}")
    async def download(token: str, name: str) -> Response:
        grant = _verify_link(access, "download", token)
        path = CheckpointPath.parse(grant.claims["path"])
        await check_readable(state.store, grant.caller.user, path)  # It may have been unpublished.
        return DownloadResponse(state.store, path, grant.claims["id"], name)

    @router.put("/uploads/{upload_id}/{name}")
    async def upload(upload_id: str, name: str, request: Request) -> Any:
        grant = _verify_link(access, "upload", upload_id)
        limit = BodyLimit(access.limits.upload_bytes, "upload_bytes")
        limit.check_declared_length(request)
        await state.uploads.receive(grant.claims["id"], name, limit.stream(request))
        return {}

    return router


def _link(access: Access, request: Request, route_name: str, **path_params: str) -> str:
    """Returns a route's URL, under the server's public address if it has one."""
    url = request.url_for(route_name, **path_params)
    return access.public_url + url.path if access.public_url else str(url)


def _download_token(access: Access, caller: Caller, checkpoint: CheckpointRecord) -> str:
    """Returns a token for this version of a checkpoint, which an overwrite makes useless."""
    path = str(checkpoint.path)
    return access.issue("download", caller, _DOWNLOAD_LINK_SECONDS, path=path, id=checkpoint.id)


def _verify_link(access: Access, purpose: Purpose, token: str) -> Grant:
    grant = access.verify(purpose, token)
    if grant is None:
        raise _invalid_link_error(purpose)
    return grant


def _invalid_link_error(purpose: Purpose) -> NotFoundError:
    return NotFoundError(
        f"this {purpose} is not known, or its link has expired. Ask for a new one."
    )


def _from_now(seconds: int) -> datetime:
    return to_datetime(time.time() + seconds)
