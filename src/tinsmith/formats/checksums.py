"""Checksums that show whether a file still holds what was written to it.

A safetensors file has its checksum in its own header, so that it keeps it when it is exported or uploaded alone. That
checksum is of the whole file with a blank in its own place. A JSON file has its own as a key, which is of its
other values, whatever their layout.
"""

import json
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tinsmith.core.errors import UserError

KEY = "tinsmith_crc32"  # in a safetensors file's metadata, or in a JSON object
BLANK = "00000000"

_OWN_CHECKSUM = re.compile(rb'(?<="%s":")[0-9a-f]{8}(?=")' % KEY.encode())
_CHUNK_BYTES = 2**18
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


class DamagedError(UserError):
    """A file that we wrote is missing, cannot be read, or has changed since."""


def as_text(crc: int) -> str:
    return f"{crc:08x}"


def read_header(stream: BinaryIO) -> bytes:
    """Reads the JSON header of a safetensors file, and leaves the stream at the first tensor."""
    length = int.from_bytes(stream.read(8), "little")
    return stream.read(min(length, _MAX_HEADER_BYTES))


def checksum_of(file: Path) -> str:
    """Returns the checksum of a file that has just been written. One that states it is not read again."""
    with file.open("rb") as stream:
        stated, crc = _read_start(file, stream)
        return stated or _read_rest(stream, crc)


def verify(file: Path, expected: str | None = None) -> None:
    """Raises `DamagedError` unless the file has the `expected` checksum, or else the one that it states, if any."""
    try:
        with file.open("rb") as stream:
            stated, crc = _read_start(file, stream)
            expected = expected or stated
            is_whole = expected is None or _read_rest(stream, crc) == expected
    except OSError as error:
        raise DamagedError(f"{file.name} cannot be read: {error.strerror}") from error
    if not is_whole:
        raise _changed(file)


def json_checksum(values: Mapping[str, Any], editable: Collection[str] = ()) -> str:
    """Returns the checksum of a JSON object, without the keys that a user may edit."""
    covered = {key: value for key, value in values.items() if key != KEY and key not in editable}
    return as_text(zlib.crc32(json.dumps(covered, sort_keys=True).encode()))


def sealed_json(values: Mapping[str, Any], editable: Collection[str] = ()) -> bytes:
    """Returns the text of a JSON file that states its own checksum."""
    return json.dumps({**values, KEY: json_checksum(values, editable)}, indent=2).encode() + b"\n"


def verify_json(file: Path, editable: Collection[str] = (), expected: str | None = None) -> None:
    """Does for a JSON object what `verify` does."""
    try:
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise DamagedError(f"{file.name} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise _changed(file) from error
    if not isinstance(values, dict):
        raise _changed(file)
    if (expected or values.get(KEY)) not in (None, json_checksum(values, editable)):
        raise _changed(file)


def _changed(file: Path) -> DamagedError:
    return DamagedError(
        f"{file.name} is damaged: it does not have the checksum that it was saved with"
    )


def _read_start(file: Path, stream: BinaryIO) -> tuple[str | None, int]:
    """Returns the checksum that the file states, and the CRC of the bytes that were read to find it."""
    if file.suffix != ".safetensors":
        return None, 0
    header = read_header(stream)
    stream.seek(0)
    start = stream.read(8 + len(header))
    stated = _OWN_CHECKSUM.search(start)
    return stated[0].decode() if stated else None, zlib.crc32(
        _OWN_CHECKSUM.sub(BLANK.encode(), start)
    )


def _read_rest(stream: BinaryIO, crc: int) -> str:
    for chunk in iter(lambda: stream.read(_CHUNK_BYTES), b""):
        crc = zlib.crc32(chunk, crc)
    return as_text(crc)
