"""Opens and closes the SDK's session on one server, and turns its errors into `UserError`s."""

import asyncio
import contextlib
import logging
import os
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import httpx
import tinker

from tinsmith.core.errors import UserError
from tinsmith.core.lora_options import LORA_OPTIONS_FLAG
from tinsmith.remote import internals
from tinsmith.remote.download import error_detail
from tinsmith.system import plugins
from tinsmith.system.addresses import is_loopback
from tinsmith.system.tasks import background_tasks

logger = logging.getLogger(__name__)

_PROBE_TIMEOUT_SECONDS = 10
_OPEN_TIMEOUT_SECONDS = 60
_CLOSE_TIMEOUT_SECONDS = 5
_HEALTH_CHECK_INTERVAL_SECONDS = 5
# One failed health check may only mean that this process held up its own event loop.
_FAILED_CHECKS_BEFORE_WARNING = 2

_GATEWAY_STATUSES = (502, 503, 504)  # A reverse proxy gives these when the server is down.
_NO_SUCH_ROUTE_STATUSES = (404, 405, 501)
_API_KEY = re.compile(r"(tml-|eyJ)[!-~]*")
# The text that the SDK puts around a server's own message.
_SDK_WRAPPING = re.compile(r"^Request failed: | for self\.request_id=.*", re.DOTALL)


class RefusedError(UserError):
    """The server is up and accepts the key, but did not do what was asked."""

    def __init__(self, message: str, *, not_found: bool = False) -> None:
        super().__init__(message)
        self.not_found = not_found


@dataclass(frozen=True)
class ServerSession:
    """The SDK's two clients for an open session on the server at `url`."""

    url: str
    client: tinker.ServiceClient
    rest: tinker.RestClient
    takes_lora_options: bool  # Whether the server reads them from `user_metadata`.


@contextlib.asynccontextmanager
async def open_session(url: str) -> AsyncIterator[ServerSession]:
    """Opens a session, and at the end of the context tells the server how it ended."""
    url = url.strip().rstrip("/")
    key = api_key_for(url)
    client_config = await _read_client_config(url, key)
    os.environ["TINKER_TELEMETRY"] = "0"  # The SDK has no other switch for it.
    client = tinker.ServiceClient(base_url=url, api_key=key)
    status: Literal["success", "errored", "interrupted"] = "interrupted"
    try:
        rest = await _start_session(url, client)
        with background_tasks([_log_outages(url)]):
            yield ServerSession(url, client, rest, bool(client_config.get(LORA_OPTIONS_FLAG)))
        status = "success"
    except Exception:
        status = "errored"
        raise
    finally:
        try:
            await client.close(status).result_async(_CLOSE_TIMEOUT_SECONDS)
        except (TimeoutError, tinker.TinkerError):
            logger.warning("%s could not be told that the session is over.", url)


async def _start_session(url: str, client: tinker.ServiceClient) -> tinker.RestClient:
    try:
        with translate_sdk_errors(url):
            # This runs on a daemon thread, so a call that never returns does not hold up the exit.
            starting = plugins.call(internals.start_session, client)
            rest: tinker.RestClient = await asyncio.wait_for(starting, _OPEN_TIMEOUT_SECONDS)
    except TimeoutError:
        raise UserError(f"{url} opened no session in {_OPEN_TIMEOUT_SECONDS} s") from None
    return rest


@contextlib.contextmanager
def translate_sdk_errors(url: str) -> Iterator[None]:
    """Turns the errors of the SDK's calls in the block into `UserError` or `RefusedError`.

    By the time that a call fails, the SDK has already retried it and waited for the server.
    """
    try:
        yield
    except tinker.RequestFailedError as error:
        raise RefusedError(f"{url}: {_SDK_WRAPPING.sub('', error.message)}") from error
    except tinker.APIStatusError as error:
        raise _status_error(url, error.response) from error
    except tinker.APIConnectionError as error:
        raise UserError(
            f"{url} has stopped answering. Run the same command when it is back"
        ) from error
    except internals.LostRequestError as error:
        raise UserError(
            f"{url} has lost a request, as in a restart. Run the same command again"
        ) from error
    except tinker.TinkerError as error:
        raise UserError(f"{url}: {error}") from error
    except ValueError as error:  # The SDK wraps the error of a refused poll in one of these.
        if not isinstance(error.__cause__, tinker.APIStatusError):
            raise
        raise _status_error(url, error.__cause__.response) from error


