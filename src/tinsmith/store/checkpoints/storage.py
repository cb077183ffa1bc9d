"""Where checkpoints' files are kept: the contract, and a local folder that meets it."""

import contextlib
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from tinsmith.system.files import PARTIAL_SUFFIX, fsync_path
from tinsmith.system.permissions import PRIVATE_FOLDER, make_private

ID_PATTERN = "[0-9a-f]" * 32  # for a glob or a regular expression


class CheckpointStorage(Protocol):
    """Every call blocks, and fails with an `OSError` whose `strerror` a client may see. Files never change."""

    name: str

    def put(self, checkpoint_id: str, write: Callable[[Path], None]) -> dict[str, int]:
        """Keeps all of the folder that `write` makes, or nothing, in place of any under the id. Returns `sizes`."""

    def sizes(self, checkpoint_id: str) -> dict[str, int]:
        """Of each file, by name."""

    def read(self, checkpoint_id: str, name: str, start: int, end: int) -> bytes:
        """A part of one file."""

    def fetch(self, checkpoint_id: str, spare: Path, *, optimizer: bool) -> Path:
        """A local folder with the files, which is made at `spare` if there is none."""

    def remove(self, checkpoint_id: str) -> None:
        """Never fails."""

    def tidy(self, known: Collection[str]) -> set[str]:
        """At start-up, clears what a crash cut short. Returns the ids that have files."""

    def sweep(self) -> None:
        """Tries again the removals that did not work."""


class LocalStorage:
    def __init__(self, folder: Path, *, shared: bool) -> None:
        """A `shared` folder may hold other things too."""
        self.name = str(folder)
        self._folder = folder
        self._pattern = ID_PATTERN if shared else "[!.]*"

    def put(self, checkpoint_id: str, write: Callable[[Path], None]) -> dict[str, int]:
        self.remove(checkpoint_id)
        # The shelf's own folder may be open to other accounts, so the files are written inside a private one.
        staging = self._folder / f"{checkpoint_id}{PARTIAL_SUFFIX}"
        self._folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        with contextlib.ExitStack() as always, contextlib.ExitStack() as undo:
            always.callback(shutil.rmtree, staging, ignore_errors=True)
            undo.callback(self.remove, checkpoint_id)
            staging.mkdir(PRIVATE_FOLDER, exist_ok=True)
            write(staging / checkpoint_id)
            make_private(staging / checkpoint_id)
            (staging / checkpoint_id).rename(self._folder / checkpoint_id)
            fsync_path(self._folder)
            undo.pop_all()
        return self.sizes(checkpoint_id)

    def sizes(self, checkpoint_id: str) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in (self._folder / checkpoint_id).iterdir()}

    def read(self, checkpoint_id: str, name: str, start: int, end: int) -> bytes:
        with (self._folder / checkpoint_id / name).open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def fetch(self, checkpoint_id: str, spare: Path, *, optimizer: bool) -> Path:
        return self._folder / checkpoint_id

    def remove(self, checkpoint_id: str) -> None:
        shutil.rmtree(self._folder / checkpoint_id, ignore_errors=True)

    def tidy(self, known: Collection[str]) -> set[str]:
        for leftover in self._folder.glob(self._pattern + PARTIAL_SUFFIX):
            shutil.rmtree(leftover)
        return {entry.name for entry in self._folder.glob(self._pattern)}

    def sweep(self) -> None:
        pass
