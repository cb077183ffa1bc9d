"""Runs a grader in worker processes that can be killed.

A thread would not do, because code such as SymPy's can hang while it holds the GIL. A worker runs
this module as its script. Unlike multiprocessing, that neither forks a threaded process nor imports
the user's main script again.
"""

import asyncio
import contextlib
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
from tinsmith.system.processes import process_group, python_path

_MAX_WORKERS = 4
_WARM_UP_SECONDS = 120
_MAX_GROWTH_BYTES = 2 << 30  # what a worker may add to the memory that it has after its warm-up


class WorkerPool:
    """Calls `function`, given as `module:name`, with arguments and results that JSON can hold.

    A new worker first calls it with `warm_up_args`. So neither imports nor the wait for a free
    worker count towards `timeout`, which is in seconds.
    """

    def __init__(self, function: str, timeout: float, warm_up_args: tuple[Any, ...]) -> None:
        self._function = function
        self._timeout = timeout
        self._warm_up_args = warm_up_args
        self._slots = asyncio.Semaphore(min(_MAX_WORKERS, os.cpu_count() or 1))
        self._workers: set[_GraderProcess] = set()
        self._idle: list[_GraderProcess] = []

    async def call(self, *args: Any) -> Any:
        """Returns the function's result. A worker that fails is killed, and later replaced.

        Raises `GraderTimeoutError` at the time limit, and `BadResultError` if the function raises
        or its worker dies.
        """
        async with attempt_clock.slot(self._slots):
            while self._idle and not self._idle[-1].is_alive():
                self._kill(self._idle.pop())
            is_new = not self._idle
            worker = _GraderProcess(self._function) if is_new else self._idle.pop()
            self._workers.add(worker)
            try:
                if is_new:
                    await self._warm_up(worker)
                result = await plugins.call(worker.call, args, self._timeout)
            except BaseException:  # After a cancellation too, since the worker is still busy.
                self._kill(worker)
                raise
            self._idle.append(worker)
            return result

    def close(self) -> None:
        self._idle.clear()
        for worker in list(self._workers):
            self._kill(worker)

    async def _warm_up(self, worker: "_GraderProcess") -> None:
        try:
            with attempt_clock.paused():
                await plugins.call(worker.call, self._warm_up_args, _WARM_UP_SECONDS)
        except (BadResultError, GraderTimeoutError) as error:
            # The worker has not seen the reply yet, so the reply is not to blame.
            raise GraderError(str(error)) from None

    def _kill(self, worker: "_GraderProcess") -> None:
        if worker in self._workers:
            self._workers.remove(worker)
            worker.kill()


class _GraderProcess:
    """One worker, which takes a line of JSON for each call and answers with another."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._stack = contextlib.ExitStack()
        # On Linux, a process group dies with this process, even while the worker holds the GIL.
        self._process = self._stack.enter_context(
            process_group(
                [sys.executable, "-P", "-m", __name__, function],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": python_path()},
            )
        )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, args: tuple[Any, ...], timeout: float) -> Any:
        """Blocks until the worker answers or dies."""
        requests = self._process.stdin
        replies = self._process.stdout
        assert requests is not None
        assert replies is not None
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps([args, timeout]).encode() + b"\n")
            requests.flush()
        line = replies.readline()
        if not line.endswith(b"\n"):
            status = self._process.wait()
            if status == -signal.SIGALRM:
                raise GraderTimeoutError(f"the grader took more than {timeout:g} s")
            raise BadResultError(
                f"the process of the grader {self._function} ended with status {status}"
            )
        result, error = json.loads(line)
        if error:
            raise BadResultError(f"the grader {self._function} raised {error}")
        return result

    def kill(self) -> None:
        self._stack.close()
        # Leaving the process's context closes its pipes and reaps it.
        with contextlib.suppress(BrokenPipeError), self._process:
            pass


def _serve(function: str) -> None:
    """Runs in a worker, and answers calls until its input ends."""
    # SIGALRM ends a call that takes too long. Its default action needs no GIL, as a handler would.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the grader prints must not be taken for a reply.
    for index, line in enumerate(sys.stdin):
        args, timeout = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            result = pkgutil.resolve_name(function)(*args)
            reply = json.dumps([result, None])
        except Exception as error:
            reply = json.dumps([None, f"{type(error).__name__}: {error}"])
        signal.setitimer(signal.ITIMER_REAL, 0)
        if index == 0:
            _limit_memory_growth()
        print(reply, file=replies, flush=True)


def _limit_memory_growth() -> None:
    with contextlib.suppress(OSError, ValueError):  # macOS has no such limit.
        limit = psutil.Process().memory_info().vms + _MAX_GROWTH_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


if __name__ == "__main__":
    _serve(sys.argv[1])
