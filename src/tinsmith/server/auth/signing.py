"""Signed claims, which the server can hand out and later trust without having kept them."""

import base64
import hmac
import json
import time
import uuid
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Purpose: TypeAlias = Literal["token", "download", "upload"]


def _encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


_HEADER = _encoded(b'{"alg":"HS256","typ":"JWT"}')


class Signer:
    """Claims take the form of a JWT, because the SDK reads its token as one. Each purpose has its own secret."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def sign(self, purpose: Purpose, claims: Mapping[str, Any], seconds: int) -> str:
        now = int(time.time())
        payload = json.dumps({**claims, "iat": now, "exp": now + seconds}, separators=(",", ":"))
        message = f"{_HEADER}.{_encoded(payload.encode())}"
        return f"{message}.{_encoded(self._mac(purpose, message))}"

    def verify(self, purpose: Purpose, text: str) -> dict[str, Any] | None:
        """The claims, unless they are forged, are for another purpose or have expired."""
        message, _, signature = text.rpartition(".")
        if not (
            text.isascii() and hmac.compare_digest(signature, _encoded(self._mac(purpose, message)))
        ):
            return None
        claims: dict[str, Any] = json.loads(
            base64.urlsafe_b64decode(message.partition(".")[2] + "==")
        )
        return claims if time.time() < claims["exp"] else None

    def id_for(self, user: str, idempotency_key: str) -> str:
        """An id that nobody can guess. A user's repeat gets the same one, and no other user does."""
        if not idempotency_key:
            return str(uuid.uuid4())
        return str(uuid.UUID(bytes=self._mac("id", f"{user}:{idempotency_key}")[:16], version=4))

    def _mac(self, purpose: str, message: str) -> bytes:
        return hmac.digest(
            hmac.digest(self._secret, purpose.encode(), "sha256"), message.encode(), "sha256"
        )
