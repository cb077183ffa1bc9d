"""Users' API keys, and the secret with which the server signs tokens and links.

They are files in the data folder, so that `tinsmith keys` can change them while a server holds the
database's lock.
"""

import contextlib
import hashlib
import logging
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
from pydantic import BaseModel

from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.formats.json_files import read_json
from tinsmith.system.files import replace_file
from tinsmith.system.permissions import PRIVATE_FILE, PRIVATE_FOLDER

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_USER_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_SECRET_BYTES = 32


class ApiKey(BaseModel, frozen=True):
    """The stored record of one key, which does not include the key's text."""

    id: int
    user: str
    sha256: str  # A key is 256 random bits, so a slow hash would add nothing.
    created_at: float
    revoked_at: float | None = None


class _KeysFileVersion(BaseModel):
    format_version: int = _FORMAT_VERSION


class _KeysFile(_KeysFileVersion):
    keys: list[ApiKey]


class KeyStore:
    """The keys in `keys.json`, which is read again whenever it has changed.

    If the file is lost or damaged while a server runs, no key is accepted.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / "keys.json"
        self._loaded_signature = self._file_signature()
        self._required = self._loaded_signature is not None
        self._active_by_digest = _active_by_digest(self.all())

    @property
    def required(self) -> bool:
        """Whether clients need a key, which is so once any key has been created."""
        if not self._required:
            self._refresh()
        return self._required

    def find(self, text: str) -> ApiKey | None:
        """Returns the key that has this text, or None if there is none or it is revoked."""
        return self.find_by_digest(_digest(text))

    def find_by_digest(self, sha256: str) -> ApiKey | None:
        """Returns the key that has this digest, or None if there is none or it is revoked."""
        self._refresh()
        return self._active_by_digest.get(sha256)

    def all(self) -> list[ApiKey]:
        """Reads all keys from the file, including those that are revoked."""
        if self._file_signature() is None:
            return []
        version = read_json(self._file, _KeysFileVersion).format_version
        if version > _FORMAT_VERSION:
            raise UserError(
                f"{self._file.name} has format {version}, from a newer release of Tinsmith"
            )
        return read_json(self._file, _KeysFile).keys

    def create(self, user: str) -> tuple[ApiKey, str]:
        """Creates a key. Returns its record and its text, which is not stored anywhere."""
        if not _USER_NAME.fullmatch(user):
            raise UserError(
                "a user's name is 1 to 64 of a-z, 0-9, '.', '_' and '-', such as team-a, "
                f"not {user!r}"
            )
        text = f"tml-{secrets.token_urlsafe(_SECRET_BYTES)}"
        with self._editing() as keys:
            key_id = max((key.id for key in keys), default=0) + 1
            new_key = ApiKey(id=key_id, user=user, sha256=_digest(text), created_at=time.time())
            keys.append(new_key)
        return new_key, text

    def revoke(self, key_id: int) -> ApiKey:
        """Revokes a key and returns its record, or raises `UserError` if there is no such key."""
        with self._editing() as keys:
            for index, key in enumerate(keys):
                if key.id == key_id:
                    revoked_at = key.revoked_at or time.time()
                    keys[index] = key.model_copy(update={"revoked_at": revoked_at})
                    return keys[index]
            raise UserError(
                f"there is no key {key_id} in {self._file.parent}. "
                "`tinsmith keys list` shows their ids"
            )

    @contextlib.contextmanager
    def _editing(self) -> Iterator[list[ApiKey]]:
        """Yields the list of keys under a lock, and then writes it back."""
        with translate_os_errors(f"cannot write {self._file}"):
            self._file.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            with filelock.FileLock(self._file.with_suffix(".lock")):
                keys = self.all()
                yield keys
                content = _KeysFile(keys=keys).model_dump_json(indent=2).encode()
                replace_file(self._file, [content], PRIVATE_FILE)

    def _refresh(self) -> None:
        signature = self._file_signature()
        if signature == self._loaded_signature:
            return
        self._loaded_signature = signature
        self._required = True
        self._active_by_digest = {}
        try:
            self._active_by_digest = _active_by_digest(self.all())
        except UserError as error:
            logger.error("No key will be accepted, because %s", error)
            if isinstance(error.__cause__, OSError):
                # A shortage of descriptors, say, will pass. No file has this signature, so the
                # next call reads the file again.
                self._loaded_signature = ()

    def _file_signature(self) -> tuple[int, ...] | None:
        """Returns a value that changes whenever the file does, or None if there is no file."""
        with translate_os_errors(f"{self._file.name} cannot be read", hide_paths=True):
            try:
                status = self._file.stat()
            except (FileNotFoundError, NotADirectoryError):
                return None
        return status.st_ino, status.st_ctime_ns, status.st_size


def signing_secret(folder: Path) -> bytes:
    """Returns the data folder's secret. It is created once, so that tokens outlive a restart."""
    file = folder / "secret"
    with translate_os_errors(f"cannot use {file}"):
        if not file.exists():
            replace_file(file, [secrets.token_bytes(_SECRET_BYTES)], PRIVATE_FILE)
        secret = file.read_bytes()
    if len(secret) != _SECRET_BYTES:
        raise UserError(f"{file} is damaged. Delete it, and the server will make another")
    return secret


def _active_by_digest(keys: list[ApiKey]) -> dict[str, ApiKey]:
    return {key.sha256: key for key in keys if key.revoked_at is None}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