def _status_error(url: str, response: httpx.Response) -> UserError:
    """Returns the error for an HTTP status, with the API key hidden if the server repeats it."""
    status = response.status_code
    reason = error_detail(response)
    key = response.request.headers.get("X-API-Key")
    if key:
        reason = reason.replace(key, "<hidden>")
    if status == httpx.codes.UNAUTHORIZED:
        return UserError(f"{url} does not take the key in TINKER_API_KEY: {reason}")
    is_over_quota = status in (httpx.codes.PAYMENT_REQUIRED, httpx.codes.TOO_MANY_REQUESTS)
    if response.is_server_error or is_over_quota:  # These say nothing of the request itself.
        return UserError(f"{url}: {reason}")
    return RefusedError(f"{url}: {reason}", not_found=status == httpx.codes.NOT_FOUND)


def _parse_host(url: str) -> str:
    """Returns the host of a server's URL, or raises `UserError` if it is no such URL.

    Given an empty address, the SDK would call the hosted service instead.
    """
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
    """Returns the key in `TINKER_API_KEY`, or a placeholder for a loopback server.

    Given no key, the SDK would send the one that `tinker auth login` stored for another server.
    """
    host = _parse_host(url)
    key = os.environ.get("TINKER_API_KEY", "").strip()
    if not key and not is_loopback(host):
        raise UserError(f"set TINKER_API_KEY to your key for {host}")
    if key and not _API_KEY.fullmatch(key):
        raise UserError(
            "TINKER_API_KEY does not hold a key, which starts with tml- and has no spaces"
        )
    return key or "tml-loopback"


async def _log_outages(url: str) -> None:
    """Logs when the server goes away and when it comes back, since the SDK waits in silence."""
    failed_checks = 0
    async with httpx.AsyncClient(timeout=_PROBE_TIMEOUT_SECONDS) as http:
        while True:
            await asyncio.sleep(_HEALTH_CHECK_INTERVAL_SECONDS)
            if await _is_up(http, url):
                if failed_checks >= _FAILED_CHECKS_BEFORE_WARNING:
                    logger.warning("%s answers again.", url)
                failed_checks = 0
            else:
                failed_checks += 1
                if failed_checks == _FAILED_CHECKS_BEFORE_WARNING:
                    logger.warning("%s does not answer. The run waits for it to come back.", url)


async def _is_up(http: httpx.AsyncClient, url: str) -> bool:
    try:
        response = await http.get(f"{url}/api/v1/healthz")
    except httpx.HTTPError:
        return False
    return response.status_code not in _GATEWAY_STATUSES


async def _read_client_config(url: str, key: str) -> dict[str, Any]:
    """Makes the SDK's first request just once, and returns the answer or raises `UserError`.

    The SDK itself would retry a wrong address for minutes, and would follow a redirect.
    """
    headers = {"X-API-Key": key}
    try:
        async with httpx.AsyncClient(timeout=_PROBE_TIMEOUT_SECONDS, headers=headers) as http:
            body = {"sdk_version": tinker.__version__}
            response = await http.post(f"{url}/api/v1/client/config", json=body)
    except httpx.HTTPError as error:
        timed_out = isinstance(error, httpx.TimeoutException)
        cause = f"no answer in {_PROBE_TIMEOUT_SECONDS} s" if timed_out else error
        raise UserError(
            f"cannot reach {url}: {cause}. Check the address, and that the server is running"
        ) from error
    if response.has_redirect_location:
        raise UserError(
            f"{url} redirects to {response.headers['Location']}. Give the server's own address"
        )
    if response.is_error and response.status_code not in _NO_SUCH_ROUTE_STATUSES:
        raise _status_error(url, response)
    if not response.is_error and "json" in response.headers.get("Content-Type", ""):
        with contextlib.suppress(ValueError, TypeError):
            return dict(response.json())
    raise UserError(
        f"{url} does not answer as a Tinker server does. The address ends before /api/v1"
    )
