"""Streams a checkpoint's files from a server, which it leaves unchanged."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError
from tinsmith.store.checkpoints import chat_files, files
from tinsmith.store.run_folder.recorded_chat import stored_chat

_TIMEOUT = httpx.Timeout(120, connect=10)


class _DownloadLinks(BaseModel):
    urls: dict[str, str]  # By file name.


class _ErrorBody(BaseModel):
    detail: str


class RemoteCheckpoint:
    """The files of one checkpoint on a server. `name in checkpoint` says whether it has a file.

    It uses plain HTTP, because the SDK would retry a wrong address for minutes and say nothing.
    """

    def __init__(self, server: str, key: str, path: CheckpointPath) -> None:
        self._server = server
        self._path = path
        route = f"/api/v1/training_runs/{path.run}/checkpoints/{path.kind}/{path.name}"
        url = server.rstrip("/") + quote(f"{route}/external_weights_urls")
        with self._get(url, {b"X-API-Key": key.strip().encode()}) as response:
            try:
                self._urls = _DownloadLinks.model_validate_json(response.read()).urls
            except ValidationError:
                raise UserError(
                    f"{server} does not answer as a Tinker server does. Check TINKER_BASE_URL"
                ) from None

    def __contains__(self, name: object) -> bool:
        return name in self._urls

    def fetch(self, name: str, folder: Path) -> None:
        """Downloads one of the checkpoint's files into the folder."""
        if name not in self:
            raise UserError(f"{self._path} has no {name} on the server")
        with self._get(self._urls[name], {}) as response, (folder / name).open("wb") as file:
            file.writelines(response.iter_bytes())

    def chat_format(self) -> ChatFormat:
        """Returns the chat format that the checkpoint records, which is empty if it has none."""
        names = [name for name in chat_files.NAMES if name in self]
        if not names:
            return ChatFormat()
        with tempfile.TemporaryDirectory() as folder:
            for name in (files.MANIFEST, *names):
                self.fetch(name, Path(folder))
            return stored_chat(Path(folder))

    @contextlib.contextmanager
    def _get(self, url: str, headers: dict[bytes, bytes]) -> Iterator[httpx.Response]:
        failure = f"cannot download {self._path} from {self._server}"
        try:
            with httpx.stream("GET", url, headers=headers, timeout=_TIMEOUT) as response:
                if response.status_code != httpx.codes.OK:
                    raise UserError(f"{failure}: {error_detail(response)}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"{failure}: {error}") from error


def error_detail(response: httpx.Response) -> str:
    """Returns the server's own reason for an error response, or else the status."""
    try:
        return _ErrorBody.model_validate_json(response.read()).detail
    except ValidationError:
        return f"it answered {response.status_code} {response.reason_phrase}"
