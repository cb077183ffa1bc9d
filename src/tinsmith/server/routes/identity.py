"""The routes that tell a client who it is, and give it a token for its key."""

from typing import Any

from fastapi import APIRouter

from tinsmith.server.auth.access import Caller
from tinsmith.server.codecs.records import user_urn
from tinsmith.server.middleware.auth import CurrentCaller
from tinsmith.server.state import ServerState

_ORGANIZATION = "local"
_TOKEN_SECONDS = 24 * 3600


def identity_routes(state: ServerState) -> APIRouter:
    """Returns the routes under `/auth`."""
    router = APIRouter()

    @router.post("/auth/token")
    async def issue_token(caller: CurrentCaller) -> Any:
        # The SDK's `whoami` reads these claims.
        claims = {"sub": user_urn(caller.user), "org_id": _ORGANIZATION, "email": _email(caller)}
        return {"jwt": state.access.issue("token", caller, _TOKEN_SECONDS, **claims)}

    @router.get("/auth/apikey/me")
    async def describe_key(caller: CurrentCaller) -> Any:
        details = {
            "org_details": {"name": _ORGANIZATION},
            "user_details": {"email": _email(caller)},
        }
        note = "" if caller.key_id else "Any key that starts with tml- is accepted."
        return {"key_id": caller.key_id, "name": caller.user, "note": note, "details": details}

    return router


def _email(caller: Caller) -> str:
    """Makes up an email address, because the SDK needs one to show."""
    return f"{caller.user}@localhost"
