"""Runs commands on this machine under the supervisor, a few at a time."""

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
from typing import Any, NamedTuple

from tinsmith.core.grader_errors import BadResultError
from tinsmith.sandbox import interpreter_script, supervisor_script
from tinsmith.sandbox.base import Interpreter, Ran, SandboxError, SandboxLimits
from tinsmith.system import attempt_clock

SUPERVISOR = supervisor_script.__file__
GRACE = 60  # seconds for a supervisor to start or to stop, after which it counts as broken


class Launch(NamedTuple):
    """The command that starts a supervisor, and the working folder as that sees it."""

    launcher: Sequence[str]
    folder: str
    isolated: bool = False
    user: int | None = None


class SandboxBrokenError(SandboxError, BadResultError):
    """The sandbox failed while a command ran, so the command may be why."""


class LocalSandbox:
    """Keeps a command to its limits, but lets it do whatever the user can."""

    def __init__(self, limits: SandboxLimits) -> None:
        self.limits = limits
        self._turns: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def run(
        self, command: Sequence[str], *, folder: Path | None = None, stdin: str = "", timeout: float
    ) -> Ran:
        async with (
            attempt_clock.slot(self._turn()),
            self._supervised(command, folder, lasting=False) as supervisor,
        ):
            return await supervisor.ask(stdin, timeout)

    def interpreter(self, folder: Path) -> Interpreter:
        command = ["python", "-u", "-P", "-c", inspect.getsource(interpreter_script)]
        return _Interpreter(
            functools.partial(self._supervised, command, folder, lasting=True), self._turn
        )

    @contextlib.asynccontextmanager
    async def _launch(self, folder: Path | None) -> AsyncIterator[Launch]:
        with contextlib.nullcontext(folder) if folder else tempfile.TemporaryDirectory() as working:
            yield Launch([sys.executable, "-I", "-S", SUPERVISOR], os.path.abspath(working))

    def _turn(self) -> asyncio.Semaphore:
        """A command's time starts with its turn. A semaphore serves one event loop."""
        if (loop := asyncio.get_running_loop()) not in self._turns:
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            self._turns = {old: turns for old, turns in self._turns.items() if not old.is_closed()}
            self._turns[loop] = asyncio.Semaphore(self.limits.concurrency or cores)
        return self._turns[loop]

    @contextlib.asynccontextmanager
    async def _supervised(
        self, command: Sequence[str], folder: Path | None, *, lasting: bool
    ) -> AsyncIterator["_Supervisor"]:
        async with self._launch(folder) as launch:
            environment = {
                "PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin",
                "HOME": launch.folder,
                "USER": "nobody",
                "LANG": "C.UTF-8",
                "PYTHONHASHSEED": "0",  # so that the order of a set does not decide a reward
                "OMP_NUM_THREADS": "1",  # NumPy would start a thread a core, each counted as a process
            }
            command = [
                sys.executable if command[0] == "python" else command[0],
                *command[1:],
            ]  # it may be `python3`
            job = {
                "command": command,
                "environment": environment,
                "lasting": lasting,
                **self.limits.model_dump(),
            }
            job |= {"folder": launch.folder, "isolated": launch.isolated, "user": launch.user}
            supervisor = _Supervisor(await _start(launch.launcher))
            try:
                supervisor.send(job)
                yield supervisor
            finally:
                await supervisor.stop()


class _Interpreter:
    """It is frozen between calls, and so needs a turn only during one."""

    def __init__(
        self,
        supervised: Callable[[], contextlib.AbstractAsyncContextManager["_Supervisor"]],
        turn: Callable[[], asyncio.Semaphore],
    ) -> None:
        self._supervised = supervised
        self._turn = turn
        self._stack = contextlib.AsyncExitStack()
        self._supervisor: _Supervisor | None = None

    async def run(self, code: str, *, timeout: float) -> Ran:
        async with attempt_clock.slot(self._turn()):
            self._supervisor = self._supervisor or await self._stack.enter_async_context(
                self._supervised()
            )
            ran = None
            try:
                ran = await self._supervisor.ask(json.dumps(code) + "\n", timeout)
            finally:
                if ran is None or ran.exit_code is not None or ran.exceeded:
                    await self.close()
            return ran

    async def close(self) -> None:
        self._supervisor = None
        await self._stack.aclose()


class _Supervisor:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr  # noqa: PT018
        self._process = process
        self._requests, self._reports, self._complaints = (
            process.stdin,
            process.stdout,
            process.stderr,
        )

    def send(self, message: Any) -> None:
        self._requests.write(supervisor_script.framed(message))

    async def ask(self, stdin: str, timeout: float) -> Ran:
        """If the command has ended, so has all that it started."""
        patience = timeout * supervisor_script.PATIENCE + GRACE
        self.send((stdin.encode(errors="replace"), timeout))
        try:
            async with asyncio.timeout(patience):
                ending, *printed = await self._report()
        except TimeoutError:
            self._process.kill()
            complaints = b""
            with contextlib.suppress(TimeoutError):
                complaints = await asyncio.wait_for(
                    self._complaints.read(supervisor_script.BLOCK), 1
                )
            raise _fault(f"the sandbox gave no answer in {patience:g} s", complaints) from None
        stdout, stderr = (each.decode(errors="replace") for each in printed)
        return (
            Ran(ending, stdout, stderr)
            if isinstance(ending, int)
            else Ran(None, stdout, stderr, ending)
        )

    async def _report(self) -> Any:
        report = None
        with contextlib.suppress(asyncio.IncompleteReadError):
            report = marshal.loads(
                await self._reports.readexactly(int.from_bytes(await self._reports.readexactly(8)))
            )
        if report is None or report[0] is not None:
            complaints = await self._complaints.read()
            code = await self._process.wait()
            if code or report is None:
                text = (
                    complaints.replace(supervisor_script.STARTED, b"")
                    .decode(errors="replace")
                    .strip()
                )
                raise _fault(text[-500:] or f"exit code {code}", complaints)
        return report

    async def stop(self) -> None:
        """Asked, and not killed, the supervisor ends only when all that the command started has."""
        try:
            if self._process.returncode is None:
                await asyncio.wait_for(self._process.communicate(b"stop"), GRACE)
        except TimeoutError:
            self._process.kill()
        finally:
            self._requests.close()


def _fault(cause: str, complaints: bytes) -> SandboxError:
    """`complaints` is the supervisor's standard error."""
    return (
        SandboxBrokenError(cause)
        if supervisor_script.STARTED in complaints
        else SandboxError(cause)
    )


async def _start(launcher: Sequence[str]) -> asyncio.subprocess.Process:
    pipe = asyncio.subprocess.PIPE
    # Some builds of Python start only with this variable. It stays with the supervisor.
    environment = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    try:
        # In a session of its own, it has no terminal to type into, and Ctrl-C is for the trainer to handle.
        return await asyncio.create_subprocess_exec(
            *launcher, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
        )
    except OSError as error:
        raise SandboxError(f"cannot start {launcher[0]}: {error}") from error
