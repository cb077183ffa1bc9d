"""Finds out who sent each request, before anything reads its body.

Every route needs a key or a token, unless `_is_open` says otherwise.
"""

from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tinsmith.core.errors import HttpError
from tinsmith.dashboard.static_files import asks_for_page
from tinsmith.server.auth.access import Access, Caller
from tinsmith.server.urls import HEALTH_PATH, SIGNED_LINK_PREFIXES
from tinsmith.system.addresses import reject_web_pages
from tinsmith.system.peer_accounts import reject_other_accounts

_MAKE_A_KEY = "Make a key on the server with `tinsmith keys create USER`"


class AuthMiddleware:
    """Sets `request.state.caller`, or raises an `HttpError` with the status 401 or 403."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_keyless = not self._access.keys.required
        if is_keyless:
            # Without keys, only the programs of the server's own account may use it.
            reject_web_pages(headers)
            if scope["path"] != HEALTH_PATH:
                await reject_other_accounts(scope, _MAKE_A_KEY)
        if not _is_open(scope):
            caller = self._authenticate(headers)
            if caller is None:
                raise _unauthorized_error(is_keyless=is_keyless)
            scope.setdefault("state", {})["caller"] = caller
        await self._app(scope, receive, send)

    def _authenticate(self, headers: Headers) -> Caller | None:
        api_key = headers.get("x-api-key", "")
        scheme, _, value = headers.get("authorization", "").partition(" ")
        bearer_token = value.strip() if scheme.lower() == "bearer" else ""
        return self._access.authenticate(api_key) or self._access.authenticate(bearer_token)


def _is_open(scope: Scope) -> bool:
    path = scope["path"]
    return path == HEALTH_PATH or path.startswith(SIGNED_LINK_PREFIXES) or asks_for_page(scope)


def _unauthorized_error(*, is_keyless: bool) -> HttpError:
    if is_keyless:
        wanted = "any key that starts with tml-"
    else:
        wanted = "a key from this server's operator that is not revoked"
    message = (
        f"give {wanted}: in TINKER_API_KEY for the SDK, or else as a Bearer token or in X-Api-Key"
    )
    # On this challenge, the SDK asks for a new token and tries once more.
    headers = {"WWW-Authenticate": 'Bearer error="invalid_token"'}
    return HttpError(message, 401, "invalid_api_key", headers)


async def _get_caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


# A route's parameter of this type gets the caller that the middleware found.
CurrentCaller = Annotated[Caller, Depends(_get_caller)]
