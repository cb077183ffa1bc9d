"""The routes that tell a client who it is, and how other routes learn that."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request

from tinsmith.server.auth.access import Access, Caller

_ORGANIZATION = "local"
_TOKEN_SECONDS = 24 * 3600


def urn(user: str) -> str:
    return f"tml:user:{user}"


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller  # from the gate
    return caller


Calling = Annotated[Caller, Depends(_caller)]


def identity_routes(access: Access) -> APIRouter:
    router = APIRouter()

    @router.post("/auth/token")
    async def token(caller: Calling) -> Any:
        claims = {"sub": urn(caller.user), "org_id": _ORGANIZATION, "email": _email(caller)}
        return {"jwt": access.grant("token", caller, _TOKEN_SECONDS, **claims)}

    @router.get("/auth/apikey/me")
    async def describe_key(caller: Calling) -> Any:
        details = {
            "org_details": {"name": _ORGANIZATION},
            "user_details": {"email": _email(caller)},
        }
        note = "" if caller.key_id else "Any key that starts with tml- is accepted."
        return {"key_id": caller.key_id, "name": caller.user, "note": note, "details": details}

    return router


def _email(caller: Caller) -> str:
    """The SDK needs one to show."""
    return f"{caller.user}@localhost"
