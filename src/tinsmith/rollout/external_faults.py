"""Tells the errors that a model's reply cannot have caused from those that it may have."""

import errno
import traceback
from collections.abc import Iterator

from tinsmith.core.grader_errors import BadResultError, GraderError
from tinsmith.sandbox.base import SandboxError

# The base classes of network clients' errors. They are listed by package and name, so that none of
# the packages has to be imported.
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
# These say that the machine is out of disk or file descriptors, or has no network.
_MACHINE_ERRNOS = {
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENETUNREACH,
    errno.EHOSTUNREACH,
}


def is_external_fault(error: BaseException, *, proxy_refused: bool = False) -> bool:
    """Returns whether an error, or one that led to it, lies with a service, sandbox or machine.

    If the recording proxy has rejected the latest request, a network client's error only reports
    that, and so is not external.
    """
    for exception in _exception_chain(error):
        if _is_infrastructure_error(exception):
            return True
        if not proxy_refused and _is_network_error(exception):
            return True
    return False


def _is_infrastructure_error(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _MACHINE_ERRNOS
    return isinstance(error, GraderError | SandboxError) and not isinstance(error, BadResultError)


def _is_network_error(error: BaseException) -> bool:
    # The type must match exactly, because the subclass `BrokenPipeError` may come from a program
    # that the model wrote.
    if type(error) is ConnectionError:
        return True
    # A socket raises the same class as a grader's own time limit, so the traceback must tell.
    if type(error) is TimeoutError:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return bool(frames) and frames[-1].f_globals.get("__name__") in ("socket", "ssl")
    for base in type(error).__mro__:
        package = base.__module__.partition(".")[0]
        if (package, base.__name__) in _NETWORK_ERRORS:
            return True
    return False


def _exception_chain(error: BaseException) -> Iterator[BaseException]:
    """Yields each exception that the error's traceback would show."""
    pending = [error]
    seen_ids = set()
    while pending:
        exception = pending.pop()
        if id(exception) in seen_ids:
            continue
        seen_ids.add(id(exception))
        yield exception
        earlier = exception.__cause__ if exception.__suppress_context__ else exception.__context__
        if earlier is not None:
            pending.append(earlier)
        if isinstance(exception, BaseExceptionGroup):
            pending.extend(exception.exceptions)
