"""The routes that move checkpoints out of and into the server."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from tinsmith.core.weights import ModelSpec
from tinsmith.engine import uploads
from tinsmith.engine.sessions import Sessions
from tinsmith.server import schemas
from tinsmith.server.checkpoint_routes import ONE, PathInUrl
from tinsmith.server.descriptions import moment
from tinsmith.server.downloads import ARCHIVE, Download, offered_files
from tinsmith.server.links import Links
from tinsmith.store.records import LOCAL_USER


def transfer_routes(sessions: Sessions) -> tuple[APIRouter, APIRouter]:
    """The routes that need a key, and those behind the links that they give out, which do not."""
    router, linked, links = APIRouter(), APIRouter(), Links()

    @router.get(f"{ONE}/external_weights_urls")
    async def file_links(path: PathInUrl, request: Request) -> Any:
        async with sessions.store.hold(path) as checkpoint:
            names = list(await offered_files(sessions.store, checkpoint))
        token, expiry = links.issue(checkpoint)
        urls = {name: str(request.url_for("download", token=token, name=name)) for name in names}
        return {"urls": urls, "expires": moment(expiry)}

    @router.get(f"{ONE}/archive")
    async def archive_link(path: PathInUrl, request: Request) -> Any:
        token, expiry = links.issue(await sessions.store.find(path))
        return {"url": str(request.url_for("download", token=token, name=ARCHIVE)), "expires": moment(expiry)}

    @linked.get("/downloads/{token}/{name}")
    async def download(token: str, name: str) -> Response:
        return Download(sessions.store, links.follow(token), name)

    @router.post("/external_weights_upload_start")
    async def start_upload(body: schemas.StartUpload, request: Request) -> Any:
        declared = ModelSpec(**body.lora_config.model_dump(exclude={"seed"}))  # the files replace what a seed makes
        upload_id = sessions.uploads.start(
            sessions.engines.named(body.base_model), declared, body.destination_project_id, LOCAL_USER
        )
        urls = {name: str(request.url_for("upload", upload_id=upload_id, name=name)) for name in uploads.FILES}
        return {
            "upload_id": upload_id,
            "urls_v2": {name: {"url": url, "headers": {}} for name, url in urls.items()},
            "expires": moment(time.time() + uploads.LIFETIME_SECONDS),
        }

    @linked.put("/uploads/{upload_id}/{name}")
    async def upload(upload_id: str, name: str, request: Request) -> Any:
        await sessions.uploads.receive(upload_id, name, request.stream())
        return {}

    @router.post("/external_weights_upload_finish")
    async def finish_upload(body: schemas.FinishUpload) -> Any:
        return {"tinker_path": str(await sessions.uploads.finish(body.upload_id))}

    return router, linked
