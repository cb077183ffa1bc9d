"""Keeps checkpoints' files in a bucket, as ID/FILE. They pass through the local disk, and through memory in parts."""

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
_MAX_PARTS = 10_000  # S3's limit for one file
_PARTS_AT_ONCE = 4


class BucketStorage:
    """A bucket cannot rename, so an empty file in `marks` stands for each id whose files are not whole.

    The marks are local, so a server never takes another's upload for a leftover, and they can be made in an outage.
    """

    def __init__(self, url: str, marks: Path, new_path: Callable[[], Path]) -> None:
        self._objects = cloud_client.connect(url)
        self.name = url.rstrip("/")
        self._marks = marks
        self._new_path = new_path
        self._unremoved: set[str] = set()
        self._sweeping = threading.Lock()

    def put(self, checkpoint_id: str, write: Callable[[Path], None]) -> dict[str, int]:
        folder = self._new_path()
        try:
            write(folder)
            return self._upload(checkpoint_id, folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def sizes(self, checkpoint_id: str) -> dict[str, int]:
        if sizes := self._list(checkpoint_id):
            return sizes
        raise OSError(errno.ENOENT, "its files are missing from the bucket")

    def read(self, checkpoint_id: str, name: str, start: int, end: int) -> bytes:
        with self._reporting():
            return bytes(self._objects.get_range(f"{checkpoint_id}/{name}", start=start, end=end))

    def fetch(self, checkpoint_id: str, spare: Path, *, optimizer: bool) -> Path:
        spare.mkdir(parents=True)
        for name, size in self.sizes(checkpoint_id).items():
            if optimizer or name != files.OPTIMIZER:
                self._download(checkpoint_id, spare / name, size)
        return spare

    def remove(self, checkpoint_id: str) -> None:
        with contextlib.suppress(OSError):  # a full disk must not keep files in the bucket
            self._mark(checkpoint_id)
        try:
            self._clear(checkpoint_id)
            (self._marks / checkpoint_id).unlink(missing_ok=True)
        except OSError:
            self._unremoved.add(checkpoint_id)

    def tidy(self, known: Collection[str]) -> set[str]:
        for mark in list(self._marks.glob(ID_PATTERN)):
            if mark.name in known:  # a power cut brought it back
                mark.unlink()
            else:
                self.remove(mark.name)
        with self._reporting():
            return {
                name
                for name in self._objects.list_with_delimiter()["common_prefixes"]
                if re.fullmatch(ID_PATTERN, name)
            }

    def sweep(self) -> None:
        with self._sweeping:
            while self._unremoved:
                self.remove(checkpoint_id := self._unremoved.pop())
                if checkpoint_id in self._unremoved:
                    return

    def _upload(self, checkpoint_id: str, folder: Path) -> dict[str, int]:
        sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        with (
            self._sweeping
        ):  # a save that is repeated must not be swept away with its first attempt
            self._unremoved.discard(checkpoint_id)
        self._mark(checkpoint_id)
        try:
            self._clear(checkpoint_id)
            for name, size in sizes.items():
                part = max(_PART_BYTES, size // _MAX_PARTS + 1)
                with self._reporting():
                    key = f"{checkpoint_id}/{name}"
                    self._objects.put(
                        key, folder / name, chunk_size=part, max_concurrency=_PARTS_AT_ONCE
                    )
        except OSError:
            self.remove(checkpoint_id)
            raise
        (self._marks / checkpoint_id).unlink()
        return sizes

    def _download(self, checkpoint_id: str, target: Path, size: int) -> None:
        def copy(start: int) -> None:
            part = self.read(checkpoint_id, target.name, start, min(start + _PART_BYTES, size))
            with target.open("r+b") as file:
                file.seek(start)
                file.write(part)

        target.touch()
        with ThreadPoolExecutor(_PARTS_AT_ONCE, "tinsmith-bucket") as threads:
            list(threads.map(copy, range(0, size, _PART_BYTES)))

    def _mark(self, checkpoint_id: str) -> None:
        self._marks.mkdir(exist_ok=True)
        (self._marks / checkpoint_id).touch()

    def _list(self, checkpoint_id: str) -> dict[str, int]:
        with self._reporting():
            found = self._objects.list_with_delimiter(checkpoint_id)["objects"]
        # Some tools add an empty object for the folder itself.
        return {
            each["path"].partition("/")[2]: each["size"] for each in found if "/" in each["path"]
        }

    def _clear(self, checkpoint_id: str) -> None:
        for name in self._list(checkpoint_id):
            with self._reporting():
                self._objects.delete(f"{checkpoint_id}/{name}")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library's errors share no narrower class
            logger.warning("%s failed: %s", self.name, cloud_client.details(error))
            raise OSError(errno.EIO, cloud_client.reason(error)) from None
