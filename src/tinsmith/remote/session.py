"""Opens and closes a session of the SDK on one server, and puts the SDK's errors in a user's terms."""

import asyncio
import contextlib
import logging
import os
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Literal

import httpx
import tinker
from tinker.lib.retryable_exception import RetryableException

from tinsmith.core.errors import UserError
from tinsmith.remote.download import reason_of
from tinsmith.system import plugins
from tinsmith.system.addresses import is_loopback
from tinsmith.system.tasks import background_tasks

logger = logging.getLogger(__name__)

_KNOCK_SECONDS = 10
_OPEN_SECONDS = 60
_CLOSE_SECONDS = 5
_WATCH_SECONDS = 5
_MISSES = 2  # in a row, since one may be only this process holding up its own event loop
_KEY = re.compile(r"(tml-|eyJ)[!-~]*")
_WRAPPING = re.compile(
    r"^Request failed: | for self\.request_id=.*", re.DOTALL
)  # the SDK's, around a server's words


class RefusedError(UserError):
    """The server is there and knows the key, but did not do what was asked."""

    def __init__(self, message: str, *, missing: bool = False) -> None:
        super().__init__(message)
        self.missing = missing


@dataclass(frozen=True)
class ServerSession:
    url: str
    client: tinker.ServiceClient
    rest: tinker.RestClient


@contextlib.asynccontextmanager
async def open_session(url: str) -> AsyncIterator[ServerSession]:
    url = url.strip().rstrip("/")
    key = api_key_for(url)
    await _knock(url, key)
    os.environ["TINKER_TELEMETRY"] = "0"  # the SDK has no other switch
    client = tinker.ServiceClient(base_url=url, api_key=key)
    status: Literal["success", "errored", "interrupted"] = "interrupted"
    try:
        try:
            with translate_sdk_errors(url):
                holder = await asyncio.wait_for(
                    plugins.call(lambda: client.holder), _OPEN_SECONDS
                )  # which blocks
        except TimeoutError:
            raise UserError(f"{url} opened no session in {_OPEN_SECONDS} s") from None
        with background_tasks([_watch(url)]):
            yield ServerSession(url, client, tinker.RestClient(holder))
        status = "success"
    except Exception:
        status = "errored"
        raise
    finally:
        try:
            await client.close(status).result_async(_CLOSE_SECONDS)
        except (TimeoutError, tinker.TinkerError):
            logger.warning("%s could not be told that the session is over.", url)


@contextlib.contextmanager
def translate_sdk_errors(url: str) -> Iterator[None]:
    """For the SDK's calls. It has waited for a server that was away by the time that they fail."""
    try:
        yield
    except tinker.RequestFailedError as error:
        raise RefusedError(f"{url}: {_WRAPPING.sub('', error.message)}") from error
    except tinker.APIStatusError as error:
        raise _status_error(url, error.response) from error
    except tinker.APIConnectionError as error:
        raise UserError(
            f"{url} has stopped answering. Run the same command when it is back"
        ) from error
    except RetryableException as error:
        raise UserError(
            f"{url} has lost a request, as in a restart. Run the same command again"
        ) from error
    except tinker.TinkerError as error:
        raise UserError(f"{url}: {error}") from error
    except ValueError as error:  # how the SDK reports a refused poll
        if not isinstance(error.__cause__, tinker.APIStatusError):
            raise
        raise _status_error(url, error.__cause__.response) from error


def _status_error(url: str, response: httpx.Response) -> UserError:
    status, reason = response.status_code, reason_of(response)
    if key := response.request.headers.get("X-API-Key"):
        reason = reason.replace(key, "<hidden>")
    if status == httpx.codes.UNAUTHORIZED:
        return UserError(f"{url} does not take the key in TINKER_API_KEY: {reason}")
    if response.is_server_error or status in (
        httpx.codes.PAYMENT_REQUIRED,
        httpx.codes.TOO_MANY_REQUESTS,
    ):
        return UserError(f"{url}: {reason}")
    return RefusedError(f"{url}: {reason}", missing=status == httpx.codes.NOT_FOUND)


def _host_of(url: str) -> str:
    """Given no address, the SDK would call the hosted service."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if "@" in url:
        raise UserError("server must not hold a user or a password. The key goes in TINKER_API_KEY")
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) >= 2**16:
        raise UserError(
            f'server should be an address such as "http://127.0.0.1:8000", not {url!r:.80}'
        )
    return parsed.host


def api_key_for(url: str) -> str:
    """Always one, or the SDK would send the key that `tinker auth login` has stored for another server."""
    host = _host_of(url)
    key = os.environ.get("TINKER_API_KEY", "").strip()
    if not key and not is_loopback(host):
        raise UserError(f"set TINKER_API_KEY to your key for {host}")
    if key and not _KEY.fullmatch(key):
        raise UserError(
            "TINKER_API_KEY does not hold a key, which starts with tml- and has no spaces"
        )
    return key or "tml-loopback"


async def _watch(url: str) -> None:
    """Says when the server goes away and comes back, since the SDK waits for it in silence."""
    misses = 0
    async with httpx.AsyncClient(timeout=_KNOCK_SECONDS) as http:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                away = (await http.get(f"{url}/api/v1/healthz")).status_code in (
                    502,
                    503,
                    504,
                )  # a reverse proxy's
            except httpx.HTTPError:
                away = True
            if not away and misses >= _MISSES:
                logger.warning("%s answers again.", url)
            misses = misses + 1 if away else 0
            if misses == _MISSES:
                logger.warning("%s does not answer. The run waits for it to come back.", url)


async def _knock(url: str, key: str) -> None:
    """The SDK's first request, but made once: it would retry a wrong address for minutes, and follow a redirect."""
    try:
        async with httpx.AsyncClient(timeout=_KNOCK_SECONDS, headers={"X-API-Key": key}) as http:
            response = await http.post(
                f"{url}/api/v1/client/config", json={"sdk_version": tinker.__version__}
            )
    except httpx.HTTPError as error:
        cause = (
            f"no answer in {_KNOCK_SECONDS} s"
            if isinstance(error, httpx.TimeoutException)
            else error
        )
        raise UserError(
            f"cannot reach {url}: {cause}. Check the address, and that the server is running"
        ) from error
    if response.has_redirect_location:
        raise UserError(
            f"{url} redirects to {response.headers['Location']}. Give the server's own address"
        )
    if response.is_error and response.status_code not in (404, 405, 501):
        raise _status_error(url, response)
    if response.is_error or "json" not in response.headers.get("Content-Type", ""):
        raise UserError(
            f"{url} does not answer as a Tinker server does. The address ends before /api/v1"
        )
