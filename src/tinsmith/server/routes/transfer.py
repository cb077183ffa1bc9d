"""The routes that move checkpoints out of and into the server, by way of signed links."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError
from tinsmith.core.weights import ModelSpec
from tinsmith.engine import uploads
from tinsmith.engine.sessions import Sessions
from tinsmith.server.auth.access import Access, Caller
from tinsmith.server.auth.ownership import check_readable
from tinsmith.server.auth.signing import Purpose
from tinsmith.server.codecs import schemas
from tinsmith.server.codecs.records import moment
from tinsmith.server.middleware.body_limit import bounded_stream, check_length
from tinsmith.server.routes.checkpoints import ONE, PathInUrl
from tinsmith.server.routes.downloads import ARCHIVE, Download, offered_files
from tinsmith.server.routes.identity import Calling
from tinsmith.store.db.checkpoints import CheckpointRecord

_DOWNLOAD_SECONDS = 3600


def transfer_routes(sessions: Sessions, access: Access) -> tuple[APIRouter, APIRouter]:
    """The routes that need a key, and those behind the links that they give out, which do not."""
    router, linked = APIRouter(), APIRouter()

    def url(request: Request, route: str, **parts: str) -> str:
        link = request.url_for(route, **parts)
        return access.public_url + link.path if access.public_url else str(link)

    def download_token(caller: Caller, checkpoint: CheckpointRecord) -> str:
        """It stands for one version of the checkpoint."""
        return access.grant(
            "download", caller, _DOWNLOAD_SECONDS, path=str(checkpoint.path), id=checkpoint.id
        )

    def follow(purpose: Purpose, token: str) -> tuple[Caller, dict[str, Any]]:
        if granted := access.redeem(purpose, token):
            return granted
        raise _dead_link(purpose)

    @router.get(f"{ONE}/external_weights_urls")
    async def file_links(path: PathInUrl, request: Request, caller: Calling) -> Any:
        async with sessions.store.hold(path) as checkpoint:
            names = list(await offered_files(sessions.store, checkpoint))
        token = download_token(caller, checkpoint)
        urls = {name: url(request, "download", token=token, name=name) for name in names}
        return {"urls": urls, "expires": moment(time.time() + _DOWNLOAD_SECONDS)}

    @router.get(f"{ONE}/archive")
    async def archive_link(path: PathInUrl, request: Request, caller: Calling) -> Any:
        link = url(
            request,
            "download",
            token=download_token(caller, await sessions.store.find(path)),
            name=ARCHIVE,
        )
        return {"url": link, "expires": moment(time.time() + _DOWNLOAD_SECONDS)}

    @linked.get("/downloads/{token}/{name}")
    async def download(token: str, name: str) -> Response:
        caller, claims = follow("download", token)
        path = CheckpointPath.parse(claims["path"])
        await check_readable(sessions.store, caller.user, path)  # it may have been unpublished
        return Download(sessions.store, path, claims["id"], name)

    @router.post("/external_weights_upload_start")
    async def start_upload(body: schemas.StartUpload, request: Request, caller: Calling) -> Any:
        declared = ModelSpec(
            **body.lora_config.model_dump(exclude={"seed"})
        )  # the files replace what a seed makes
        access.limits.check("rank", "rank", declared.rank)
        engine = sessions.engines.named(body.base_model)
        started = await sessions.uploads.start(
            engine, declared, body.destination_project_id, caller.user
        )
        upload_id = access.grant("upload", caller, uploads.LIFETIME_SECONDS, id=started)
        urls = {
            name: url(request, "upload", upload_id=upload_id, name=name) for name in uploads.FILES
        }
        return {
            "upload_id": upload_id,
            "urls_v2": {name: {"url": link, "headers": {}} for name, link in urls.items()},
            "expires": moment(time.time() + uploads.LIFETIME_SECONDS),
        }

    @linked.put("/uploads/{upload_id}/{name}")
    async def upload(upload_id: str, name: str, request: Request) -> Any:
        _, claims = follow("upload", upload_id)
        limit = access.limits.upload_bytes, "upload_bytes"
        check_length(request, *limit)
        await sessions.uploads.receive(claims["id"], name, bounded_stream(request, *limit))
        return {}

    @router.post("/external_weights_upload_finish")
    async def finish_upload(body: schemas.FinishUpload, caller: Calling) -> Any:
        starter, claims = follow("upload", body.upload_id)
        if starter.user != caller.user:
            raise _dead_link("upload")
        return {"tinker_path": str(await sessions.uploads.finish(claims["id"]))}

    return router, linked


def _dead_link(purpose: Purpose) -> NotFoundError:
    return NotFoundError(
        f"this {purpose} is not known, or its link has expired. Ask for a new one."
    )
