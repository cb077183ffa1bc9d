"""Copies, encrypts and inspects a checkpoint's folder without holding its tensors in memory."""

import contextlib
import errno
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyrage  # type: ignore[import-untyped]

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import Weights
from tinsmith.formats import peft_layout
from tinsmith.formats.tensor_files import LazyTensor, open_tensors
from tinsmith.store.checkpoints import files
from tinsmith.system.files import atomic_folder, link_or_copy

_MAX_RECIPIENTS = 10


def checkpoint_files(folder: Path, *, optimizer: bool) -> list[Path]:
    return sorted(
        file
        for file in folder.iterdir()
        if file.is_file() and (optimizer or file.name != files.OPTIMIZER)
    )


def is_encrypted(names: Container[str]) -> bool:
    return f"{files.MANIFEST}.age" in names


def duplicate(source: Path, folder: Path, path: str | None, *, optimizer: bool) -> None:
    """Files never change, so the two folders share them where the file system allows."""
    with atomic_folder(folder) as partial:
        for file in checkpoint_files(source, optimizer=optimizer):
            if file.name == files.MANIFEST:
                changes = {"path": path} | ({} if optimizer else {"optimizer_steps": None})
                manifest = files.read_manifest(source).model_copy(update=changes)
                files.write_manifest(partial, manifest)
            else:
                link_or_copy(file, partial / file.name)


def parse_recipients(keys: Sequence[str]) -> list[Any]:
    if not 0 < len(keys) <= _MAX_RECIPIENTS:
        raise UserError(
            f"age_encryption_recipients must have 1 to {_MAX_RECIPIENTS} keys, not {len(keys)}"
        )
    recipients = []
    for index, key in enumerate(keys):
        try:
            recipients.append(
                (pyrage.x25519 if key.startswith("age1") else pyrage.ssh).Recipient.from_str(key)
            )
        except pyrage.RecipientError:  # not quoted, because it may be a secret key given by mistake
            raise UserError(
                f"age_encryption_recipients[{index}] is neither an age nor an SSH public key"
            ) from None
    return recipients


def encrypt(source: Path, folder: Path, keys: Sequence[str]) -> None:
    with atomic_folder(folder) as partial:
        for file in checkpoint_files(source, optimizer=True):
            with file.open("rb") as plain, (partial / f"{file.name}.age").open("wb") as sealed:
                try:
                    pyrage.encrypt_io(
                        plain, sealed, parse_recipients(keys)
                    )  # encrypt_file never releases the GIL
                except pyrage.EncryptError as error:
                    raise OSError(errno.EIO, str(error)) from error


def outline(folder: Path) -> Weights:
    """Constants that take no memory, and fit a model exactly when the folder's weights do. It verifies no checksum."""

    def constant(name: str, tensor: LazyTensor) -> Array:
        acts = (
            name.endswith(peft_layout.B) and tensor.load().any()
        )  # a factor of zeros needs no layer to fit
        return np.broadcast_to(np.float32(acts), tensor.shape)

    manifest = files.read_manifest(folder)
    with contextlib.ExitStack() as stack:
        stored = stack.enter_context(files.open_weights(folder, manifest, verify=False))
        if manifest.spec.value_head:
            stored |= stack.enter_context(open_tensors(folder / files.VALUE))
        constants = {name: constant(name, tensor) for name, tensor in stored.items()}
        return Weights(
            files.stored_spec(manifest, stored),
            constants,
            base_fingerprint=manifest.base_fingerprint,
        )
