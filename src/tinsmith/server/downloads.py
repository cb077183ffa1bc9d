"""The responses that stream a checkpoint's files."""

import tarfile
from collections.abc import Iterator
from pathlib import Path

from fastapi import Response
from fastapi.responses import FileResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.store import Checkpoint, Store, folders

ARCHIVE = "checkpoint.tar"
_CHUNK_BYTES = 2**20


async def offered_files(store: Store, checkpoint: Checkpoint) -> dict[str, Path]:
    try:
        async with store.on_disk(checkpoint) as folder:
            return {file.name: file for file in folders.contents(folder, optimizer=False)}
    except OSError as error:
        raise UserError(f"the files of {checkpoint.path} cannot be read: {error.strerror}") from error


class Download(Response):
    """One file of a checkpoint, or an archive of them all. Once it has begun, a deletion cannot cut it short."""

    def __init__(self, store: Store, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        self._store, self._checkpoint, self._name = store, checkpoint, name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._store.hold(self._checkpoint.path) as current:
            if current.id != self._checkpoint.id:
                raise NotFoundError(f"checkpoint {current.path} has been replaced. Ask for a new link.")
            files = await offered_files(self._store, current)
            response: Response
            if self._name == ARCHIVE:
                response = _archive(files, current.created_at)
            elif self._name in files:
                response = FileResponse(files[self._name], media_type="application/octet-stream")
                response.chunk_size = _CHUNK_BYTES
            else:
                raise NotFoundError(f"checkpoint {current.path} has no file {self._name!r}")
            await response(scope, receive, send)


def _archive(files: dict[str, Path], created_at: float) -> Response:
    """A tar that is never whole in memory or on disk, and whose length is known at the start."""

    def header(name: str, size: int) -> bytes:
        member = tarfile.TarInfo(name)
        member.size, member.mtime = size, int(created_at)
        return member.tobuf()

    parts: list[bytes | Path] = []
    for name, file in files.items():
        size = file.stat().st_size
        parts += [header(name, size), file, bytes(-size % tarfile.BLOCKSIZE)]
    parts += [
        header("checkpoint_complete", 0),
        bytes(2 * tarfile.BLOCKSIZE),
    ]  # the mark that Tinker's archives end with

    def chunks() -> Iterator[bytes]:
        for part in parts:
            if isinstance(part, bytes):
                yield part
            else:
                with part.open("rb") as opened:
                    while chunk := opened.read(_CHUNK_BYTES):
                        yield chunk

    length = sum(len(part) if isinstance(part, bytes) else part.stat().st_size for part in parts)
    return StreamingResponse(chunks(), media_type="application/x-tar", headers={"Content-Length": str(length)})
