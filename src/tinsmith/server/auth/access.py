"""What the operator has decided about who may use the server, and how much."""

from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.limits import Limits
from tinsmith.server.auth.signing import Purpose, Signer
from tinsmith.store.db.records import LOCAL_USER
from tinsmith.store.keys import KeyStore


@dataclass(frozen=True)
class Caller:
    user: str
    key_id: int = 0
    key_digest: str = field(default="", repr=False)  # empty while the server has no keys


@dataclass(frozen=True)
class Access:
    keys: KeyStore
    signer: Signer
    limits: Limits = field(default_factory=Limits)
    public_url: str | None = None

    def caller(self, credential: str) -> Caller | None:
        """Whom a key or a token stands for. Until the first key is made, any `tml-` key is the local user."""
        if not credential.startswith("tml-"):
            return granted[0] if (granted := self.redeem("token", credential)) else None
        if key := self.keys.find(credential):
            return Caller(key.user, key.id, key.sha256)
        return None if self.keys.required else Caller(LOCAL_USER)

    def grant(self, purpose: Purpose, caller: Caller, seconds: int, **claims: Any) -> str:
        """A token or link, which ends when the caller's key does."""
        return self.signer.sign(purpose, {**claims, "key": caller.key_digest}, seconds)

    def redeem(self, purpose: Purpose, text: str) -> tuple[Caller, dict[str, Any]] | None:
        """Whom it was granted to, and its claims."""
        if (claims := self.signer.verify(purpose, text)) is None:
            return None
        if key := self.keys.find_by_digest(claims["key"]):
            return Caller(key.user, key.id, key.sha256), claims
        return None if self.keys.required or claims["key"] else (Caller(LOCAL_USER), claims)
