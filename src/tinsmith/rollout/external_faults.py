"""Tells the errors that a reply cannot have caused from those that it may have."""

import errno
import traceback
from collections.abc import Iterator

from tinsmith.core.grader_errors import BadResultError, GraderError
from tinsmith.sandbox.base import SandboxError

# The base classes of network clients' errors, by package and name, so that none of the packages need be imported.
_NETWORK_ERRORS = {
    ("aiohttp", "ClientError"),
    ("anthropic", "APIError"),
    ("builtins", "ConnectionAbortedError"),
    ("builtins", "ConnectionRefusedError"),
    ("builtins", "ConnectionResetError"),
    ("grpc", "RpcError"),
    ("http", "HTTPException"),
    ("httpx", "HTTPError"),
    ("openai", "APIError"),
    ("requests", "RequestException"),
    ("socket", "gaierror"),
    ("urllib", "URLError"),
    ("urllib3", "HTTPError"),
}
_MACHINE_ERRNOS = {
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENETUNREACH,
    errno.EHOSTUNREACH,
}


def is_external_fault(error: BaseException, *, proxy_refused: bool = False) -> bool:
    """Returns whether the error, or one that led to it, is a fault of a service, a sandbox or this machine.

    If the recording proxy has refused the latest request, a network client's error only reports that refusal.
    """
    return any(
        _is_fault(each) or (_is_network_error(each) and not proxy_refused) for each in _chain(error)
    )


def _is_fault(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _MACHINE_ERRNOS
    return isinstance(error, GraderError | SandboxError) and not isinstance(error, BadResultError)


def _is_network_error(error: BaseException) -> bool:
    if (
        type(error) is ConnectionError
    ):  # its subclass BrokenPipeError may come from a program that the model wrote
        return True
    if type(error) is TimeoutError:  # a socket raises the same class as a grader's own time limit
        modules = [
            frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
        ]
        return bool(modules) and modules[-1] in ("socket", "ssl")
    return any(
        (kind.__module__.partition(".")[0], kind.__name__) in _NETWORK_ERRORS
        for kind in type(error).__mro__
    )


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yields each exception that the error's traceback would show."""
    pending = [error]
    seen = set()
    while pending:
        error = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        yield error
        earlier = error.__cause__ if error.__suppress_context__ else error.__context__
        if earlier is not None:
            pending.append(earlier)
        if isinstance(error, BaseExceptionGroup):
            pending.extend(error.exceptions)
