"""Posts JSON to a service that an environment depends on, with a time limit, back-off and a bound on concurrency."""

import asyncio
import random
import re
from typing import Annotated, Any

import httpx
from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt

from tinsmith.core.grader_errors import BadResultError, GraderError
from tinsmith.core.settings import Settings
from tinsmith.system import attempt_clock

_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length|too long", re.IGNORECASE
)
_FIRST_WAIT = 0.5  # seconds
_LONGEST_WAIT = 60.0


def _http_url(given: str) -> str:
    try:
        url = httpx.URL(given)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("should be a URL that begins with http:// or https://")
    if url.userinfo:
        raise ValueError(
            "should hold no user name or password, since the config is saved with the run"
        )
    return given


Url = Annotated[str, AfterValidator(_http_url)]


class EndpointSettings(Settings):
    timeout: PositiveFloat = 60.0
    """Seconds for one request."""
    max_retries: NonNegativeInt = 4
    """After a time-out, a lost connection, or status 408, 429 or 5xx. The wait doubles from about half a second, or
    follows `Retry-After`, up to 60 s."""
    max_concurrency: PositiveInt = 32
    """Requests at once."""


class Endpoint:
    """`name` stands for it in messages, which never hold the `key`."""

    def __init__(
        self, name: str, url: str | httpx.URL, settings: EndpointSettings, key: str = ""
    ) -> None:
        self._name = name
        self._url = url
        self._settings = settings
        self._key = key
        self._slots = asyncio.Semaphore(settings.max_concurrency)
        self._tls = httpx.create_ssl_context()  # slow to make

    async def post(self, body: dict[str, Any]) -> Any:
        with attempt_clock.external():
            return await self._post_with_retries(body)

    async def _post_with_retries(self, body: dict[str, Any]) -> Any:
        timeout, tries = self._settings.timeout, self._settings.max_retries + 1
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        async with (
            self._slots,
            httpx.AsyncClient(verify=self._tls, timeout=None, headers=headers) as client,
        ):
            for attempt in range(tries):
                wait = _FIRST_WAIT * 2**attempt * random.SystemRandom().uniform(0.5, 1.0)
                try:
                    async with asyncio.timeout(timeout):
                        response = await client.post(self._url, json=body)
                except TimeoutError:
                    cause = f"gave no answer in {timeout:g} s"
                except httpx.RequestError as error:
                    cause = f"cannot be reached: {type(error).__name__}: {error}"
                else:
                    if response.is_success:
                        return self._parse(response)
                    cause = f"answered {response.status_code}: {response.text}"
                    if _is_too_long(response):  # else a reply could escape its grade by being long
                        raise self.failure(cause, BadResultError)
                    if response.status_code not in (408, 429) and not response.is_server_error:
                        break
                    if (asked := response.headers.get("Retry-After", "")).isdecimal():
                        wait = max(wait, float(asked))
                if attempt + 1 < tries:
                    await asyncio.sleep(min(wait, _LONGEST_WAIT))
        raise self.failure(cause)

    def hidden(self, text: str) -> str:
        """A server may repeat the key that it was sent, and with its slashes or quotes escaped."""
        return (
            re.sub(r"\\*".join(map(re.escape, self._key)), "<hidden>", text) if self._key else text
        )

    def failure(self, cause: str, kind: type[GraderError] = GraderError) -> GraderError:
        cause = self.hidden(cause)
        return kind(
            f"{self._name} {cause if len(cause) <= 300 else f'{cause[:200]} ... {cause[-100:]}'}"
        )

    def _parse(self, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise self.failure(f"did not answer in JSON: {response.text}") from None


def _is_too_long(response: httpx.Response) -> bool:
    """Returns whether the server refuses the request for its length. Servers share no code for a full context."""
    if response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
        return True
    return (
        response.status_code == httpx.codes.BAD_REQUEST
        and _TOO_LONG.search(response.text) is not None
    )
