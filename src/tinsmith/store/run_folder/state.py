"""The `state.json` in a run's checkpoint, which records the run's progress at that step.

The field names of these models are stored in that file.
"""

import os
import zlib
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote_to_bytes

from pydantic import BaseModel, Field

from tinsmith.formats import checksums
from tinsmith.formats.json_files import read_json
from tinsmith.system.files import replace_file

STATE = "state.json"


class RewardRecord(BaseModel, frozen=True):
    """What a run has seen of its rewards so far, which it uses to score later attempts."""

    lowest: float = Field(default=0.0, le=0, allow_inf_nan=False)
    # The `env_class` of each of the user's environments that gave a reward other than 0 or 1.
    non_binary: tuple[str, ...] = ()


class LogChecksum(BaseModel, frozen=True):
    """The number of rows in a log, and their checksum."""

    rows: int = Field(default=0, ge=0)
    crc32: int = 0

    def extended(self, lines: bytes) -> "LogChecksum":
        """Returns the checksum of the log after these lines have been appended to it."""
        return LogChecksum(rows=self.rows + lines.count(b"\n"), crc32=zlib.crc32(lines, self.crc32))


class FolderIdentity(BaseModel, frozen=True):
    """Tells a folder from its copies. A renamed folder keeps its inode, and a copy does not."""

    path: str  # It is quoted as in a URL, because a file name need not be UTF-8.
    inode: int

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls(path=quote(os.fsencode(folder.resolve())), inode=folder.stat().st_ino)

    def is_same_folder(self, current: "FolderIdentity") -> bool:
        """Returns whether the folder that had this identity is the one that now has `current`.

        A snapshot of a file system keeps its inodes. A folder with the same inode at another path
        therefore counts as moved only if the old path is gone.
        """
        old_path_is_gone = not os.path.exists(unquote_to_bytes(self.path))
        return self.inode == current.inode and (self.path == current.path or old_path_is_gone)


class RunState(BaseModel):
    """The content of `state.json`."""

    step: int = Field(ge=1)  # The number of updates that are done.
    drawn: int = Field(ge=0)  # The number of rows that those updates consumed.
    rewards: RewardRecord = RewardRecord()
    # The checkpoints of earlier releases lack the next two fields.
    logs: dict[str, LogChecksum] | None = None
    saved_in: FolderIdentity | None = None  # The run's folder.


def read_state(checkpoint: Path) -> RunState:
    """Reads a checkpoint's `state.json`, or raises `DamagedError` if it is missing or changed."""
    state = read_json(checkpoint / STATE, RunState)
    checksums.verify_json(checkpoint / STATE)
    return state


def write_state(checkpoint: Path, state: RunState) -> None:
    replace_file(checkpoint / STATE, [checksums.json_with_checksum(state.model_dump(mode="json"))])
