"""This process's folder under `lora_base`, where weights are written once for all the servers."""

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

from tinsmith.core.errors import translate_os_errors
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec, without_rslora
from tinsmith.formats import peft_layout
from tinsmith.formats.tensor_files import LazyTensor

_WRITE_FAILURE = "cannot write weights for vLLM under lora_base"
_RANDOM_ID_BYTES = 8


@dataclass(frozen=True)
class StoredWeights:
    """An adapter or a full model, in a folder that the servers can read."""

    folder: Path
    is_full_model: bool
    adapts_head: bool = False  # It is an adapter with factors for the output head.

    @property
    def name(self) -> str:
        """The weights' name on the servers, which no other weights ever have."""
        return self.folder.name


def resolve_lora_base(lora_base: str | None) -> Path:
    return Path(lora_base or tempfile.gettempdir()).expanduser().resolve()


class WeightStorage:
    """Writes and deletes `StoredWeights`. Its methods block, and any thread may call them."""

    def __init__(self, lora_base: str | None, base_model: str) -> None:
        """Makes the folder, and deletes those of this machine's processes that have died.

        Only this account can enter the folder, unless `lora_base` has the set-group-ID bit.
        """
        self._base_model = base_model
        self._serial_numbers = itertools.count(1)
        self._merge_lock = threading.Lock()  # Each merge holds a whole model in memory.
        base = resolve_lora_base(lora_base)
        # Other machines' folders are left alone, because a shared disk may not share its locks.
        host_id = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
        prefix = f"tinsmith-{host_id}-"
        self._folder = base / f"{prefix}{secrets.token_hex(_RANDOM_ID_BYTES)}"
        with translate_os_errors(_WRITE_FAILURE):
            base.mkdir(parents=True, exist_ok=True)
            other_folders = base.glob(prefix + "?" * (2 * _RANDOM_ID_BYTES))
            # A server may still have adapters whose names begin with these.
            self.abandoned_prefixes = tuple(
                folder.name for folder in other_folders if _delete_if_unlocked(folder)
            )
            self._owner_lock = _lock_for(self._folder)
            self._owner_lock.acquire()
            is_shared = lora_base is not None and base.stat().st_mode & stat.S_ISGID
            self._folder.mkdir(0o750 if is_shared else 0o700)

    def write_adapter(
        self,
        suffix: str,
        spec: ModelSpec,
        tensors: Mapping[str, Array],
        *,
        adapts_head: bool = False,
    ) -> StoredWeights:
        """Writes an adapter in PEFT's format. `suffix` ends its name."""
        with self._new_folder(suffix) as folder:
            lazy_tensors = {name: LazyTensor.of(array) for name, array in tensors.items()}
            peft_layout.write_adapter(folder, self._base_model, without_rslora(spec), lazy_tensors)
        return StoredWeights(folder, is_full_model=False, adapts_head=adapts_head)

    def write_full_model(
        self, suffix: str, spec: ModelSpec, tensors: Mapping[str, Array], dtype: str
    ) -> StoredWeights:
        """Writes the base model with the trained tensors merged in. `suffix` ends its name.

        `transformers` saves it, so it has the names and shapes of the base model's own files, which
        vLLM knows.
        """
        # These imports are slow, and an adapter does not need them.
        import transformers

        from tinsmith.backends.torch.merge import Merger

        transformers.logging.disable_progress_bar()  # Every training step would show two bars.
        with self._merge_lock, self._new_folder(suffix) as folder:
            merger = Merger(self._base_model, dtype)
            merger.apply(spec, {name: LazyTensor.of(array).load for name, array in tensors.items()})
            merger.save_weights(folder)
        return StoredWeights(folder, is_full_model=True)

    def delete(self, weights: StoredWeights) -> None:
        shutil.rmtree(weights.folder, ignore_errors=True)

    def close(self) -> None:
        self._owner_lock.release()
        _delete_if_unlocked(self._folder)

    @contextlib.contextmanager
    def _new_folder(self, suffix: str) -> Iterator[Path]:
        """Yields an empty folder with a unique name, and deletes it if the block raises."""
        folder = self._folder / f"{self._folder.name}-{next(self._serial_numbers)}-{suffix}"
        with translate_os_errors(_WRITE_FAILURE):
            folder.mkdir()
            try:
                yield folder
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise


def _lock_for(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_suffix(".lock"), timeout=0, thread_local=False)


def _delete_if_unlocked(folder: Path) -> bool:
    """Deletes the folder, and says so, unless the process that owns it is still running."""
    try:
        with _lock_for(folder):
            shutil.rmtree(folder)
            folder.with_suffix(".lock").unlink(missing_ok=True)
    except OSError:
        return False
    return True
