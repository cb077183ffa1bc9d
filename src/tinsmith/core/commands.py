"""A training request in the form that is journalled, and its reply."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

EncodedReply: TypeAlias = bytes | dict[str, Any]  # protobuf or JSON

# What a command does to its model, which decides how it is replayed. "load" depends on files that may not last.
Effect: TypeAlias = Literal["create", "load", "gradient", "update", "read", "save"]


@dataclass(frozen=True)
class RequestKey:
    """Names a request. A client that repeats one repeats its scope and number."""

    scope: str
    number: int | None
    nonce: str = field(
        default_factory=lambda: uuid.uuid4().hex
    )  # all that is random about the request comes from this

    @property
    def request_id(self) -> str:
        return f"{self.scope}:{self.nonce if self.number is None else self.number}"


@dataclass(frozen=True)
class Command:
    """`body` is as it arrived, and only the server knows how to read it."""

    key: RequestKey
    model_id: str
    kind: str
    effect: Effect
    body: bytes
    # What the server has already read from `body`, if anything. It is never stored, and the next reader takes it out.
    parsed: list[Any] = field(default_factory=list, compare=False, repr=False)


def failure(message: str, category: Literal["user", "server"]) -> EncodedReply:
    return {"error": message, "category": category}


def has_failed(reply: EncodedReply) -> bool:
    return isinstance(reply, dict) and "error" in reply
