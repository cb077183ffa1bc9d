"""Keeps checkpoints' files in a cloud bucket, under the keys ID/FILE.

Files pass through the local disk on their way up and down, and through memory only in parts.
"""

import contextlib
import errno
import logging
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tinsmith.store.checkpoints import cloud_client, files
from tinsmith.store.checkpoints.storage import ID_PATTERN

logger = logging.getLogger(__name__)

_PART_BYTES = 8 * 2**20
_MAX_PARTS = 10_000  # This is S3's limit for one file.
_CONCURRENT_PARTS = 4


class BucketStorage:
    """A `CheckpointStorage` in a bucket.

    A bucket cannot rename a folder atomically. While an id's files are being uploaded or deleted,
    `markers_folder` has an empty file named for the id, by which `recover` finds what a crash left.
    The markers are local, so a server never mistakes another's upload for a leftover, and can write
    them in an outage.
    """

    def __init__(
        self, url: str, markers_folder: Path, new_scratch_path: Callable[[], Path]
    ) -> None:
        self._client = cloud_client.connect(url)
        self.name = url.rstrip("/")
        self._markers_folder = markers_folder
        self._new_scratch_path = new_scratch_path
        self._failed_removals: set[str] = set()
        self._retry_lock = threading.Lock()

    def put(self, checkpoint_id: str, write: Callable[[Path], None]) -> dict[str, int]:
        folder = self._new_scratch_path()
        try:
            write(folder)
            return self._upload(checkpoint_id, folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def sizes(self, checkpoint_id: str) -> dict[str, int]:
        sizes = self._list_files(checkpoint_id)
        if not sizes:
            raise OSError(errno.ENOENT, "its files are missing from the bucket")
        return sizes

    def read(self, checkpoint_id: str, name: str, start: int, end: int) -> bytes:
        with self._as_os_error():
            return bytes(self._client.get_range(f"{checkpoint_id}/{name}", start=start, end=end))

    def fetch(self, checkpoint_id: str, download_folder: Path, *, optimizer: bool) -> Path:
        download_folder.mkdir(parents=True)
        for name, size in self.sizes(checkpoint_id).items():
            if optimizer or name != files.OPTIMIZER:
                self._download(checkpoint_id, download_folder / name, size)
        return download_folder

    def remove(self, checkpoint_id: str) -> None:
        with contextlib.suppress(OSError):  # A full disk must not keep files in the bucket.
            self._mark_unfinished(checkpoint_id)
        try:
            self._delete_files(checkpoint_id)
            (self._markers_folder / checkpoint_id).unlink(missing_ok=True)
        except OSError:
            self._failed_removals.add(checkpoint_id)

    def recover(self, registered_ids: Collection[str]) -> set[str]:
        for marker in list(self._markers_folder.glob(ID_PATTERN)):
            if marker.name in registered_ids:  # A power cut undid the marker's deletion.
                marker.unlink()
            else:
                self.remove(marker.name)
        with self._as_os_error():
            prefixes = self._client.list_with_delimiter()["common_prefixes"]
        return {prefix for prefix in prefixes if re.fullmatch(ID_PATTERN, prefix)}

    def retry_removals(self) -> None:
        with self._retry_lock:
            while self._failed_removals:
                checkpoint_id = self._failed_removals.pop()
                self.remove(checkpoint_id)
                if checkpoint_id in self._failed_removals:  # The outage is not over.
                    return

    def _upload(self, checkpoint_id: str, folder: Path) -> dict[str, int]:
        sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        # A repeated save has the id of its first attempt, whose removal must not now be retried.
        with self._retry_lock:
            self._failed_removals.discard(checkpoint_id)
        self._mark_unfinished(checkpoint_id)
        try:
            self._delete_files(checkpoint_id)
            for name, size in sizes.items():
                with self._as_os_error():
                    self._client.put(
                        f"{checkpoint_id}/{name}",
                        folder / name,
                        chunk_size=max(_PART_BYTES, size // _MAX_PARTS + 1),
                        max_concurrency=_CONCURRENT_PARTS,
                    )
        except OSError:
            self.remove(checkpoint_id)
            raise
        (self._markers_folder / checkpoint_id).unlink()
        return sizes

    def _download(self, checkpoint_id: str, target: Path, size: int) -> None:
        def download_part(start: int) -> None:
            part = self.read(checkpoint_id, target.name, start, min(start + _PART_BYTES, size))
            with target.open("r+b") as file:
                file.seek(start)
                file.write(part)

        target.touch()
        with ThreadPoolExecutor(_CONCURRENT_PARTS, "tinsmith-bucket") as threads:
            list(threads.map(download_part, range(0, size, _PART_BYTES)))

    def _mark_unfinished(self, checkpoint_id: str) -> None:
        self._markers_folder.mkdir(exist_ok=True)
        (self._markers_folder / checkpoint_id).touch()

    def _list_files(self, checkpoint_id: str) -> dict[str, int]:
        """Returns the size of each of the id's files, by name."""
        with self._as_os_error():
            objects = self._client.list_with_delimiter(checkpoint_id)["objects"]
        sizes = {}
        for entry in objects:
            _, slash, name = entry["path"].partition("/")
            if slash:  # Some tools add an empty object for the folder itself.
                sizes[name] = entry["size"]
        return sizes

    def _delete_files(self, checkpoint_id: str) -> None:
        for name in self._list_files(checkpoint_id):
            with self._as_os_error():
                self._client.delete(f"{checkpoint_id}/{name}")

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        """Logs a failure of the bucket in detail, and raises an `OSError` that a client may see."""
        try:
            yield
        except Exception as error:  # The library's errors share no narrower class.
            logger.warning("%s failed: %s", self.name, cloud_client.operator_message(error))
            raise OSError(errno.EIO, cloud_client.public_message(error)) from None
