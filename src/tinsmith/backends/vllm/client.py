"""An HTTP client for one vLLM server, whose errors say whether the work can be tried again."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import httpx

from tinsmith.core.errors import UserError

GENERATE_PATH = "/inference/v1/generate"

_CONNECT_SECONDS = 10
# vLLM closes an idle connection after 5 s, and a request that met the close would look like a
# crash.
_KEEPALIVE_SECONDS = 2
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)


class VllmInterruptedError(Exception):
    """The work was cut short through no fault of the request, and can be tried again."""


class VllmUnreachableError(VllmInterruptedError):
    """An interruption which suggests that the server is down."""


class VllmRejectedError(UserError):
    """The server answered with an error status that is not a transient one."""

    def __init__(self, url: str, status: int, reason: str) -> None:
        super().__init__(f"vLLM at {url} answered with status {status}: {reason}")
        self.status = status
        self.reason = reason


class VllmClient:
    """Makes JSON and streaming requests to one server."""

    def __init__(
        self,
        get_url: Callable[[], str],
        api_key: str | None,
        is_running: Callable[[], bool] = lambda: True,
    ) -> None:
        """`get_url` is called for each request, because a restarted server may have a new port.

        Nothing is sent unless `is_running`: any account can listen on the port of a server that
        has ended, and would get the key.
        """
        self._get_url = get_url
        self._is_running = is_running
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            # Only connecting has a time limit, since a request may wait long in vLLM's queue.
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(
                max_connections=None,
                max_keepalive_connections=64,
                keepalive_expiry=_KEEPALIVE_SECONDS,
            ),
            # The environment's certificates are used, but its proxies are not.
            verify=httpx.create_ssl_context(),
            trust_env=False,
        )

    @property
    def url(self) -> str:
        return self._get_url()

    async def get(self, path: str) -> Any:
        return await self._request_json("GET", path, None)

    async def post(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        return await self._request_json("POST", path, body)

    @contextlib.asynccontextmanager
    async def stream_events(
        self, path: str, body: Mapping[str, Any]
    ) -> AsyncIterator[AsyncIterator[Any]]:
        """Posts a request, and yields an iterator over its server-sent events.

        Leaving the block early closes the connection, which makes vLLM abort the request.
        """
        async with self._open("POST", path, body) as response:
            yield self._read_events(response)

    async def close(self) -> None:
        await self._http.aclose()

    async def _read_events(self, response: httpx.Response) -> AsyncIterator[Any]:
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                error = event.get("error")
                if error:
                    raise self._status_error(error["code"], error["message"])
                yield event

    async def _request_json(self, method: str, path: str, body: Mapping[str, Any] | None) -> Any:
        async with self._open(method, path, body) as response:
            await response.aread()
        is_json = "json" in response.headers.get("content-type", "")
        return response.json() if is_json else None

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, body: Mapping[str, Any] | None
    ) -> AsyncIterator[httpx.Response]:
        if not self._is_running():
            raise VllmUnreachableError(f"{self.url}: the server is being started again")
        try:
            async with self._http.stream(method, self.url + path, json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._status_error(response.status_code, _error_message(response))
                yield response
        except httpx.TransportError as error:
            reason = str(error) or type(error).__name__
            raise VllmUnreachableError(f"{self.url}: {reason}") from None

    def _status_error(self, status: int, reason: str) -> Exception:
        if status in _TRANSIENT_STATUSES:
            return VllmUnreachableError(f"{self.url}: status {status}: {reason}")
        if status == 401:
            reason = "give its key by api_key_env, or by --external-inference-api-key"
        return VllmRejectedError(self.url, status, reason)


def _error_message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])[:1000]
    except (ValueError, KeyError, TypeError):
        return response.text[:200] or response.reason_phrase
