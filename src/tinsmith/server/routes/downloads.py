"""The response that streams one of a checkpoint's files, or a tar archive of them all."""

import re
import tarfile
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError
from tinsmith.store.checkpoints.files import OPTIMIZER
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.store import Store

ARCHIVE_NAME = "checkpoint.tar"


@dataclass(frozen=True)
class _DownloadPart:
    """A stretch of a download."""

    content: bytes | str  # The bytes themselves, or the name of one of the checkpoint's files.
    size: int

    @classmethod
    def of_bytes(cls, content: bytes) -> "_DownloadPart":
        return cls(content, len(content))


async def downloadable_files(store: Store, checkpoint: CheckpointRecord) -> dict[str, int]:
    """Returns the size of each of a checkpoint's files but the optimizer's, by name."""
    sizes = await store.sizes(checkpoint)
    return {name: sizes[name] for name in sorted(sizes) if name != OPTIMIZER}


class DownloadResponse(Response):
    """A download that supports Range. Once it has begun, a deletion cannot cut it short."""

    def __init__(self, store: Store, path: CheckpointPath, checkpoint_id: str, name: str) -> None:
        """`name` is a file's, or `ARCHIVE_NAME`. `checkpoint_id` is the version that was linked."""
        super().__init__()
        self._store = store
        self._path = path
        self._checkpoint_id = checkpoint_id
        self._name = name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._store.hold(self._path) as checkpoint:
            if checkpoint.id != self._checkpoint_id:
                raise NotFoundError(
                    f"checkpoint {checkpoint.path} has been replaced. Ask for a new link."
                )
            sizes = await downloadable_files(self._store, checkpoint)
            if self._name == ARCHIVE_NAME:
                parts = _archive_parts(sizes, checkpoint.created_at)
                media_type = "application/x-tar"
            elif self._name in sizes:
                parts = [_DownloadPart(self._name, sizes[self._name])]
                media_type = "application/octet-stream"
            else:
                raise NotFoundError(f"checkpoint {checkpoint.path} has no file {self._name!r}")
            response = self._range_response(checkpoint, parts, media_type, Headers(scope=scope))
            await response(scope, receive, send)

    def _range_response(
        self,
        checkpoint: CheckpointRecord,
        parts: list[_DownloadPart],
        media_type: str,
        request_headers: Headers,
    ) -> Response:
        """Returns the range that the request asks for, or else the whole download."""
        size = sum(part.size for part in parts)
        etag = f'"{checkpoint.id}"'
        headers = {"Accept-Ranges": "bytes", "ETag": etag}
        byte_range = None
        if request_headers.get("If-Range", etag) == etag:
            byte_range = _parse_range(request_headers.get("Range", ""), size)
        start, end = byte_range or (0, size)
        if byte_range:
            if start >= end:
                return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        headers["Content-Length"] = str(end - start)
        chunks = self._read_range(checkpoint, parts, start, end)
        return StreamingResponse(chunks, 206 if byte_range else 200, headers, media_type)

    async def _read_range(
        self, checkpoint: CheckpointRecord, parts: list[_DownloadPart], start: int, end: int
    ) -> AsyncIterator[bytes]:
        """Yields the bytes from `start` to `end` of the parts laid end to end."""
        part_offset = 0
        for part in parts:
            part_start = max(start - part_offset, 0)
            part_end = max(min(end - part_offset, part.size), 0)
            if isinstance(part.content, bytes):
                yield part.content[part_start:part_end]
            else:
                chunks = self._store.stream(checkpoint, part.content, part_start, part_end)
                async for chunk in chunks:
                    yield chunk
            part_offset += part.size


def _parse_range(header: str, size: int) -> tuple[int, int] | None:
    """Returns the start and the exclusive end of a Range header's one range.

    Returns None for any other header, for which HTTP lets a server send the whole.
    """
    match = re.fullmatch(r"bytes=([0-9]{0,20})-([0-9]{0,20})", header)
    if not match:
        return None
    first, last = match.groups()
    if first:
        end = min(int(last) + 1, size) if last else size
        return int(first), end
    if last:  # "bytes=-N" asks for the last N bytes.
        return max(size - int(last), 0), size
    return None


def _archive_parts(sizes: Mapping[str, int], created_at: float) -> list[_DownloadPart]:
    """Lays out a tar that is never whole in memory or on disk, but whose length is known."""

    def header(name: str, size: int) -> _DownloadPart:
        member = tarfile.TarInfo(name)
        member.size = size
        member.mtime = int(created_at)
        return _DownloadPart.of_bytes(member.tobuf())

    parts = []
    for name, size in sizes.items():
        padding = bytes(-size % tarfile.BLOCKSIZE)
        parts += [header(name, size), _DownloadPart(name, size), _DownloadPart.of_bytes(padding)]
    parts.append(header("checkpoint_complete", 0))  # Tinker's own archives end with this marker.
    parts.append(_DownloadPart.of_bytes(bytes(2 * tarfile.BLOCKSIZE)))
    return parts
