"""Opens a folder that a user names as a checkpoint: one of ours, or a PEFT adapter that was made elsewhere."""

import contextlib
import filecmp
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseLayers, ModelState, Weights, canonical_name
from tinsmith.formats import peft_layout
from tinsmith.store import files
from tinsmith.store.outside_adapter import open_adapter, stated_base

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_folder(folder: Path, base_model: str, layers: BaseLayers, *, optimizer: bool) -> Iterator[ModelState]:
    """Its tensors last until the context ends. The caller checks that they fit."""
    if not folder.is_dir():
        raise UserError("there is no such folder")
    if (folder / files.MANIFEST).exists():
        _check_base(files.read_manifest(folder).base_model, base_model, folder / files.MANIFEST)
        with files.open_checkpoint(folder, optimizer=optimizer) as state:
            yield state
        return
    if not (folder / peft_layout.CONFIG).exists():
        raise UserError(f"it has neither {files.MANIFEST} nor {peft_layout.CONFIG}")
    if optimizer:
        raise UserError("it is a PEFT adapter, which holds no optimizer state")
    _check_base(stated_base(folder) or base_model, base_model, folder / peft_layout.CONFIG)
    with open_adapter(folder, layers) as (spec, tensors):
        yield ModelState(Weights(spec, {name: tensor.load() for name, tensor in tensors.items()}))


def _check_base(stated: str, base_model: str, file: Path) -> None:
    """Two models of one shape take each other's adapters, so only the names can tell. A folder may have moved."""
    stated = canonical_name(stated)
    if stated == base_model:
        return
    if os.path.isdir(stated) and os.path.isdir(base_model):
        names = [each.name for each in Path(stated).glob("*.safetensors")]
        differs = any(filecmp.cmpfiles(stated, base_model, names, shallow=False)[1:])
    else:
        differs = not any(name.startswith(("/", ".", "~")) for name in (stated, base_model))  # two Hub names
    if differs:
        raise UserError(
            f"it was trained on {stated}, not on {base_model}. If those are the same weights, change the name in {file}"
        )
    logger.warning("%s was trained on %s, which is taken to be the same model as %s.", file.parent, stated, base_model)
