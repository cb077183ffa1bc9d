"""Users' keys, and the secret that the server signs with.

They are files in the data folder, so that a command can change them while a server holds the database.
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

from tinsmith.core.errors import UserError
from tinsmith.formats.json_files import read_json
from tinsmith.system.files import replace_file
from tinsmith.system.permissions import PRIVATE_FILE, PRIVATE_FOLDER

logger = logging.getLogger(__name__)

_FORMAT = 1
_USER = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_SECRET_BYTES = 32


class ApiKey(BaseModel, frozen=True):
    id: int
    user: str
    sha256: str  # a key is 256 random bits, so a slow hash would add nothing
    created_at: float
    revoked_at: float | None = None


class _Version(BaseModel):
    format_version: int = _FORMAT


class _Contents(_Version):
    keys: list[ApiKey]


class KeyStore:
    """Each question is answered from the file as it is now. If it is lost or damaged meanwhile, no key works."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "keys.json"
        self._stamp = self._current_stamp()
        self._required = self._stamp is not None
        self._live = _live(self.all())

    @property
    def required(self) -> bool:
        """Whether a key has ever been made."""
        if not self._required:
            self._refresh()
        return self._required

    def find(self, text: str) -> ApiKey | None:
        """The key that has this text, unless it is revoked."""
        return self.find_by_digest(_digest(text))

    def find_by_digest(self, sha256: str) -> ApiKey | None:
        self._refresh()
        return self._live.get(sha256)

    def all(self) -> list[ApiKey]:
        if self._current_stamp() is None:
            return []
        if (version := read_json(self._file, _Version).format_version) > _FORMAT:
            raise UserError(
                f"{self._file.name} has format {version}, from a newer release of Tinsmith"
            )
        return read_json(self._file, _Contents).keys

    def create(self, user: str) -> tuple[ApiKey, str]:
        """The new key, and its text, which is kept nowhere."""
        if not _USER.fullmatch(user):
            raise UserError(
                "a user's name is 1 to 64 of a-z, 0-9, '.', '_' and '-', such as team-a, "
                f"not {user!r}"
            )
        text = f"tml-{secrets.token_urlsafe(_SECRET_BYTES)}"
        with self._editing() as keys:
            number = max((key.id for key in keys), default=0) + 1
            keys.append(ApiKey(id=number, user=user, sha256=_digest(text), created_at=time.time()))
        return keys[-1], text

    def revoke(self, key_id: int) -> ApiKey:
        with self._editing() as keys:
            for index, key in enumerate(keys):
                if key.id == key_id:
                    keys[index] = key.model_copy(
                        update={"revoked_at": key.revoked_at or time.time()}
                    )
                    return keys[index]
            raise UserError(
                f"there is no key {key_id} in {self._file.parent}. "
                "`tinsmith keys list` shows their ids"
            )

    @contextlib.contextmanager
    def _editing(self) -> Iterator[list[ApiKey]]:
        try:
            self._file.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            with filelock.FileLock(self._file.with_suffix(".lock")):
                yield (keys := self.all())
                replace_file(
                    self._file,
                    [_Contents(keys=keys).model_dump_json(indent=2).encode()],
                    PRIVATE_FILE,
                )
        except OSError as error:
            raise UserError(f"cannot write {self._file}: {error.strerror}") from error

    def _refresh(self) -> None:
        if (stamp := self._current_stamp()) != self._stamp:
            self._stamp, self._required, self._live = stamp, True, {}
            try:
                self._live = _live(self.all())
            except UserError as error:
                logger.error("No key will be accepted, because %s", error)
                if isinstance(
                    error.__cause__, OSError
                ):  # such as a shortage of descriptors, which passes
                    self._stamp = ()

    def _current_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._file.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UserError(f"{self._file.name} cannot be read: {error.strerror}") from error
        return status.st_ino, status.st_ctime_ns, status.st_size


def signing_secret(folder: Path) -> bytes:
    """Made at the first start and then kept, so that tokens and links outlive a restart."""
    file = folder / "secret"
    try:
        if not file.exists():
            replace_file(file, [secrets.token_bytes(_SECRET_BYTES)], PRIVATE_FILE)
        secret = file.read_bytes()
    except OSError as error:
        raise UserError(f"cannot use {file}: {error.strerror}") from error
    if len(secret) != _SECRET_BYTES:
        raise UserError(f"{file} is damaged. Delete it, and the server will make another")
    return secret


def _live(keys: list[ApiKey]) -> dict[str, ApiKey]:
    return {key.sha256: key for key in keys if key.revoked_at is None}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
