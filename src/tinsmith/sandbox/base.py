"""The interface of a sandbox: its limits, the result of a command, and the two protocols."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from pydantic import Field

from tinsmith.core.settings import Settings

# Runs standard input as a Bash script, because a script given as an argument has a maximum length.
BASH = ("bash", "-c", 'eval "$(cat)" 2>&1')


class SandboxLimits(Settings):
    """What one command and all its child processes may use, and how many commands run at once."""

    memory_mb: int = Field(default=2048, gt=0)
    """For one process, and for the sum over a command's processes."""
    processes: int = Field(default=64, gt=0)
    """Processes and threads of one command."""
    output_mb: int = Field(default=16, gt=0)
    """Standard output and error together."""
    disk_mb: int = Field(default=256, gt=0)
    """For each of the working folder, `/tmp` and `/dev/shm`."""
    concurrency: int | None = Field(default=None, gt=0)
    """Commands that run at once. Unset, one for each core."""


@dataclass(frozen=True)
class Ran:
    """The result of a command that ran in a sandbox.

    `exit_code` is negative if a signal ended the command. It is None if the sandbox stopped the
    command, and `exceeded` then names the limit.
    """

    exit_code: int | None
    stdout: str
    stderr: str
    exceeded: Literal["time", "memory", "output", "disk"] | None = None

    def complaint(self) -> str:
        """Describes what went wrong, for a message about a command that should have worked."""
        if self.exceeded:
            return f"it passed the limit on {self.exceeded}"
        stderr_tail = self.stderr.strip()[-300:]
        return stderr_tail or f"it printed {self.stdout[-80:]!r}, with exit code {self.exit_code}"


class SandboxError(Exception):
    """The sandbox itself failed, so the attempt is left out of training."""


class Sandbox(Protocol):
    """A place to run the commands that a model wrote."""

    async def run(
        self, command: Sequence[str], *, folder: Path | None = None, stdin: str = "", timeout: float
    ) -> Ran:
        """Runs `command`, in which `python` names a Python 3. No process outlives the call.

        `folder` is the working folder, and all that the command may see of the user's files.
        Without one, the command gets an empty folder that is then thrown away.

        Whatever the command does, the result is a `Ran`. Only a fault of the sandbox raises.
        """


class Interpreter(Protocol):
    """A Python process that keeps its variables between calls.

    A sandbox offers one through its optional method `interpreter(folder)`.
    """

    async def run(self, code: str, *, timeout: float) -> Ran:
        """Runs `code` in the interpreter's namespace.

        While the variables live on, the result has neither `exit_code` nor `exceeded`. If it has
        either, they are lost, and the next call starts a new process.
        """

    async def close(self) -> None:
        """Ends the interpreter and every process that its code started."""
