"""Runs a program so that neither it nor its children outlive their use, or this process."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import psutil


@contextlib.contextmanager
def process_group(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """`options` are `Popen`'s. The whole group is killed at the end."""
    lifeline, held = os.pipe()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, held)
        stack.callback(os.close, lifeline)
        process = subprocess.Popen(command, pass_fds=[lifeline], start_new_session=True, **options)
        stack.callback(_kill, process)
        _tie(lifeline, process.pid)
        yield process


def _tie(lifeline: int, group: int) -> None:
    """The kernel kills the group when the other end of the pipe closes, as it does however this process dies."""
    if sys.platform == "linux":
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Its group has the orphans, and its tree has the children that took a group of their own."""
    children = []
    with contextlib.suppress(psutil.Error):
        children = (
            psutil.Process(process.pid).children(recursive=True)
            if process.returncode is None
            else []
        )
    with contextlib.suppress(
        ProcessLookupError, PermissionError
    ):  # macOS gives the second for a group of zombies
        os.killpg(process.pid, signal.SIGKILL)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
