"""The `state.json` in a run's checkpoint: where the run stood, and what shows that it still can go on from there."""

import os
import zlib
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote_to_bytes

from pydantic import BaseModel, Field

from tinsmith.formats import checksums
from tinsmith.store.flushing import replace_file
from tinsmith.store.json_files import read_json

STATE = "state.json"


class RewardRecord(BaseModel, frozen=True):
    """What a run has seen of its rewards, by which it scores later attempts."""

    lowest: float = Field(default=0.0, le=0, allow_inf_nan=False)
    non_binary: tuple[
        str, ...
    ] = ()  # the user's environments that gave other than 0 or 1, by `env_class`


class LogMark(BaseModel, frozen=True):
    """How many rows a log had, and their checksum."""

    rows: int = Field(default=0, ge=0)
    crc32: int = 0

    def after(self, lines: bytes) -> "LogMark":
        return LogMark(rows=self.rows + lines.count(b"\n"), crc32=zlib.crc32(lines, self.crc32))


class Place(BaseModel, frozen=True):
    """Tells a folder from its copies. A folder keeps its inode when it is renamed, and a copy gets a new one."""

    path: str  # quoted as in a URL, because a name need not be UTF-8
    inode: int

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls(path=quote(os.fsencode(folder.resolve())), inode=folder.stat().st_ino)

    def is_now(self, other: "Place") -> bool:
        """A snapshot of a file system keeps the inodes too, so a folder has moved only if it has left its path."""
        has_left = not os.path.exists(unquote_to_bytes(self.path))
        return self.inode == other.inode and (self.path == other.path or has_left)


class State(BaseModel):
    step: int = Field(ge=1)
    drawn: int = Field(ge=0)
    rewards: RewardRecord = RewardRecord()
    # Checkpoints of earlier releases lack the rest.
    logs: dict[str, LogMark] | None = None
    saved_in: Place | None = None  # the run's folder


def read_state(checkpoint: Path) -> State:
    """Raises `DamagedError` unless the file is as it was written."""
    state = read_json(checkpoint / STATE, State)
    checksums.verify_json(checkpoint / STATE)
    return state


def write_state(checkpoint: Path, state: State) -> None:
    replace_file(checkpoint / STATE, [checksums.sealed_json(state.model_dump(mode="json"))])
