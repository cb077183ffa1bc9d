"""Runs a grader in processes that can be killed, for code such as sympy's, which can hang while it holds the GIL."""

import asyncio
import contextlib
import fcntl
import json
import os
import pkgutil
import resource
import signal
import subprocess
import sys
from typing import Any

import psutil

from tinsmith.core.grader_errors import BadResultError, GraderError, GraderTimeoutError
from tinsmith.system import attempt_clock, plugins

_START_SECONDS = 120
_MEMORY = 2 << 30  # bytes that a worker may add to what it has once it is warm


class WorkerPool:
    """Calls `function`, given as `module:name`, with arguments and results that JSON can hold.

    A new worker first calls it with `warm_up`, so that neither imports nor waiting for a turn count towards `timeout`.
    """

    def __init__(self, function: str, timeout: float, warm_up: tuple[Any, ...]) -> None:
        self._function = function
        self._timeout = timeout
        self._warm_up = warm_up
        self._slots = asyncio.Semaphore(min(4, os.cpu_count() or 1))
        self._idle: list[_Worker] = []
        self._all: set[_Worker] = set()

    async def call(self, *args: Any) -> Any:
        async with attempt_clock.slot(self._slots):
            while self._idle and self._idle[-1].process.poll() is not None:
                self._end(self._idle.pop())
            cold = not self._idle
            worker = _Worker(self._function) if cold else self._idle.pop()
            self._all.add(worker)
            try:
                if cold:
                    await self._warm(worker)
                result = await plugins.call(worker.ask, args, self._timeout)
            except BaseException:  # also when cancelled, since the worker is still at it
                self._end(worker)
                raise
            self._idle.append(worker)
            return result

    async def _warm(self, worker: "_Worker") -> None:
        """A worker that will not start has not seen the reply, so its fault is a plain `GraderError`."""
        try:
            with attempt_clock.paused():
                await plugins.call(worker.ask, self._warm_up, _START_SECONDS)
        except (BadResultError, GraderTimeoutError) as error:
            raise GraderError(str(error)) from None

    def close(self) -> None:
        self._idle.clear()
        for worker in list(self._all):
            self._end(worker)

    def _end(self, worker: "_Worker") -> None:
        if worker in self._all:
            self._all.remove(worker)
            worker.end()


class _Worker:
    def __init__(self, function: str) -> None:
        self._function = function
        lifeline, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        # Unlike multiprocessing, this does not import the user's main script again.
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, function, str(lifeline)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[lifeline],
                start_new_session=True,  # Ctrl-C is for the run to handle
            )
        finally:
            os.close(lifeline)

    def ask(self, args: tuple[Any, ...], timeout: float) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None
        assert replies is not None
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps([args, timeout]).encode() + b"\n")
            requests.flush()
        if not (line := replies.readline()).endswith(b"\n"):
            status = self.process.wait()
            if status == -signal.SIGALRM:
                raise GraderTimeoutError(f"the grader took more than {timeout:g} s")
            raise BadResultError(
                f"the process of the grader {self._function} ended with status {status}"
            )
        result, error = json.loads(line)
        if error:
            raise BadResultError(f"the grader {self._function} raised {error}")
        return result

    def end(self) -> None:
        self.process.kill()
        with (
            contextlib.suppress(BrokenPipeError),
            self._lifeline,
            self.process,
        ):  # closes the pipes, and reaps it
            pass


def _serve(function: str, lifeline: int) -> None:
    # A signal's default action needs no GIL. SIGALRM ends a call that takes too long. On Linux, SIGIO ends the worker
    # as soon as its parent dies, which closes the lifeline.
    for number in (signal.SIGALRM, signal.SIGIO):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the grader prints is not a reply
    for count, line in enumerate(sys.stdin):
        args, timeout = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            reply = json.dumps([pkgutil.resolve_name(function)(*args), None])
        except Exception as error:
            reply = json.dumps([None, f"{type(error).__name__}: {error}"])
        signal.setitimer(signal.ITIMER_REAL, 0)
        if count == 0:
            with contextlib.suppress(OSError, ValueError):  # macOS has no such limit
                resource.setrlimit(
                    resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY,) * 2
                )
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
