"""The `tinker://` path that names a checkpoint, and the options with which one is saved."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

from tinsmith.core import limits
from tinsmith.core.errors import UserError

# Only `weights` holds the optimizer. `external_weights` is for download, and may be encrypted.
CheckpointKind: TypeAlias = Literal["weights", "sampler_weights", "external_weights"]

_PATH = re.compile(r"tinker://([^/]+)/(weights|sampler_weights|external_weights)/([^/]+)")


@dataclass(frozen=True)
class CheckpointPath:
    """The parts of `tinker://RUN/KIND/NAME`. A bad name raises `UserError`."""

    run: str
    kind: CheckpointKind
    name: str

    def __post_init__(self) -> None:
        name = self.name
        if not 0 < len(name) <= limits.MAX_NAME_LENGTH:
            raise UserError(
                f"a checkpoint name must have 1 to {limits.MAX_NAME_LENGTH} characters, "
                f"not {len(name)}"
            )
        if ".." in name or "/" in name or "\\" in name or not name.isprintable():
            raise UserError(
                f"checkpoint name {name!r} must not contain '..', slashes or control characters"
            )

    def __str__(self) -> str:
        return f"tinker://{self.run}/{self.kind}/{self.name}"

    @classmethod
    def parse(cls, text: str) -> "CheckpointPath":
        """Splits a `tinker://` path into its parts, or raises `UserError`."""
        match = _PATH.fullmatch(text)
        if not match or not text.isprintable():
            raise UserError(
                f"path {text!r} is not tinker://RUN/KIND/NAME, "
                "where KIND is weights, sampler_weights or external_weights"
            )
        run, kind, name = match.groups()
        return cls(run, cast(CheckpointKind, kind), name)


@dataclass(frozen=True)
class SaveOptions:
    """The options of a request to save a checkpoint."""

    overwrite: bool = False
    ttl_seconds: int | None = None
    metadata: Mapping[str, str] | None = None
    # The public keys to encrypt the files to, with age.
    recipients: tuple[str, ...] | None = None
    # The id to give the checkpoint. A save that is repeated with the same id happens only once.
    id: str | None = None

    def __post_init__(self) -> None:
        check_ttl(self.ttl_seconds)
        if self.id is not None and not re.fullmatch("[0-9a-f]{32}", self.id):
            raise ValueError(f"a checkpoint's id must be 32 hex digits, not {self.id!r}")


def check_ttl(seconds: int | None) -> None:
    """Raises `UserError` if a checkpoint's time to live is out of range. None means for ever."""
    if seconds is not None and not limits.MIN_TTL_SECONDS <= seconds <= limits.MAX_TTL_SECONDS:
        raise UserError(f"ttl_seconds must be between one hour and ten years, not {seconds}")
