"""Copies and encrypts a checkpoint's folder, without holding its tensors in memory."""

import errno
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import pyrage  # type: ignore[import-untyped]

from tinsmith.core.errors import UserError
from tinsmith.store.checkpoints import files
from tinsmith.system.files import atomic_folder, link_or_copy

_MAX_RECIPIENTS = 10
_OPTIMIZER_FILES = (files.OPTIMIZER, "optimizer.pt")  # Ours, and that of transformers' `Trainer`.


def checkpoint_files(folder: Path, *, optimizer: bool) -> list[Path]:
    """Returns the files in a checkpoint's folder, with the optimizer's only if it is asked for."""
    return sorted(
        file
        for file in folder.iterdir()
        if file.is_file() and (optimizer or file.name not in _OPTIMIZER_FILES)
    )


def duplicate(source: Path, target: Path, path: str | None, *, optimizer: bool) -> None:
    """Copies a checkpoint, and gives the copy `path` as its `tinker://` path.

    A checkpoint's files never change, so the two share them where the file system allows it.
    """
    with atomic_folder(target) as partial:
        for file in checkpoint_files(source, optimizer=optimizer):
            if file.name == files.MANIFEST:
                changes = {"path": path}
                if not optimizer:
                    changes["optimizer_steps"] = None
                manifest = files.read_manifest(source).model_copy(update=changes)
                files.write_manifest(partial, manifest)
            else:
                link_or_copy(file, partial / file.name)


def encrypt(source: Path, target: Path, public_keys: Sequence[str]) -> None:
    """Writes a copy of a checkpoint in which each file is encrypted with age, as NAME.age."""
    with atomic_folder(target) as partial:
        for file in checkpoint_files(source, optimizer=True):
            encrypted_file = partial / f"{file.name}.age"
            with file.open("rb") as plaintext, encrypted_file.open("wb") as ciphertext:
                try:
                    # `encrypt_file` would be simpler, but it never releases the GIL.
                    pyrage.encrypt_io(plaintext, ciphertext, parse_recipients(public_keys))
                except pyrage.EncryptError as error:
                    raise OSError(errno.EIO, str(error)) from error


def is_encrypted(file_names: Container[str]) -> bool:
    """Returns whether a checkpoint with these files was written by `encrypt`."""
    return f"{files.MANIFEST}.age" in file_names


def parse_recipients(public_keys: Sequence[str]) -> list[Any]:
    """Parses age or SSH public keys into pyrage's recipients, or raises `UserError`."""
    if not 0 < len(public_keys) <= _MAX_RECIPIENTS:
        raise UserError(
            f"age_encryption_recipients must have 1 to {_MAX_RECIPIENTS} keys, "
            f"not {len(public_keys)}"
        )
    recipients = []
    for index, key in enumerate(public_keys):
        key_type = pyrage.x25519 if key.startswith("age1") else pyrage.ssh
        try:
            recipients.append(key_type.Recipient.from_str(key))
        except pyrage.RecipientError:
            # The message does not quote the key, which may be a secret one given by mistake.
            raise UserError(
                f"age_encryption_recipients[{index}] is neither an age nor an SSH public key"
            ) from None
    return recipients
