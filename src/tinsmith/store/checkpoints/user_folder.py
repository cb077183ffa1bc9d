"""Opens and checks a folder that a user names as a checkpoint: Tinsmith's, or a PEFT adapter."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseLayers, ModelSpec, ModelState, Weights
from tinsmith.formats import checksums, peft_layout
from tinsmith.formats.checksums import DamagedError
from tinsmith.store.checkpoints import files
from tinsmith.store.checkpoints.base_model_check import check_base_model
from tinsmith.store.checkpoints.peft_import import open_adapter, read_base_model, read_ranks
from tinsmith.store.checkpoints.pointer import read_pointer


@contextlib.contextmanager
def open_folder(
    folder: Path, base_model: str, fingerprint: str | None, layers: BaseLayers, *, optimizer: bool
) -> Iterator[ModelState]:
    """Yields the state in the folder, or raises `UserError` if it is not for this base model.

    `fingerprint` and `layers` describe the base model. `optimizer` requires the optimizer's state
    too. The tensors can be read only within the block. The caller must check that their shapes fit.
    """
    check_folder_base(folder, base_model, fingerprint)
    if _has_manifest(folder):
        with files.open_checkpoint(folder, optimizer=optimizer) as state:
            yield state
        return
    if optimizer:
        raise UserError("it is a PEFT adapter, which holds no optimizer state")
    with open_adapter(folder, layers) as (spec, tensors):
        arrays = {name: tensor.load() for name, tensor in tensors.items()}
        yield ModelState(Weights(spec, arrays))


def check_folder_base(folder: Path, base_model: str, fingerprint: str | None) -> None:
    """Raises `UserError` unless the folder is a checkpoint or an adapter of this base model."""
    if not folder.is_dir():
        raise UserError("there is no such folder")
    written_by_tinsmith = _has_manifest(folder)
    if written_by_tinsmith:
        named_in = folder / files.MANIFEST
        manifest = files.read_manifest(folder)
        trained_on = manifest.base_model
        trained_on_fingerprint = manifest.base_fingerprint
    elif (folder / peft_layout.CONFIG).exists():
        named_in = folder / peft_layout.CONFIG
        trained_on = read_base_model(folder) or base_model
        trained_on_fingerprint = peft_layout.base_fingerprint(folder)
    else:
        raise UserError(f"it has neither {files.MANIFEST} nor {peft_layout.CONFIG}")
    check_base_model(
        trained_on,
        trained_on_fingerprint,
        base_model,
        fingerprint,
        named_in=str(named_in),
        written_by_tinsmith=written_by_tinsmith,
    )


def check_folder_spec(folder: Path, spec: ModelSpec) -> None:
    """Raises `UserError` if the folder's JSON shows that a model of this spec cannot load it."""
    if not is_peft_adapter(folder):
        spec.check_can_load(files.read_manifest(folder).spec, optimizer=False)
        return
    ranks = read_ranks(folder)
    if spec.rank not in ranks:
        raise UserError(f"it has rank = {max(ranks)}, but rank = {spec.rank} was asked for")


def is_peft_adapter(folder: Path) -> bool:
    """Returns whether the folder is a bare PEFT adapter, without a checkpoint's manifest."""
    return not _has_manifest(folder) and (folder / peft_layout.CONFIG).exists()


def verify_weights(folder: Path) -> None:
    """Raises `DamagedError` if the weights of a checkpoint or an adapter fail their checksums."""
    if _has_manifest(folder):
        files.verify_checkpoint(folder, optimizer=False)
    elif (folder / peft_layout.ADAPTER).exists():
        checksums.verify(folder / peft_layout.ADAPTER)


def verify_saved(folder: Path, *, optimizer: bool) -> None:
    """Raises `DamagedError` unless the folder in which a run saved one model is intact.

    If it holds a `CheckpointPointer`, only that is verified. The server verifies the weights when
    it loads them.
    """
    if not folder.is_dir():
        raise DamagedError("there is no such folder")
    if read_pointer(folder) is None:
        files.verify_checkpoint(folder, optimizer=optimizer)


def _has_manifest(folder: Path) -> bool:
    return (folder / files.MANIFEST).exists()
