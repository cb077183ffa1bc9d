"""Reads and writes small JSON files as pydantic models, and writes JSON Lines."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tinsmith.core.errors import check_format_version, invalid_fields
from tinsmith.formats.checksums import DamagedError, translate_read_errors

Model = TypeVar("Model", bound=BaseModel)


class Versioned(BaseModel):
    """The base of a stored JSON object that states the version of its format."""

    format_version: int = Field(ge=1)


def read_text(file: Path) -> str:
    """Reads a UTF-8 file, with or without a byte order mark, or raises `DamagedError`."""
    try:
        with translate_read_errors(file):
            return file.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise DamagedError(f"{file.name} cannot be read: it is not UTF-8") from error


def read_json(file: Path, model: type[Model]) -> Model:
    """Reads a JSON file as an instance of the model, or raises `DamagedError`."""
    try:
        return model.model_validate_json(read_text(file))
    except ValidationError as error:
        raise DamagedError(f"{file.name} is damaged: {invalid_fields(error)[0]}") from error


def read_versioned(file: Path, model: type[Model], newest: int) -> Model:
    """Reads a JSON file like `read_json`, and rejects a format version above `newest`.

    The version is read first, because a later release's file may have other fields without being
    damaged.
    """
    version = read_json(file, Versioned).format_version
    check_format_version(file.name, version, newest)
    return read_json(file, model)


def json_bytes(value: BaseModel) -> bytes:
    return value.model_dump_json(indent=2).encode() + b"\n"


def json_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Returns the rows as JSON Lines. A value that JSON lacks is written as its string."""
    lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    # This error handler spells half of a surrogate pair just as JSON's own escape does.
    return "".join(lines).encode(errors="backslashreplace")
