"""HTTP to one vLLM server, with each way of failing sorted by what can be done about it."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import httpx

from tinsmith.core.errors import UserError

GENERATE = "/inference/v1/generate"

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2  # vLLM closes an idle connection after 5, and a request that met the close would look like a crash
_PASSING = (408, 429, 502, 503, 504)


class Interrupted(Exception):
    """The work was cut short through no fault of the request, and can be tried again."""


class Unreachable(Interrupted):
    """The server may be gone."""


class Rejected(UserError):
    def __init__(self, url: str, status: int, reason: str) -> None:
        super().__init__(f"vLLM at {url} answered with status {status}: {reason}")
        self.status, self.reason = status, reason


class Connection:
    def __init__(
        self,
        address: Callable[[], str],
        api_key: str | None,
        is_running: Callable[[], bool] = lambda: True,
    ) -> None:
        """A server that is started again may have a new address.

        Nothing is sent unless `is_running`, because any account can listen on the port of a server that has ended.
        """
        self._address = address
        self._is_running = is_running
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=httpx.Timeout(
                None, connect=_CONNECT_SECONDS
            ),  # a request may wait long in vLLM's queue
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=64, keepalive_expiry=_IDLE_SECONDS
            ),
            verify=httpx.create_ssl_context(),  # unlike the environment's proxies, its certificates do count
            trust_env=False,
        )

    @property
    def url(self) -> str:
        return self._address()

    async def get(self, path: str) -> Any:
        return await self._ask("GET", path, None)

    async def post(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        return await self._ask("POST", path, body)

    @contextlib.asynccontextmanager
    async def events(self, path: str, body: Mapping[str, Any]) -> AsyncIterator[AsyncIterator[Any]]:
        """Leaving early closes the connection, which makes vLLM stop the work."""

        async def read(reply: httpx.Response) -> AsyncIterator[Any]:
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    if error := (event := json.loads(line.removeprefix("data: "))).get("error"):
                        raise self._failure(error["code"], error["message"])
                    yield event

        async with self._open("POST", path, body) as reply:
            yield read(reply)

    async def close(self) -> None:
        await self._http.aclose()

    async def _ask(self, method: str, path: str, body: Mapping[str, Any] | None) -> Any:
        async with self._open(method, path, body) as reply:
            await reply.aread()
        return reply.json() if "json" in reply.headers.get("content-type", "") else None

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, body: Mapping[str, Any] | None
    ) -> AsyncIterator[httpx.Response]:
        if not self._is_running():
            raise Unreachable(f"{self.url}: the server is being started again")
        try:
            async with self._http.stream(method, self.url + path, json=body) as reply:
                if not reply.is_success:
                    await reply.aread()
                    raise self._failure(reply.status_code, _reason(reply))
                yield reply
        except httpx.TransportError as error:
            raise Unreachable(f"{self.url}: {str(error) or type(error).__name__}") from None

    def _failure(self, status: int, reason: str) -> Exception:
        if status in _PASSING:
            return Unreachable(f"{self.url}: status {status}: {reason}")
        if status == 401:
            reason = "give its key by api_key_env, or by --external-inference-api-key"
        return Rejected(self.url, status, reason)


def _reason(reply: httpx.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])[:1000]
    except (ValueError, KeyError, TypeError):
        return reply.text[:200] or reply.reason_phrase
