"""Posts JSON to a service that an environment depends on, such as a retriever or a judge.

Requests have a time limit, retries with back-off, and a limit on concurrency.
"""

import asyncio
import json
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import httpx
import tenacity
from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt

from tinsmith.core.grader_errors import BadResultError, GraderError
from tinsmith.core.settings import Settings
from tinsmith.system import attempt_clock
from tinsmith.system.addresses import is_loopback

# The ways in which servers say that a prompt does not fit their model's context.
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length|too long", re.IGNORECASE
)
_FIRST_WAIT = 0.5  # seconds
_LONGEST_WAIT = 60.0  # seconds


def _check_http_url(text: str) -> str:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("should be a URL that begins with http:// or https://")
    if url.userinfo:
        raise ValueError(
            "should hold no user name or password, since the config is saved with the run"
        )
    return text


Url = Annotated[str, AfterValidator(_check_http_url)]


class EndpointSettings(Settings):
    """The limits on requests to a service."""

    timeout: PositiveFloat = 60.0
    """Seconds for one request."""
    max_retries: NonNegativeInt = 4
    """After a time-out, a lost connection, or status 408, 429 or 5xx. The wait doubles from about
    half a second, or follows `Retry-After`, up to 60 s."""
    max_concurrency: PositiveInt = 32
    """Requests at once."""


@dataclass(frozen=True)
class EndpointResponse:
    """An HTTP response, whichever client received it."""

    status: int
    headers: Mapping[str, str]
    content: bytes
    text: str  # `content` in the charset that the headers name, for error messages


class RetryableError(Exception):
    """A failure that a retry may get past. `retry_after` is the server's wait, in seconds."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def connection_error(error: BaseException) -> RetryableError:
    """Returns the error for a request that a network error ended."""
    return RetryableError(f"cannot be reached: {type(error).__name__}: {error}")


class Endpoint:
    """A URL that takes and answers JSON.

    Error messages begin with `name`, such as "the judge", and never hold `api_key`.
    """

    def __init__(self, name: str, url: str, settings: EndpointSettings, api_key: str = "") -> None:
        self._name = name
        self._url = httpx.URL(url)
        self._settings = settings
        self._api_key = api_key
        self._slots = asyncio.Semaphore(settings.max_concurrency)
        self._client_options: dict[str, Any] = {
            "verify": httpx.create_ssl_context(),  # It is slow to make, so requests share one.
            "timeout": None,  # httpx would limit each read. `_post_once` limits the whole request.
            "follow_redirects": False,
            # The proxy that HTTP_PROXY names could not reach this machine's loopback address.
            "trust_env": not is_loopback(self._url.host),
        }

    async def post(self, body: dict[str, Any]) -> Any:
        """Returns the service's answer, parsed.

        Raises `BadResultError` if the request is refused as too long, so that a reply cannot escape
        its grade by its length. Any other failure raises `GraderError`, after the retries.
        """
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(RetryableError),
            stop=tenacity.stop_after_attempt(self._settings.max_retries + 1),
            wait=_seconds_before_retry,
            reraise=True,
        )
        with attempt_clock.external():
            async with self._slots:
                try:
                    return await retrying(self._post_once, body)
                except RetryableError as error:
                    raise self.error(str(error)) from None

    def redact(self, text: str) -> str:
        """Hides the API key, which a server may repeat, perhaps with its characters escaped."""
        if not self._api_key:
            return text
        pattern = r"\\*".join(map(re.escape, self._api_key))
        return re.sub(pattern, "<hidden>", text)

    def error(self, cause: str, error_class: type[GraderError] = GraderError) -> GraderError:
        """Returns an error that names this endpoint, with the cause redacted and shortened."""
        cause = self.redact(cause)
        if len(cause) > 300:
            cause = f"{cause[:200]} ... {cause[-100:]}"
        return error_class(f"{self._name} {cause}")

    async def _send(self, body: dict[str, Any]) -> EndpointResponse:
        """Makes one HTTP request. Raises `RetryableError` if there is no response."""
        try:
            async with httpx.AsyncClient(**self._client_options) as client:
                response = await client.post(self._url, json=body)
        except httpx.RequestError as error:
            raise connection_error(error) from None
        return EndpointResponse(
            response.status_code, response.headers, response.content, response.text
        )

    async def _post_once(self, body: dict[str, Any]) -> Any:
        timeout = self._settings.timeout
        try:
            async with asyncio.timeout(timeout):
                response = await self._send(body)
        except TimeoutError:
            raise RetryableError(f"gave no answer in {timeout:g} s") from None
        if httpx.codes.is_success(response.status):
            try:
                return json.loads(response.content)
            except ValueError:
                raise self.error(f"did not answer in JSON: {response.text}") from None
        cause = f"answered {response.status}: {response.text}"
        if _is_too_long(response):
            raise self.error(cause, BadResultError)
        if response.status in (408, 429) or httpx.codes.is_server_error(response.status):
            retry_after = response.headers.get("Retry-After", "")
            raise RetryableError(cause, float(retry_after) if retry_after.isdecimal() else 0)
        raise self.error(cause)


def _seconds_before_retry(state: tenacity.RetryCallState) -> float:
    """Returns an exponential back-off with jitter, or the server's `Retry-After` if longer."""
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, RetryableError)
    # tenacity's own jitter would take numbers from the global generator, which a user may seed.
    jitter = random.SystemRandom().uniform(0.5, 1.0)
    backoff = _FIRST_WAIT * 2.0 ** (state.attempt_number - 1) * jitter
    return min(max(backoff, error.retry_after), _LONGEST_WAIT)


def _is_too_long(response: EndpointResponse) -> bool:
    """Returns whether the request was refused for its length. Servers share no code for that."""
    if response.status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
        return True
    return response.status == httpx.codes.BAD_REQUEST and bool(_TOO_LONG.search(response.text))
