"""Who may use the server and how much, and which user a key, a token or a link stands for."""

from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.limits import Limits
from tinsmith.server.auth.signing import Purpose, Signer
from tinsmith.store.db.records import LOCAL_USER
from tinsmith.store.keys import KeyStore


@dataclass(frozen=True)
class Caller:
    """The user who sent a request, and their API key, which is blank on a server with no keys."""

    user: str
    key_id: int = 0
    key_digest: str = field(default="", repr=False)


@dataclass(frozen=True)
class Grant:
    """A signed token or link that has been verified."""

    caller: Caller  # To whom it was issued.
    claims: dict[str, Any]


@dataclass(frozen=True)
class Access:
    """The operator's decisions on access: the keys, the limits and the server's public address."""

    keys: KeyStore
    signer: Signer
    limits: Limits = field(default_factory=Limits)
    public_url: str | None = None

    def authenticate(self, credential: str) -> Caller | None:
        """Returns the caller that a key or a token stands for, or None if it is not valid.

        Until the server's first key is made, any key that starts with `tml-` is the local user's.
        """
        if not credential.startswith("tml-"):
            grant = self.verify("token", credential)
            return grant.caller if grant else None
        key = self.keys.find(credential)
        if key:
            return Caller(key.user, key.id, key.sha256)
        return None if self.keys.required else Caller(LOCAL_USER)

    def issue(self, purpose: Purpose, caller: Caller, seconds: int, **claims: Any) -> str:
        """Returns a signed token that lasts for `seconds`, unless the caller's key is revoked."""
        return self.signer.sign(purpose, {**claims, "key": caller.key_digest}, seconds)

    def verify(self, purpose: Purpose, token: str) -> Grant | None:
        """Returns what `issue` put in a token, or None if the token or its key is not valid."""
        claims = self.signer.verify(purpose, token)
        if claims is None:
            return None
        key = self.keys.find_by_digest(claims["key"])
        if key:
            return Grant(Caller(key.user, key.id, key.sha256), claims)
        # A token that was issued without a key lasts only while the server has none.
        if self.keys.required or claims["key"]:
            return None
        return Grant(Caller(LOCAL_USER), claims)
