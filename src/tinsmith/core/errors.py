"""The errors that callers are meant to see. Any other exception is a fault of ours."""

import contextlib
import difflib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

_MAX_UNKNOWN_NAMES = 10


class UserError(Exception):
    """The request cannot be carried out as given. The message says what is wrong and where."""


class SeveralErrors(UserError):
    """Problems that were found together. Each of `messages` stands by itself."""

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
    """The device has no memory for another tenant now, though it may when others have left."""

    def __init__(self, message: str, shortfall: float = 0) -> None:
        super().__init__(message)
        self.shortfall = shortfall  # bytes


class HttpError(UserError):
    """It has an HTTP status of its own. `code` is for OpenAI's clients, some of which act on it."""

    def __init__(
        self, message: str, status: int, code: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


@contextlib.contextmanager
def prefixed(place: object) -> Iterator[None]:
    """Puts the place in front of any `UserError`."""
    try:
        yield
    except SeveralErrors as error:
        raise SeveralErrors([f"{place}: {message}" for message in error.messages]) from error
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def refuse_newer(what: object, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(
            f"{what} has format version {version}, and this release reads up to {newest}"
        )


def refuse_unknown(
    what: str, given: Iterable[str], known: Collection[str], remedy: str = ""
) -> None:
    """Raises for the names in `given` that are not `known`, and suggests the nearest one that is for each."""
    unknown = itertools.islice((name for name in given if name not in known), _MAX_UNKNOWN_NAMES)
    messages = [
        describe_unknown(what, name, known) + (f". {remedy}" if remedy else "") for name in unknown
    ]
    if len(messages) == 1:
        raise UserError(messages[0])
    if messages:
        raise SeveralErrors(messages)


def describe_unknown(what: str, name: str, known: Collection[str]) -> str:
    nearest = nearest_name(name, known)
    suggestion = f" Did you mean {nearest!r}?" if nearest else ""
    return f"unknown {what} {name[:80]!r}.{suggestion} Known: {', '.join(sorted(known)) or 'none'}"


def nearest_name(name: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, known, n=1)), None)
