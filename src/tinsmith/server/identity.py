"""Who a client is. The server listens on loopback and has one user, whom any `tml-` key stands for."""

import base64
import json
import time
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException

USER = "tml:user:local"
_ORGANIZATION = "local"
_EMAIL = "local@localhost"
_TOKEN_SECONDS = 24 * 3600


def _encoded(part: dict[str, object]) -> str:
    return base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=")


# A token is not signed, because it grants nothing that a made-up key does not. So it also outlives a restart.
_TOKEN_PREFIX = _encoded({"alg": "none", "typ": "JWT"}) + "."


def accepts(credential: str) -> bool:
    return credential.startswith(("tml-", _TOKEN_PREFIX))


async def check_key(x_api_key: Annotated[str, Header()] = "") -> None:
    if not accepts(x_api_key):
        raise HTTPException(401, "set TINKER_API_KEY to any value that starts with tml-")


def identity_routes() -> APIRouter:
    router = APIRouter()

    @router.post("/auth/token")
    async def token() -> Any:
        now = int(time.time())
        claims = {"sub": USER, "org_id": _ORGANIZATION, "email": _EMAIL, "iat": now, "exp": now + _TOKEN_SECONDS}
        return {"jwt": f"{_TOKEN_PREFIX}{_encoded(claims)}."}

    @router.get("/auth/apikey/me")
    async def describe_key() -> Any:
        details = {"org_details": {"name": _ORGANIZATION}, "user_details": {"email": _EMAIL}}
        return {"key_id": 0, "name": "local", "note": "Any key that starts with tml- is accepted.", "details": details}

    return router
