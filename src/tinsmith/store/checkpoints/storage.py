"""The protocol for the place that keeps checkpoints' files, and its local implementation."""

import contextlib
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from tinsmith.system.files import PARTIAL_SUFFIX, fsync_path
from tinsmith.system.permissions import PRIVATE_FOLDER, make_private

ID_PATTERN = "[0-9a-f]" * 32  # It matches a checkpoint's id, as a glob or a regular expression.


class CheckpointStorage(Protocol):
    """Keeps a folder of files for each checkpoint id. A stored file never changes.

    Every method blocks, and fails with an `OSError` whose `strerror` a client may see.
    """

    name: str  # The location, for the operator's log.

    def put(self, checkpoint_id: str, write: Callable[[Path], None]) -> dict[str, int]:
        """Stores the folder that `write(path)` creates, and returns the sizes of its files.

        It stores all of the files or none, in place of any that the id had.
        """

    def sizes(self, checkpoint_id: str) -> dict[str, int]:
        """Returns the size in bytes of each file, by name."""

    def read(self, checkpoint_id: str, name: str, start: int, end: int) -> bytes:
        """Returns the bytes of one file from `start` up to `end`."""

    def fetch(self, checkpoint_id: str, download_folder: Path, *, optimizer: bool) -> Path:
        """Returns a local folder with the files. Remote ones are downloaded to `download_folder`.

        Without `optimizer`, the optimizer's file may be left out.
        """

    def remove(self, checkpoint_id: str) -> None:
        """Removes the files. It never raises, and leaves what fails to `retry_removals`."""

    def recover(self, registered_ids: Collection[str]) -> set[str]:
        """Clears what a crash left unfinished, at start-up, and returns the ids that have files.

        `registered_ids` are the checkpoints in the database, whose files are known to be complete.
        """

    def retry_removals(self) -> None:
        """Tries again to remove the files that `remove` could not."""


class LocalStorage:
    """A `CheckpointStorage` in a local folder, with a subfolder for each checkpoint."""

    def __init__(self, folder: Path, *, shared: bool) -> None:
        """`shared` says that the folder may hold other things than checkpoints.

        `recover` then looks only at the names that are ids.
        """
        self.name = str(folder)
        self._folder = folder
        self._pattern = ID_PATTERN if shared else "[!.]*"

    def put(self, checkpoint_id: str, write: Callable[[Path], None]) -> dict[str, int]:
        self.remove(checkpoint_id)
        self._folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        # The storage's folder may be open to other accounts, so the files are written inside a
        # private one.
        staging = self._folder / f"{checkpoint_id}{PARTIAL_SUFFIX}"
        staged = staging / checkpoint_id
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            always.callback(shutil.rmtree, staging, ignore_errors=True)
            on_failure.callback(self.remove, checkpoint_id)
            staging.mkdir(PRIVATE_FOLDER, exist_ok=True)
            write(staged)
            make_private(staged)
            staged.rename(self._folder / checkpoint_id)
            fsync_path(self._folder)
            on_failure.pop_all()
        return self.sizes(checkpoint_id)

    def sizes(self, checkpoint_id: str) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in (self._folder / checkpoint_id).iterdir()}

    def read(self, checkpoint_id: str, name: str, start: int, end: int) -> bytes:
        with (self._folder / checkpoint_id / name).open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def fetch(self, checkpoint_id: str, download_folder: Path, *, optimizer: bool) -> Path:
        return self._folder / checkpoint_id

    def remove(self, checkpoint_id: str) -> None:
        shutil.rmtree(self._folder / checkpoint_id, ignore_errors=True)

    def recover(self, registered_ids: Collection[str]) -> set[str]:
        for leftover in self._folder.glob(self._pattern + PARTIAL_SUFFIX):
            shutil.rmtree(leftover)
        return {entry.name for entry in self._folder.glob(self._pattern)}

    def retry_removals(self) -> None:
        """Does nothing, since a local folder has no outages."""
