"""The responses that stream a checkpoint's files."""

import re
import tarfile
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError
from tinsmith.store.checkpoints.files import OPTIMIZER
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.store import Store

ARCHIVE = "checkpoint.tar"


class _Part(NamedTuple):
    content: bytes | str  # the bytes themselves, or the name of a file
    size: int


async def offered_files(store: Store, checkpoint: CheckpointRecord) -> dict[str, int]:
    """The size of each, by name."""
    return {
        name: size
        for name, size in sorted((await store.sizes(checkpoint)).items())
        if name != OPTIMIZER
    }


class Download(Response):
    """One file of a checkpoint, or an archive of them all. Once it has begun, a deletion cannot cut it short."""

    def __init__(self, store: Store, path: CheckpointPath, checkpoint_id: str, name: str) -> None:
        super().__init__()
        self._store, self._path, self._id, self._name = store, path, checkpoint_id, name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._store.hold(self._path) as current:
            if current.id != self._id:
                raise NotFoundError(
                    f"checkpoint {current.path} has been replaced. Ask for a new link."
                )
            files = await offered_files(self._store, current)
            if self._name == ARCHIVE:
                parts, kind = _archive(files, current.created_at), "application/x-tar"
            elif self._name in files:
                parts, kind = [_Part(self._name, files[self._name])], "application/octet-stream"
            else:
                raise NotFoundError(f"checkpoint {current.path} has no file {self._name!r}")
            await self._respond(current, parts, kind, Headers(scope=scope))(scope, receive, send)

    def _respond(
        self, checkpoint: CheckpointRecord, parts: list[_Part], kind: str, asked: Headers
    ) -> Response:
        size, tag = sum(part.size for part in parts), f'"{checkpoint.id}"'
        headers = {"Accept-Ranges": "bytes", "ETag": tag}
        span = _span(asked.get("Range", ""), size) if asked.get("If-Range", tag) == tag else None
        start, end = span or (0, size)
        if span and start >= end:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
        if span:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        headers["Content-Length"] = str(end - start)
        return StreamingResponse(
            self._chunks(checkpoint, parts, start, end), 206 if span else 200, headers, kind
        )

    async def _chunks(
        self, checkpoint: CheckpointRecord, parts: list[_Part], start: int, end: int
    ) -> AsyncIterator[bytes]:
        for content, size in parts:
            first, last = max(start, 0), max(min(end, size), 0)
            if isinstance(content, bytes):
                yield content[first:last]
            else:
                async for chunk in self._store.stream(checkpoint, content, first, last):
                    yield chunk
            start, end = start - size, end - size


def _span(header: str, size: int) -> tuple[int, int] | None:
    """Where one range starts and ends. For any other header, HTTP lets a server send the whole."""
    match = re.fullmatch(r"bytes=([0-9]{0,20})-([0-9]{0,20})", header)
    if not match or not (match[1] or match[2]):
        return None
    if not match[1]:
        return max(size - int(match[2]), 0), size
    return int(match[1]), min(int(match[2]) + 1, size) if match[2] else size


def _archive(files: Mapping[str, int], created_at: float) -> list[_Part]:
    """A tar that is never whole in memory or on disk, and whose length is known at the start."""

    def header(name: str, size: int) -> bytes:
        member = tarfile.TarInfo(name)
        member.size, member.mtime = size, int(created_at)
        return member.tobuf()

    contents: list[bytes | str] = []
    for name, size in files.items():
        contents += [header(name, size), name, bytes(-size % tarfile.BLOCKSIZE)]
    contents += [
        header("checkpoint_complete", 0),
        bytes(2 * tarfile.BLOCKSIZE),
    ]  # as Tinker's archives end
    return [_Part(each, len(each) if isinstance(each, bytes) else files[each]) for each in contents]
