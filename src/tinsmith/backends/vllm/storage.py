"""Our folder under `lora_base`, where each version of weights is written once for all of the servers."""

import contextlib
import hashlib
import itertools
import secrets
import shutil
import socket
import stat
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import filelock

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec
from tinsmith.formats import peft_layout
from tinsmith.formats.tensor_files import LazyTensor


@dataclass(frozen=True)
class Parcel:
    """Stored weights. The folder's name is theirs on the servers too, and nothing else ever has it."""

    folder: Path
    whole: bool  # a whole model, and not an adapter
    adapts_head: bool = False

    @property
    def name(self) -> str:
        return self.folder.name


class WeightStorage:
    """Its methods block, and any thread may call them."""

    def __init__(self, lora_base: str | None, base_model: str) -> None:
        """Only this account can enter the folder, unless `lora_base` is set up for sharing with a group."""
        self._base_model = base_model
        self._serials = itertools.count(1)
        self._merging = threading.Lock()  # each merge holds a whole model
        base = Path(lora_base or tempfile.gettempdir()).expanduser().resolve()
        # Only this machine's folders are ever taken for abandoned, as a shared disk may not share its locks.
        prefix = f"tinsmith-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"
        self._folder = base / f"{prefix}{secrets.token_hex(8)}"
        with self._writing():
            base.mkdir(parents=True, exist_ok=True)
            self.abandoned = tuple(
                folder.name for folder in base.glob(f"{prefix}{'?' * 16}") if _reclaim(folder)
            )
            self._lock = _lock_of(self._folder)
            self._lock.acquire()
            is_shared = lora_base is not None and base.stat().st_mode & stat.S_ISGID
            self._folder.mkdir(0o750 if is_shared else 0o700)

    def adapter(
        self, what: str, rank: int, tensors: Mapping[str, Array], *, adapts_head: bool = False
    ) -> Parcel:
        with self._new(what) as folder:
            lazy = {name: LazyTensor.of(array) for name, array in tensors.items()}
            peft_layout.write_adapter(folder, self._base_model, rank, lazy)
        return Parcel(folder, whole=False, adapts_head=adapts_head)

    def whole(self, what: str, spec: ModelSpec, tensors: Mapping[str, Array], dtype: str) -> Parcel:
        """`transformers` saves it, so it has the names and shapes of the base model's own files, which vLLM knows."""
        import transformers  # slow, and an adapter needs no model framework

        from tinsmith.backends.torch.merge import Merger

        transformers.logging.disable_progress_bar()  # or every step would draw two
        with self._merging, self._new(what) as folder:
            merger = Merger(self._base_model, dtype)
            merger.apply(spec, {name: LazyTensor.of(array).load for name, array in tensors.items()})
            merger.save_weights(folder)
        return Parcel(folder, whole=True)

    def delete(self, parcel: Parcel) -> None:
        shutil.rmtree(parcel.folder, ignore_errors=True)

    def close(self) -> None:
        self._lock.release()
        _reclaim(self._folder)

    @contextlib.contextmanager
    def _new(self, what: str) -> Iterator[Path]:
        folder = self._folder / f"{self._folder.name}-{next(self._serials)}-{what}"
        with self._writing(), contextlib.ExitStack() as undo:
            folder.mkdir()
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
            undo.pop_all()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot write weights for vLLM under lora_base: {error.strerror or error}"
            ) from error


def _lock_of(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_suffix(".lock"), timeout=0, thread_local=False)


def _reclaim(folder: Path) -> bool:
    """Deletes it if its process has ended, which frees the lock."""
    try:
        with _lock_of(folder):
            shutil.rmtree(folder)
            folder.with_suffix(".lock").unlink(missing_ok=True)
    except OSError:
        return False
    return True
