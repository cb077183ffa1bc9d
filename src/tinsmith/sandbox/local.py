"""Runs commands on this machine, each under a supervisor process that enforces the limits."""

import asyncio
import contextlib
import functools
import inspect
import json
import marshal
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tinsmith.core.grader_errors import BadResultError
from tinsmith.sandbox import interpreter_script, supervisor_script
from tinsmith.sandbox.base import Interpreter, Ran, SandboxError, SandboxLimits
from tinsmith.system import attempt_clock

SUPERVISOR_PATH = supervisor_script.__file__
GRACE_SECONDS = 60  # A supervisor that takes longer to start or to stop counts as broken.


class LaunchSpec(NamedTuple):
    """How to start the supervisor of one command."""

    command: Sequence[str]  # starts the supervisor
    folder: str  # the working folder, as the supervisor sees it
    isolated: bool = False  # whether the supervisor is the first process of a PID namespace
    user_id: int | None = None  # the user that a supervisor started by root becomes


class _Report(NamedTuple):
    """What a supervisor sends back for one input."""

    # An exit code, the limit that was exceeded, or None if the command waits for more input.
    outcome: int | Literal["time", "memory", "output", "disk"] | None
    stdout: bytes
    stderr: bytes


class SandboxBrokenError(SandboxError, BadResultError):
    """The sandbox failed while a command ran, so the command may be why."""


class LocalSandbox:
    """The "unsafe" sandbox: a command keeps to its limits, but may do whatever the user can.

    A subclass adds isolation by overriding `_prepare_launch`.
    """

    def __init__(self, limits: SandboxLimits) -> None:
        self.limits = limits
        self._slots_by_loop: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def run(
        self, command: Sequence[str], *, folder: Path | None = None, stdin: str = "", timeout: float
    ) -> Ran:
        """Runs a command, as `Sandbox.run` describes. Its time starts once it has a slot."""
        async with (
            attempt_clock.slot(self._slots()),
            self._open_supervisor(command, folder, persistent=False) as supervisor,
        ):
            return await supervisor.run(stdin, timeout)

    def interpreter(self, folder: Path) -> Interpreter:
        """Returns an interpreter, whose process starts with its first call."""
        command = ["python", "-u", "-P", "-c", inspect.getsource(interpreter_script)]
        open_supervisor = functools.partial(self._open_supervisor, command, folder, persistent=True)
        return _LocalInterpreter(open_supervisor, self._slots)

    @contextlib.asynccontextmanager
    async def _prepare_launch(self, folder: Path | None) -> AsyncIterator[LaunchSpec]:
        """Yields how to start a supervisor in `folder`, or else in a temporary folder."""
        command = [sys.executable, "-I", "-S", SUPERVISOR_PATH]
        with contextlib.nullcontext(folder) if folder else tempfile.TemporaryDirectory() as working:
            yield LaunchSpec(command, os.path.abspath(working))

    def _slots(self) -> asyncio.Semaphore:
        """Returns the semaphore that limits concurrent commands. Each event loop needs its own."""
        loop = asyncio.get_running_loop()
        if loop not in self._slots_by_loop:
            self._slots_by_loop = {
                other: slots
                for other, slots in self._slots_by_loop.items()
                if not other.is_closed()
            }
            self._slots_by_loop[loop] = asyncio.Semaphore(self.limits.concurrency or _num_cores())
        return self._slots_by_loop[loop]

    @contextlib.asynccontextmanager
    async def _open_supervisor(
        self, command: Sequence[str], folder: Path | None, *, persistent: bool
    ) -> AsyncIterator["_Supervisor"]:
        """Starts a supervisor and sends it its job. The command starts with the first input."""
        # The system may call this Python `python3`, or may have another under the name `python`.
        program = sys.executable if command[0] == "python" else command[0]
        async with self._prepare_launch(folder) as launch:
            job = {
                "command": [program, *command[1:]],
                "environment": _command_environment(home=launch.folder),
                "persistent": persistent,
                "folder": launch.folder,
                "isolated": launch.isolated,
                "user_id": launch.user_id,
                **self.limits.model_dump(),
            }
            supervisor = _Supervisor(await _start_supervisor(launch.command))
            try:
                supervisor.send(job)
                yield supervisor
            finally:
                await supervisor.stop()


