"""Reads and writes a `ChatFormat`, as JSON and as the files beside a checkpoint or an adapter."""

import dataclasses
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import invalid_fields
from tinsmith.formats import model_files
from tinsmith.formats.checksums import DamagedError
from tinsmith.formats.json_files import read_text

SETTINGS = "chat_format.json"  # It holds every field but the template, which has its own file.
NAMES = (model_files.TEMPLATE, SETTINGS)

_CODEC = TypeAdapter(ChatFormat)


def chat_format_json(chat: ChatFormat) -> str:
    """Returns the fields that are not at their defaults, as JSON."""
    return _CODEC.dump_json(chat, exclude_defaults=True, fallback=str).decode()


def parse_chat_format(text: str | bytes, source: str) -> ChatFormat:
    """Parses the JSON of `chat_format_json`, or raises a `DamagedError` that names its source."""
    try:
        return _CODEC.validate_json(text)
    except ValidationError as error:
        raise DamagedError(f"{source} is damaged: {invalid_fields(error)[0]}") from error


def write_chat_format(folder: Path, chat: ChatFormat) -> None:
    """Writes the template's file and the settings' file, each only if it would not be empty."""
    if chat.template:
        (folder / model_files.TEMPLATE).write_bytes(chat.template.encode())
    settings = dataclasses.replace(chat, template=None)
    if settings != ChatFormat():
        (folder / SETTINGS).write_bytes(chat_format_json(settings).encode() + b"\n")


def read_chat_format(folder: Path) -> ChatFormat:
    """Reads the folder's chat format, which is empty if the folder has neither file."""
    settings = parse_chat_format(_read_if_present(folder / SETTINGS) or "{}", SETTINGS)
    template = _read_if_present(folder / model_files.TEMPLATE)
    return dataclasses.replace(settings, template=template or None)


def _read_if_present(file: Path) -> str:
    return read_text(file) if file.is_file() else ""
