"""The contract of a place to run code that a model wrote."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from pydantic import Field

from tinsmith.core.settings import Settings

BASH = (
    "bash",
    "-c",
    'eval "$(cat)" 2>&1',
)  # runs its input, which unlike an argument may be of any length


class SandboxLimits(Settings):
    """What one command may use, with all that it starts, and how many commands run at once."""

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
    """`exit_code` is negative for a signal, and None if the command was stopped for the limit that it `exceeded`."""

    exit_code: int | None
    stdout: str
    stderr: str
    exceeded: Literal["time", "memory", "output", "disk"] | None = None

    def complaint(self) -> str:
        """For a message about a command that should have worked."""
        if self.exceeded:
            return f"it passed the limit on {self.exceeded}"
        return (
            self.stderr.strip()[-300:]
            or f"it printed {self.stdout[-80:]!r}, with exit code {self.exit_code}"
        )


class SandboxError(Exception):
    """The sandbox itself failed, so the attempt is left out of training."""


class Sandbox(Protocol):
    async def run(
        self, command: Sequence[str], *, folder: Path | None = None, stdin: str = "", timeout: float
    ) -> Ran:
        """Runs `command`, where `python` names a Python 3. Nothing that it starts outlives the call.

        `folder` is the working folder, and all that the command may see of the user's files. Without one it gets an
        empty folder that is then thrown away. Whatever the command does gives a `Ran`; a fault of the sandbox raises.
        """


class Interpreter(Protocol):
    """What a sandbox's `interpreter(folder)` gives, if it has that method: a Python that lasts between calls."""

    async def run(self, code: str, *, timeout: float) -> Ran:
        """While the state lives on, there is neither an `exit_code` nor a limit `exceeded`. Else it starts anew."""

    async def close(self) -> None:
        """Ends all that the code started."""
