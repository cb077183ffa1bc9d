"""Small JSON files, as checked types."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from tinsmith.core.errors import check_format_version
from tinsmith.formats.checksums import DamagedError

T = TypeVar("T", bound=BaseModel)


class Versioned(BaseModel):
    format_version: int = Field(ge=1)


def read_json(file: Path, kind: type[T]) -> T:
    try:
        return kind.model_validate_json(file.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise DamagedError(
            f"{file.name} is damaged: {where}{': ' if where else ''}{first['msg']}"
        ) from error
    except UnicodeError as error:
        raise DamagedError(f"{file.name} cannot be read: it is not UTF-8") from error
    except OSError as error:
        raise DamagedError(f"{file.name} cannot be read: {error.strerror}") from error


def read_versioned(file: Path, kind: type[T], newest: int) -> T:
    """The version is read first, because a later release's file may have other fields and yet not be damaged."""
    check_format_version(file.name, read_json(file, Versioned).format_version, newest)
    return read_json(file, kind)


def json_bytes(value: BaseModel) -> bytes:
    return value.model_dump_json(indent=2).encode() + b"\n"
