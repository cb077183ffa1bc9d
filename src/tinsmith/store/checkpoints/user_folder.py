"""Opens a folder that a user names as a checkpoint: one of ours, or a PEFT adapter that was made elsewhere."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseLayers, ModelSpec, ModelState, Weights
from tinsmith.formats import checksums, peft_layout
from tinsmith.formats.checksums import DamagedError
from tinsmith.store.checkpoints import files
from tinsmith.store.checkpoints.base_model_check import check_base
from tinsmith.store.checkpoints.peft_import import open_adapter, stated_base, stated_ranks
from tinsmith.store.checkpoints.pointer import read_pointer


@contextlib.contextmanager
def open_folder(
    folder: Path, base_model: str, fingerprint: str | None, layers: BaseLayers, *, optimizer: bool
) -> Iterator[ModelState]:
    """Opens the folder for a base model. Its tensors last until the context ends. The caller checks that they fit."""
    check_folder_base(folder, base_model, fingerprint)
    if (folder / files.MANIFEST).exists():
        with files.open_checkpoint(folder, optimizer=optimizer) as state:
            yield state
        return
    if optimizer:
        raise UserError("it is a PEFT adapter, which holds no optimizer state")
    with open_adapter(folder, layers) as (spec, tensors):
        yield ModelState(Weights(spec, {name: tensor.load() for name, tensor in tensors.items()}))


def check_folder_base(folder: Path, base_model: str, fingerprint: str | None) -> None:
    """Raises `UserError` unless the folder is a checkpoint or an adapter of the base model with this fingerprint."""
    if not folder.is_dir():
        raise UserError("there is no such folder")
    is_ours = (folder / files.MANIFEST).exists()
    if is_ours:
        manifest = files.read_manifest(folder)
        trained_on = manifest.base_model
        recorded = manifest.base_fingerprint
    elif (folder / peft_layout.CONFIG).exists():
        trained_on = stated_base(folder) or base_model
        recorded = peft_layout.base_fingerprint(folder)
    else:
        raise UserError(f"it has neither {files.MANIFEST} nor {peft_layout.CONFIG}")
    named_in = folder / (files.MANIFEST if is_ours else peft_layout.CONFIG)
    check_base(
        trained_on, recorded, base_model, fingerprint, named_in=str(named_in), is_ours=is_ours
    )


def check_folder_spec(folder: Path, spec: ModelSpec) -> None:
    """Raises `UserError` if the folder's JSON files show that a model of this spec cannot start from it."""
    if not is_peft_adapter(folder):
        spec.check_can_load(files.read_manifest(folder).spec, optimizer=False)
        return
    ranks = stated_ranks(folder)
    if spec.rank not in ranks:
        raise UserError(f"it has rank = {max(ranks)}, but rank = {spec.rank} was asked for")


def is_peft_adapter(folder: Path) -> bool:
    return not (folder / files.MANIFEST).exists() and (folder / peft_layout.CONFIG).exists()


def verify_weights(folder: Path) -> None:
    """Raises `DamagedError` unless the weights in a checkpoint or an adapter are as they were saved."""
    if (folder / files.MANIFEST).exists():
        files.verify_checkpoint(folder, optimizer=False)
    elif (folder / peft_layout.ADAPTER).exists():
        checksums.verify(folder / peft_layout.ADAPTER)


def verify_saved(folder: Path, *, optimizer: bool) -> None:
    """Raises `DamagedError` unless a folder that a run saved is whole. A server verifies the files that it holds."""
    if not folder.is_dir():
        raise DamagedError("there is no such folder")
    if read_pointer(folder) is None:
        files.verify_checkpoint(folder, optimizer=optimizer)