class _LocalInterpreter:
    """An interpreter that is frozen between calls, and so needs a slot only during one."""

    def __init__(
        self,
        open_supervisor: Callable[[], contextlib.AbstractAsyncContextManager["_Supervisor"]],
        get_slots: Callable[[], asyncio.Semaphore],
    ) -> None:
        self._open_supervisor = open_supervisor
        self._get_slots = get_slots
        self._stack = contextlib.AsyncExitStack()
        self._supervisor: _Supervisor | None = None

    async def run(self, code: str, *, timeout: float) -> Ran:
        async with attempt_clock.slot(self._get_slots()):
            if self._supervisor is None:
                self._supervisor = await self._stack.enter_async_context(self._open_supervisor())
            is_alive = False  # After an error or a cancellation, the interpreter is closed too.
            try:
                result = await self._supervisor.run(json.dumps(code) + "\n", timeout)
                is_alive = result.exit_code is None and not result.exceeded
            finally:
                if not is_alive:
                    await self.close()
            return result

    async def close(self) -> None:
        self._supervisor = None
        await self._stack.aclose()


class _Supervisor:
    """The trainer's end of the pipes to one process of `supervisor_script`."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr  # noqa: PT018
        self._process = process
        self._stdin = process.stdin
        self._stdout = process.stdout
        self._stderr = process.stderr

    def send(self, message: Any) -> None:
        self._stdin.write(supervisor_script.encode_frame(message))

    async def run(self, stdin: str, timeout: float) -> Ran:
        """Gives the command one input, and returns its result.

        If the command has ended, so has every process that it started.
        """
        max_wait = timeout * supervisor_script.MAX_WALL_TIME_FACTOR + GRACE_SECONDS
        self.send((stdin.encode(errors="replace"), timeout))
        try:
            async with asyncio.timeout(max_wait):
                report = await self._read_report()
        except TimeoutError:
            self._process.kill()
            own_stderr = b""
            with contextlib.suppress(TimeoutError):
                own_stderr = await asyncio.wait_for(self._stderr.read(4096), 1)
            cause = f"the sandbox gave no answer in {max_wait:g} s"
            raise _supervisor_error(cause, own_stderr) from None
        stdout = report.stdout.decode(errors="replace")
        stderr = report.stderr.decode(errors="replace")
        if isinstance(report.outcome, int):
            return Ran(report.outcome, stdout, stderr)
        return Ran(None, stdout, stderr, exceeded=report.outcome)

    async def _read_report(self) -> _Report:
        """Reads the next report. After the last one, it also waits for the supervisor's exit."""
        report = None
        with contextlib.suppress(asyncio.IncompleteReadError):
            header = await self._stdout.readexactly(supervisor_script.HEADER_BYTES)
            body = await self._stdout.readexactly(int.from_bytes(header))
            report = _Report(*marshal.loads(body))
        if report is not None and report.outcome is None:
            return report
        own_stderr = await self._stderr.read()
        exit_code = await self._process.wait()
        if exit_code or report is None:
            message = own_stderr.replace(supervisor_script.STARTED, b"")
            cause = message.decode(errors="replace").strip()[-500:]
            raise _supervisor_error(cause or f"exit code {exit_code}", own_stderr)
        return report

    async def stop(self) -> None:
        """Asks the supervisor to exit. Unlike a kill, that waits for the command's processes."""
        try:
            if self._process.returncode is None:
                await asyncio.wait_for(self._process.communicate(b"stop"), GRACE_SECONDS)
        except TimeoutError:
            self._process.kill()
        finally:
            self._stdin.close()


def _supervisor_error(cause: str, supervisor_stderr: bytes) -> SandboxError:
    """Returns the error for a failed supervisor, by whether its command had started."""
    if supervisor_script.STARTED in supervisor_stderr:
        return SandboxBrokenError(cause)
    return SandboxError(cause)


def _num_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _command_environment(home: str) -> dict[str, str]:
    """Returns all the environment variables that a command gets."""
    return {
        "PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin",
        "HOME": home,
        "USER": "nobody",
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",  # The order of a set must not decide a reward.
        "OMP_NUM_THREADS": "1",  # NumPy would start a thread a core, each counted as a process.
    }


async def _start_supervisor(command: Sequence[str]) -> asyncio.subprocess.Process:
    # Some builds of Python start only with this variable. The command does not inherit it.
    environment = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    pipe = asyncio.subprocess.PIPE
    try:
        # In a new session it has no terminal to type into, and Ctrl-C reaches only the trainer.
        return await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
        )
    except OSError as error:
        raise SandboxError(f"cannot start {command[0]}: {error}") from error
