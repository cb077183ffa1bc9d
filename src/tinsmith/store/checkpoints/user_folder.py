"""Opens and checks a folder that a user names as a checkpoint: Tinsmith's, or a PEFT adapter."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from tinsmith.core.errors import UserError
from tinsmith.core.weights import (
    LAYER_GROUPS,
    BaseLayers,
    ModelSpec,
    ModelState,
    Weights,
    stated_fields,
)
from tinsmith.formats import checksums, peft_layout
from tinsmith.formats.checksums import DamagedError
from tinsmith.store.checkpoints import files
from tinsmith.store.checkpoints.base_model_check import check_base_model
from tinsmith.store.checkpoints.peft_import import (
    open_adapter,
    read_base_model,
    read_config_spec,
    read_ranks,
)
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
    with open_adapter(folder, base_model, layers) as (spec, tensors):
        arrays = {name: tensor.load() for name, tensor in tensors.items()}
        yield ModelState(Weights(spec, arrays, base_quantization=trained_quantization(folder)))


def check_folder_base(folder: Path, base_model: str, fingerprint: str | None) -> None:
    """Raises `UserError` unless the folder is a checkpoint or an adapter of this base model."""
    trained_on = named_base_model(folder) or base_model
    written_by_tinsmith = _has_manifest(folder)
    if written_by_tinsmith:
        named_in = folder / files.MANIFEST
        trained_on_fingerprint = files.read_manifest(folder).base_fingerprint
    else:
        named_in = folder / peft_layout.CONFIG
        trained_on_fingerprint = peft_layout.base_fingerprint(folder)
    check_base_model(
        trained_on,
        trained_on_fingerprint,
        base_model,
        fingerprint,
        named_in=str(named_in),
        written_by_tinsmith=written_by_tinsmith,
    )


def named_base_model(folder: Path) -> str | None:
    """Returns the base model that a checkpoint, a pointer to one or an adapter names, if any."""
    if not folder.is_dir():
        raise UserError("there is no such folder")
    if _has_manifest(folder):
        return files.read_manifest(folder).base_model
    if (folder / peft_layout.CONFIG).exists():
        return read_base_model(folder) or None
    pointer = read_pointer(folder)
    if pointer is None:
        raise UserError(f"it has neither {files.MANIFEST} nor {peft_layout.CONFIG}")
    return pointer.base_model


def trained_quantization(folder: Path) -> str | None:
    """Returns the quantization that a checkpoint or an adapter records for its base, if any."""
    if _has_manifest(folder):
        return files.read_manifest(folder).base_quantization
    return peft_layout.base_quantization(folder)


def presumed_spec(folder: Path, wanted: ModelSpec) -> ModelSpec:
    """Returns the folder's spec as far as its JSON shows it, and otherwise as `wanted` has it.

    Of an adapter that PEFT made, only the tensors tell which layers and ranks it really has.
    """
    if not is_peft_adapter(folder):
        return files.read_manifest(folder).spec
    ranks = read_ranks(folder)
    rank = wanted.rank if stated_fields(wanted).get("rank") in ranks else max(ranks)
    groups = {group: getattr(wanted, group) for group in LAYER_GROUPS}
    return dataclasses.replace(read_config_spec(folder), rank=rank, **groups)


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
