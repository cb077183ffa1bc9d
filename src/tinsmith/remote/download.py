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


class _Links(BaseModel):
    urls: dict[str, str]


class _Refusal(BaseModel):
    detail: str


class RemoteCheckpoint:
    """Plain HTTP, because the SDK would retry a wrong address for minutes and say nothing."""

    def __init__(self, server: str, key: str, path: CheckpointPath) -> None:
        self._server, self._path = server, path
        route = quote(
            f"/api/v1/training_runs/{path.run}/checkpoints/{path.kind}/{path.name}/external_weights_urls"
        )
        with self._get(
            server.rstrip("/") + route, {b"X-API-Key": key.strip().encode()}
        ) as response:
            try:
                self._links = _Links.model_validate_json(response.read()).urls
            except ValidationError:
                raise UserError(
                    f"{server} does not answer as a Tinker server does. Check TINKER_BASE_URL"
                ) from None

    def __contains__(self, name: object) -> bool:
        return name in self._links

    def fetch(self, name: str, folder: Path) -> None:
        if name not in self:
            raise UserError(f"{self._path} has no {name} on the server")
        with self._get(self._links[name], {}) as response, (folder / name).open("wb") as file:
            file.writelines(response.iter_bytes())

    def chat_format(self) -> ChatFormat:
        names = [name for name in chat_files.NAMES if name in self]
        if not names:
            return ChatFormat()
        with tempfile.TemporaryDirectory() as folder:
            for name in (files.MANIFEST, *names):
                self.fetch(name, Path(folder))
            return stored_chat(Path(folder))

    @contextlib.contextmanager
    def _get(self, url: str, headers: dict[bytes, bytes]) -> Iterator[httpx.Response]:
        try:
            with httpx.stream("GET", url, headers=headers, timeout=_TIMEOUT) as response:
                if response.status_code != httpx.codes.OK:
                    raise UserError(
                        f"cannot download {self._path} from {self._server}: {reason_of(response)}"
                    )
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"cannot download {self._path} from {self._server}: {error}") from error


def reason_of(response: httpx.Response) -> str:
    try:
        return _Refusal.model_validate_json(response.read()).detail
    except ValidationError:
        return f"it answered {response.status_code} {response.reason_phrase}"
