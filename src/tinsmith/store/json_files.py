"""Reads a small JSON file into a checked type."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from tinsmith.core.errors import UserError

T = TypeVar("T", bound=BaseModel)


def read_json(file: Path, kind: type[T]) -> T:
    try:
        return kind.model_validate_json(file.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UserError(f"{file.name} is damaged: {where}{': ' if where else ''}{first['msg']}") from error
    except UnicodeError as error:
        raise UserError(f"{file.name} cannot be read: it is not UTF-8") from error
    except OSError as error:
        raise UserError(f"{file.name} cannot be read: {error.strerror}") from error
