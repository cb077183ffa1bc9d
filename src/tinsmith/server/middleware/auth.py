"""Finds out who sent each request, before anything reads it. A route is closed unless it is listed here as open."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tinsmith.core.errors import HttpError
from tinsmith.dashboard.static_files import asks_for_page
from tinsmith.server.auth.access import Access, Caller
from tinsmith.server.errors import TINKER_PREFIX
from tinsmith.system.addresses import reject_web_pages
from tinsmith.system.peer_accounts import reject_other_accounts

LINKS = (
    f"{TINKER_PREFIX}/downloads/",
    f"{TINKER_PREFIX}/uploads/",
)  # their routes check a signature
_HEALTH = f"{TINKER_PREFIX}/healthz"
_MAKE_A_KEY = "Make a key on the server with `tinsmith keys create USER`"


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, keyless = Headers(scope=scope), not self._access.keys.required
        if keyless:
            reject_web_pages(headers)
            if scope["path"] != _HEALTH:
                await reject_other_accounts(scope, _MAKE_A_KEY)
        if not (
            scope["path"] == _HEALTH or scope["path"].startswith(LINKS) or asks_for_page(scope)
        ):
            scope.setdefault("state", {})["caller"] = self._caller(headers, keyless=keyless)
        await self._app(scope, receive, send)

    def _caller(self, headers: Headers, *, keyless: bool) -> Caller:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for credential in (
            headers.get("x-api-key", ""),
            bearer.strip() if scheme.lower() == "bearer" else "",
        ):
            if caller := self._access.caller(credential):
                return caller
        wanted = (
            "any key that starts with tml-"
            if keyless
            else ("a key from this server's operator that is not revoked")
        )
        message = (
            f"give {wanted}: in TINKER_API_KEY for the SDK, "
            "or else as a Bearer token or in X-Api-Key"
        )
        # On this challenge the SDK asks for a new token and tries once more.
        raise HttpError(
            message, 401, "invalid_api_key", {"WWW-Authenticate": 'Bearer error="invalid_token"'}
        )
