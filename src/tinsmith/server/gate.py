"""Finds out who sent each request, before anything reads it. A route is closed unless it is listed here as open."""

import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tinsmith.core.addresses import is_loopback
from tinsmith.core.errors import Refusal
from tinsmith.server.access import Access, Caller
from tinsmith.server.refusals import TINKER_PREFIX

LINKS = (f"{TINKER_PREFIX}/downloads/", f"{TINKER_PREFIX}/uploads/")  # their routes check a signature
_HEALTH = f"{TINKER_PREFIX}/healthz"
_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?")


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, keyless = Headers(scope=scope), not self._access.keys.required
        if keyless:
            _refuse_web_pages(headers)
        if scope["path"] != _HEALTH and not scope["path"].startswith(LINKS):
            scope.setdefault("state", {})["caller"] = self._caller(headers, keyless=keyless)
        await self._app(scope, receive, send)

    def _caller(self, headers: Headers, *, keyless: bool) -> Caller:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for credential in (headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""):
            if caller := self._access.caller(credential):
                return caller
        wanted = "any key that starts with tml-" if keyless else "a key from this server's operator that is not revoked"
        message = f"give {wanted}: in TINKER_API_KEY for the SDK, or else as a Bearer token or in X-Api-Key"
        # On this challenge the SDK asks for a new token and tries once more.
        raise Refusal(message, 401, "invalid_api_key", {"WWW-Authenticate": 'Bearer error="invalid_token"'})


def _refuse_web_pages(headers: Headers) -> None:
    """A page can make a browser call loopback, but then Origin names the page, or Host a name of the page's own."""
    host = headers.get("host", "").lower()
    if not ((match := _HOST.fullmatch(host)) and is_loopback(match[1] or match[2] or "")):
        raise Refusal("this server has no keys, so Host must be localhost or a loopback address", 403, "foreign_host")
    if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
        raise Refusal("this server has no keys, so it refuses requests from another Origin", 403, "foreign_origin")
