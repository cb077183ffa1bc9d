"""The contract of a place to run code that a model wrote."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Ran:
    """`exit_code` is None if the command was stopped for its time."""

    exit_code: int | None
    stdout: str
    stderr: str


class Sandbox(Protocol):
    async def run(self, command: Sequence[str], *, folder: Path, stdin: str = "", timeout: float) -> Ran:
        """`folder` is the command's working folder, and all that it may see of the user's files."""
