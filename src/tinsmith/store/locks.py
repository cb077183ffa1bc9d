"""Keeps a second server or run away from a local folder or file."""

import contextlib
from pathlib import Path

import filelock

from tinsmith.core.errors import UserError


def owning(
    lock: Path, what: Path, role: str, flag: str, rival: str = "server"
) -> contextlib.AbstractContextManager[object]:
    """The system frees the lock when the process ends, however it ends."""
    try:
        lock.parent.mkdir(0o700, parents=True, exist_ok=True)
        return filelock.FileLock(lock, timeout=0, thread_local=False).acquire()
    except filelock.Timeout:
        raise UserError(f"another {rival} is using {what}. Give this one its own {flag}") from None
    except OSError as error:
        raise UserError(f"cannot use {what} as {role}: {error.strerror}") from error
