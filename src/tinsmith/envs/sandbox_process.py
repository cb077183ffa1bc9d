"""Runs commands on this machine under the supervisor, a few at a time."""

import asyncio
import contextlib
import marshal
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tinsmith.envs import sandbox_supervisor
from tinsmith.envs.sandbox import Limits, Ran, SandboxError

SUPERVISOR = sandbox_supervisor.__file__
GRACE = 60  # seconds for a supervisor to start or to stop, after which it counts as broken


class Unisolated:
    """Keeps a command to its limits, but lets it do whatever the user can."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._turns: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def run(self, command: Sequence[str], *, folder: Path | None = None, stdin: str = "", timeout: float) -> Ran:
        async with self._turn():
            with contextlib.nullcontext(folder) if folder else tempfile.TemporaryDirectory() as working:
                launcher = [sys.executable, "-I", "-S", SUPERVISOR]
                return await self._supervise(launcher, command, os.path.abspath(working), stdin, timeout)

    def _turn(self) -> asyncio.Semaphore:
        """A command's time starts with its turn. A semaphore serves one event loop."""
        if (loop := asyncio.get_running_loop()) not in self._turns:
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            self._turns = {old: turns for old, turns in self._turns.items() if not old.is_closed()}
            self._turns[loop] = asyncio.Semaphore(self.limits.concurrency or cores)
        return self._turns[loop]

    async def _supervise(
        self, launcher: Sequence[str], command: Sequence[str], folder: str, stdin: str, timeout: float, **job: Any
    ) -> Ran:
        environment = {
            "PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin",
            "HOME": folder,
            "USER": "nobody",
            "LANG": "C.UTF-8",
            "PYTHONHASHSEED": "0",  # so that the order of a set does not decide a reward
            "OMP_NUM_THREADS": "1",  # NumPy would start a thread a core, each counted as a process
        }
        defaults = {"isolated": False, "user": None, "environment": environment, **self.limits.model_dump()}
        command = [sys.executable if command[0] == "python" else command[0], *command[1:]]  # it may be `python3`
        job |= {"command": command, "folder": folder, "stdin": stdin.encode(errors="replace"), "timeout": timeout}
        ending, *printed = await _ask(launcher, defaults | job, timeout * sandbox_supervisor.PATIENCE + GRACE)
        stdout, stderr = (each.decode(errors="replace") for each in printed)
        return Ran(ending, stdout, stderr) if isinstance(ending, int) else Ran(None, stdout, stderr, ending)


async def _ask(launcher: Sequence[str], job: dict[str, Any], patience: float) -> Any:
    request, pipe = marshal.dumps(job), asyncio.subprocess.PIPE
    # Some builds of Python start only with this variable. It stays with the supervisor.
    environment = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    try:
        # In a session of its own, it has no terminal to type into, and Ctrl-C is for the trainer to handle.
        process = await asyncio.create_subprocess_exec(
            *launcher, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
        )
    except OSError as error:
        raise SandboxError(f"cannot start {launcher[0]}: {error}") from error
    assert process.stdin and process.stdout and process.stderr  # noqa: PT018
    try:
        async with asyncio.timeout(patience):
            process.stdin.write(len(request).to_bytes(8) + request)
            report, complaint = await process.stdout.read(), await process.stderr.read()
            await process.wait()
    except TimeoutError:
        process.kill()
        raise SandboxError(f"the sandbox gave no answer in {patience:g} s") from None
    finally:
        if process.returncode is None:
            await _stop(process)
        process.stdin.close()
    if process.returncode or not report:
        raise SandboxError(complaint.decode(errors="replace").strip()[-500:] or f"exit code {process.returncode}")
    return marshal.loads(report)


async def _stop(process: asyncio.subprocess.Process) -> None:
    """Asked, and not killed, the supervisor ends only when all that the command started has."""
    try:
        await asyncio.wait_for(process.communicate(b"stop"), GRACE)
    except TimeoutError:
        process.kill()
