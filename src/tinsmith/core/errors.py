"""The errors that callers are meant to see, and translations of other errors into them.

Any exception that is not a `UserError` is a bug in Tinsmith.
"""

import contextlib
import difflib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

_MAX_UNKNOWN_NAMES = 10


class UserError(Exception):
    """The request cannot be carried out as given. The message says what is wrong and where."""


class MultipleErrors(UserError):
    """Several errors that were found together. Each of `messages` makes sense by itself."""

    def __init__(self, messages: Sequence[str]) -> None:
        super().__init__(messages)
        self.messages = messages

    def __str__(self) -> str:
        if len(self.messages) == 1:
            return self.messages[0]
        return "\n  - ".join([f"there are {len(self.messages)} problems:", *self.messages])


class NotFoundError(UserError):
    """The request names a session, model, sampler or checkpoint that does not exist."""


class MemoryBudgetError(UserError):
    """The device has no memory for another model now, though it may once others are offloaded."""

    def __init__(self, message: str, shortfall: float = 0) -> None:
        super().__init__(message)
        self.shortfall = shortfall  # The number of bytes that are missing.


class HttpError(UserError):
    """An error that carries its own HTTP status, and a `code` that some OpenAI clients act on."""

    def __init__(
        self, message: str, status: int, code: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers


@contextlib.contextmanager
def error_prefix(prefix: object) -> Iterator[None]:
    """Puts `prefix` and a colon before the message of any `UserError` that the block raises."""
    try:
        yield
    except MultipleErrors as error:
        raise MultipleErrors([f"{prefix}: {message}" for message in error.messages]) from error
    except UserError as error:
        raise UserError(f"{prefix}: {error}") from error


@contextlib.contextmanager
def translate_os_errors(
    failure: str,
    error_type: Callable[[str], Exception] = UserError,
    *,
    remedy: str = "",
    hide_paths: bool = False,
) -> Iterator[None]:
    """Turns an `OSError` in the block into an `error_type` that says `<failure>: <reason>`.

    `failure` says what could not be done, as in "cannot write to /runs/a". The reason is the
    system's, as in "No space left on device", and `remedy` follows it as a further sentence.
    Some libraries raise an `OSError` with only a text of their own, which may name a path. With
    `hide_paths`, which is for messages to a server's clients, that text is left out.
    """
    try:
        yield
    except OSError as error:
        fallback = type(error).__name__ if hide_paths else str(error)
        message = f"{failure}: {error.strerror or fallback}"
        raise error_type(f"{message}. {remedy}" if remedy else message) from error


class _ValidationFailure(Protocol):
    """Pydantic's `ValidationError`, or FastAPI's `RequestValidationError`."""

    def errors(self) -> Sequence[Any]: ...


@dataclass(frozen=True)
class InvalidField:
    """One error from pydantic. As a string, it is `<dotted path>: <message>`."""

    location: tuple[str | int, ...]  # The keys and list indices that lead to the field.
    message: str
    kind: str  # Pydantic's error type, such as "missing" or "extra_forbidden".
    value: Any  # The input that was rejected.
    cause: Exception | None  # The `ValueError` that a validator raised, if one did.

    @property
    def path(self) -> str:
        """The location with dots between its parts. It is empty for an error of the whole input."""
        return ".".join(str(part) for part in self.location)

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


def invalid_fields(
    failure: _ValidationFailure, *, unknown_key_message: str | None = None
) -> list[InvalidField]:
    """Translates a `ValidationError` into its errors, of which there is at least one.

    A validator's message is kept as it was written, without pydantic's prefix.
    `unknown_key_message` replaces pydantic's message for a key that the model does not have.
    """
    fields = []
    for error in failure.errors():
        kind = error["type"]
        message = error["msg"]
        cause = None
        if kind == "value_error":
            message = message.removeprefix("Value error, ")
            cause = error.get("ctx", {}).get("error")
        elif kind == "extra_forbidden" and unknown_key_message:
            message = unknown_key_message
        fields.append(InvalidField(tuple(error["loc"]), message, kind, error.get("input"), cause))
    return fields


def check_format_version(what: object, version: int, newest: int) -> None:
    """Raises `UserError` if stored data has a later format version than this release can read."""
    if version > newest:
        raise UserError(
            f"{what} has format version {version}, and this release reads up to {newest}"
        )


def reject_unknown(
    what: str, names: Iterable[str], known: Collection[str], remedy: str = ""
) -> None:
    """Raises `UserError` for the names that are not `known`, with a suggestion for each."""
    unknown = (name for name in names if name not in known)
    suffix = f". {remedy}" if remedy else ""
    messages = [
        describe_unknown(what, name, known) + suffix
        for name in itertools.islice(unknown, _MAX_UNKNOWN_NAMES)
    ]
    if len(messages) == 1:
        raise UserError(messages[0])
    if messages:
        raise MultipleErrors(messages)


def describe_unknown(what: str, name: str, known: Collection[str]) -> str:
    """Returns a message that rejects `name`, suggests the nearest known name and lists them all."""
    nearest = nearest_name(name, known)
    suggestion = f" Did you mean {nearest!r}?" if nearest else ""
    listing = ", ".join(sorted(known)) or "none"
    return f"unknown {what} {name[:80]!r}.{suggestion} Known: {listing}"


def nearest_name(name: str, known: Collection[str]) -> str | None:
    """Returns the known name that is spelled most like `name`, or None if none is close."""
    matches = difflib.get_close_matches(name, known, n=1)
    return matches[0] if matches else None
