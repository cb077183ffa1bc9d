"""The files in which a checkpoint or an adapter keeps its `ChatFormat`, and its form as JSON."""

import dataclasses
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tinsmith.core.chat_format import ChatFormat
from tinsmith.formats import model_files
from tinsmith.formats.checksums import DamagedError

SETTINGS = "chat_format.json"  # all but the template
NAMES = (model_files.TEMPLATE, SETTINGS)

_CODEC = TypeAdapter(ChatFormat)


def chat_format_json(chat: ChatFormat) -> str:
    return _CODEC.dump_json(chat, exclude_defaults=True, fallback=str).decode()


def parse_chat_format(text: str | bytes, where: str) -> ChatFormat:
    try:
        return _CODEC.validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise DamagedError(
            f"{where} is damaged: {': '.join([*map(str, first['loc']), first['msg']])}"
        ) from error


def write_chat_format(folder: Path, chat: ChatFormat) -> None:
    """Writes only the files that have something to say."""
    if chat.template:
        (folder / model_files.TEMPLATE).write_bytes(chat.template.encode())
    settings = dataclasses.replace(chat, template=None)
    if settings != ChatFormat():
        (folder / SETTINGS).write_bytes(chat_format_json(settings).encode() + b"\n")


def read_chat_format(folder: Path) -> ChatFormat:
    """Returns an empty format if the folder has neither file."""
    settings = parse_chat_format(_read_if_present(folder / SETTINGS) or "{}", SETTINGS)
    return dataclasses.replace(
        settings, template=_read_if_present(folder / model_files.TEMPLATE) or None
    )


def _read_if_present(file: Path) -> str:
    if not file.is_file():
        return ""
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise DamagedError(f"{file.name} cannot be read: it is not UTF-8") from error
    except OSError as error:
        raise DamagedError(f"{file.name} cannot be read: {error.strerror}") from error
