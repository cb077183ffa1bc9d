"""A command is a training request in the form that the journal stores and can replay."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

# The body of the answer to a request: serialized protobuf, or a JSON object.
EncodedReply: TypeAlias = bytes | dict[str, Any]

# What a command does to its model, which decides how it is replayed. Journals store these words.
Effect: TypeAlias = Literal[
    "create",  # Makes the model.
    "load",  # Makes or replaces it from a checkpoint, which may be gone by the time of a replay.
    "gradient",  # Adds to the pending gradient.
    "update",  # Takes an optimizer step, or publishes weights for sampling.
    "read",  # Changes nothing.
    "save",  # Writes a checkpoint, and leaves the model as it is.
]


@dataclass(frozen=True)
class RequestKey:
    """Identifies a request, so that a client's retry finds the first attempt.

    A retry has the same `scope` and `number`. The journal stores these fields by name.
    """

    scope: str  # What the client numbers its requests within, such as a model's id.
    number: int | None  # The client's sequence number, if it gave one.
    # All that is random about the request, such as a missing seed, is derived from this.
    nonce: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def request_id(self) -> str:
        """The id by which the client polls for the reply."""
        suffix = self.nonce if self.number is None else self.number
        return f"{self.scope}:{suffix}"


@dataclass(frozen=True)
class Command:
    """A request for one model. Only the server knows how to read `body`, which is as it arrived."""

    key: RequestKey
    model_id: str
    kind: str
    effect: Effect
    body: bytes
    # Holds the parsed body if the server has already parsed it, so that it is not parsed twice.
    # It is never stored, and whoever uses it pops it, to free its memory.
    parsed: list[Any] = field(default_factory=list, compare=False, repr=False)


def error_reply(message: str, category: Literal["user", "server"]) -> EncodedReply:
    """Returns the reply to a request that failed. `category` says whose fault that was."""
    return {"error": message, "category": category}


def is_error_reply(reply: EncodedReply) -> bool:
    return isinstance(reply, dict) and "error" in reply
