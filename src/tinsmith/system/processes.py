"""Starts child processes, and stops them together with their own children.

Only a `process_group` dies with this process. A child from `start_process` alone has to notice that
by itself, such as when its input ends.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psutil

_POLL_SECONDS = 0.01


def start_process(command: Sequence[str], **popen_options: Any) -> subprocess.Popen[Any]:
    """Starts a program as the leader of a new session, and so of a new process group.

    The program has no terminal. A Ctrl-C therefore reaches only this process, which can then stop
    its children in good order. The caller must stop the program; `process_group` does that itself.
    """
    return subprocess.Popen(command, start_new_session=True, **popen_options)


@contextlib.contextmanager
def process_group(
    command: Sequence[str], *, pass_fds: Sequence[int] = (), **popen_options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """Runs a program for the length of the block, and then kills it with all that it started.

    On Linux, the program's process group is also killed as soon as this process dies, even by
    SIGKILL. The program is not reaped: call its `wait` for that.
    """
    # Nothing is sent through this pipe. The kernel closes `parent_end` however this process dies.
    child_end, parent_end = os.pipe()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, parent_end)
        stack.callback(os.close, child_end)
        process = start_process(command, pass_fds=[child_end, *pass_fds], **popen_options)
        stack.callback(kill_tree, process)
        _kill_group_when_pipe_closes(child_end, process.pid)
        yield process


def _kill_group_when_pipe_closes(read_end: int, group_id: int) -> None:
    """Asks Linux to send SIGKILL to a process group when the pipe's write end is closed."""
    if sys.platform == "linux":
        # O_ASYNC signals the read end's owner at any event on the pipe. A negative id is a group.
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(read_end, fcntl.F_SETOWN, -group_id)
            fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def stop_tree(process: subprocess.Popen[Any], grace_seconds: float) -> None:
    """Sends SIGTERM to a process from `start_process`, and kills its tree after the grace period.

    The function reaps the process. It then waits up to `grace_seconds` more for the descendants to
    exit, since only then have they freed their memory.
    """
    # The descendants are listed first, because they cannot be found once their parent has exited.
    children = descendants(process.pid) if process.poll() is None else []
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(grace_seconds)
    kill_tree(process)
    kill_all(children)
    process.wait()
    wait_for_exit(children, grace_seconds)


def kill_tree(process: subprocess.Popen[Any]) -> None:
    """Sends SIGKILL to a process from `start_process`, to its group and to its descendants.

    Neither set covers the other. The group includes orphans, and the descendants include children
    that started a group of their own.
    """
    children = descendants(process.pid) if process.returncode is None else []
    # macOS raises PermissionError for a group that has only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    kill_all(children)


def descendants(pid: int) -> list[psutil.Process]:
    """Returns a process's children, their children and so on, or nothing if the process is gone."""
    try:
        children: list[psutil.Process] = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []
    return children


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """Sends SIGKILL to each of the processes that still exists."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def wait_for_exit(processes: Sequence[psutil.Process], timeout_seconds: float) -> None:
    """Waits until all the processes have exited or the time is up. A zombie counts as exited."""
    deadline = time.monotonic() + timeout_seconds
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def python_path() -> str:
    """Returns a PYTHONPATH with which a child Python finds the same modules as this process."""
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
