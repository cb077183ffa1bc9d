"""Streams a checkpoint's files from a server, which it leaves unchanged."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError
from tinsmith.store.checkpoints import chat_files, files
from tinsmith.store.run_folder.recorded_chat import stored_chat

_TIMEOUT = httpx.Timeout(120, connect=10)

_Answer = TypeVar("_Answer", bound=BaseModel)


class _DownloadLinks(BaseModel):
    urls: dict[str, str]  # By file name.


class _WeightsInfo(BaseModel):
    base_model: str


class _ErrorBody(BaseModel):
    detail: str


class RemoteCheckpoint:
    """The files of one checkpoint on a server. `name in checkpoint` says whether it has a file.

    It uses plain HTTP, because the SDK would retry a wrong address for minutes and say nothing.
    """

    def __init__(self, server: str, key: str, path: CheckpointPath) -> None:
        self._server = server
        self._path = path
        self._key = key.strip().encode()
        route = f"training_runs/{path.run}/checkpoints/{path.kind}/{path.name}"
        self._urls = self._ask("GET", f"{route}/external_weights_urls", _DownloadLinks).urls

    def __contains__(self, name: object) -> bool:
        return name in self._urls

    def fetch(self, name: str, folder: Path) -> None:
        """Downloads one of the checkpoint's files into the folder."""
        if name not in self:
            raise UserError(f"{self._path} has no {name} on the server")
        with self._request("GET", self._urls[name]) as response, (folder / name).open("wb") as file:
            file.writelines(response.iter_bytes())

    def base_model(self) -> str:
        """Returns the name under which the server has the checkpoint's base model."""
        body = {"tinker_path": str(self._path)}
        return self._ask("POST", "weights_info", _WeightsInfo, body).base_model

    def chat_format(self) -> ChatFormat:
        """Returns the chat format that the checkpoint records, which is empty if it has none."""
        names = [name for name in chat_files.NAMES if name in self]
        if not names:
            return ChatFormat()
        with tempfile.TemporaryDirectory() as folder:
            for name in (files.MANIFEST, *names):
                self.fetch(name, Path(folder))
            return stored_chat(Path(folder))

    def _ask(self, method: str, route: str, answer: type[_Answer], body: object = None) -> _Answer:
        url = self._server.rstrip("/") + quote(f"/api/v1/{route}")
        with self._request(method, url, headers={b"X-API-Key": self._key}, json=body) as response:
            try:
                return answer.model_validate_json(response.read())
            except ValidationError:
                raise UserError(
                    f"{self._server} does not answer as a Tinker server does. Check TINKER_BASE_URL"
                ) from None

    @contextlib.contextmanager
    def _request(self, method: str, url: str, **options: Any) -> Iterator[httpx.Response]:
        failure = f"cannot download {self._path} from {self._server}"
        try:
            with httpx.stream(method, url, timeout=_TIMEOUT, **options) as response:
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
