"""Signs claims as JWTs, which the server can hand out and later trust without having kept them.

They are JWTs because the SDK reads the claims in its token. The secret is kept in the data folder,
so tokens, links and ids outlast a restart. The way that signing keys and ids are derived from it
must therefore not change.
"""

import hmac
import time
import uuid
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import jwt

Purpose: TypeAlias = Literal["token", "download", "upload"]

_ALGORITHM = "HS256"


class Signer:
    """Signs with a separate key for each purpose, so that no token can serve for another."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def sign(self, purpose: Purpose, claims: Mapping[str, Any], seconds: int) -> str:
        """Returns a JWT of the claims, which expires after `seconds`."""
        now = int(time.time())
        payload = {**claims, "iat": now, "exp": now + seconds}
        return jwt.encode(payload, self._jwt_key(purpose), _ALGORITHM)

    def verify(self, purpose: Purpose, token: str) -> dict[str, Any] | None:
        """Returns a token's claims, or None if it is forged, expired or for another purpose."""
        if not token.isascii():  # PyJWT would fail to encode a lone surrogate.
            return None
        try:
            # The time of issue is not checked, so that setting the clock back locks nobody out.
            return jwt.decode(
                token,
                self._jwt_key(purpose),
                algorithms=[_ALGORITHM],
                options={"require": ["exp"], "verify_iat": False},
            )
        except jwt.InvalidTokenError:
            return None

    def id_for(self, user: str, idempotency_key: str) -> str:
        """Returns an id that nobody can guess. A retry by the same user gets the same id."""
        if not idempotency_key:
            return str(uuid.uuid4())
        message = f"{user}:{idempotency_key}".encode()
        digest = hmac.digest(self._secret_for("id"), message, "sha256")
        return str(uuid.UUID(bytes=digest[:16], version=4))

    def _jwt_key(self, purpose: Purpose) -> jwt.Key:
        return jwt.Key.from_secret(self._secret_for(purpose), _ALGORITHM)

    def _secret_for(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, purpose.encode(), "sha256")
