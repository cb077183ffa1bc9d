"""CRC-32 checksums that show whether a file still holds what was written to it.

A safetensors file has its checksum in its own header, so that the checksum stays with it when it
is exported or uploaded alone. The checksum covers the whole file, with `PLACEHOLDER` in its own
place. A JSON object has its checksum under `KEY`. That one covers the other values, and does not
depend on their order or on white space.
"""

import contextlib
import json
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tinsmith.core.errors import UserError, translate_os_errors

KEY = "tinsmith_crc32"  # The checksum's key in a safetensors file's metadata, or in a JSON object.
PLACEHOLDER = "00000000"

_EMBEDDED_CHECKSUM = re.compile(rb'(?<="%s":")[0-9a-f]{8}(?=")' % KEY.encode())
_CHUNK_BYTES = 2**18
_MAX_HEADER_BYTES = 100_000_000  # This is the limit of the safetensors format.


class DamagedError(UserError):
    """A file that Tinsmith wrote is missing, cannot be read, or has changed since."""


def translate_read_errors(file: Path) -> contextlib.AbstractContextManager[None]:
    """Turns an `OSError` in the block into a `DamagedError` that names the file but no folder."""
    return translate_os_errors(f"{file.name} cannot be read", DamagedError, hide_paths=True)


def format_crc(crc: int) -> str:
    return f"{crc:08x}"


def read_header(stream: BinaryIO) -> bytes:
    """Reads the JSON header of a safetensors file, and leaves the stream at the first tensor."""
    length = int.from_bytes(stream.read(8), "little")
    return stream.read(min(length, _MAX_HEADER_BYTES))


def checksum_of(file: Path) -> str:
    """Returns the checksum of a file that was just written. An embedded one is taken on trust."""
    with file.open("rb") as stream:
        embedded, crc = _read_embedded_checksum(file, stream)
        return embedded or _finish_crc(stream, crc)


def verify(file: Path, expected: str | None = None) -> None:
    """Raises `DamagedError` unless the file has the `expected` checksum.

    Without `expected`, the file's embedded checksum is used. A file that has none passes.
    """
    with translate_read_errors(file), file.open("rb") as stream:
        embedded, crc = _read_embedded_checksum(file, stream)
        expected = expected or embedded
        is_intact = expected is None or _finish_crc(stream, crc) == expected
    if not is_intact:
        raise _mismatch_error(file)


def json_checksum(values: Mapping[str, Any], editable: Collection[str] = ()) -> str:
    """Returns the checksum of a JSON object, leaving out the keys that a user may edit."""
    covered = {key: value for key, value in values.items() if key != KEY and key not in editable}
    return format_crc(zlib.crc32(json.dumps(covered, sort_keys=True).encode()))


def json_with_checksum(values: Mapping[str, Any], editable: Collection[str] = ()) -> bytes:
    """Returns the text of a JSON file that has the values, and their checksum under `KEY`."""
    content = {**values, KEY: json_checksum(values, editable)}
    return json.dumps(content, indent=2).encode() + b"\n"


def verify_json(file: Path, editable: Collection[str] = (), expected: str | None = None) -> None:
    """Raises `DamagedError` unless the file's JSON object has the `expected` checksum.

    Without `expected`, the checksum under `KEY` is used. An object that has none passes.
    """
    try:
        with translate_read_errors(file):
            values = json.loads(file.read_bytes())
    except ValueError as error:
        raise _mismatch_error(file) from error
    if not isinstance(values, dict):
        raise _mismatch_error(file)
    expected = expected or values.get(KEY)
    if expected is not None and expected != json_checksum(values, editable):
        raise _mismatch_error(file)


def _mismatch_error(file: Path) -> DamagedError:
    return DamagedError(
        f"{file.name} is damaged: it does not have the checksum that it was saved with"
    )


def _read_embedded_checksum(file: Path, stream: BinaryIO) -> tuple[str | None, int]:
    """Returns the checksum in a safetensors header, and the CRC of the bytes read to find it."""
    if file.suffix != ".safetensors":
        return None, 0
    header = read_header(stream)
    stream.seek(0)
    length_and_header = stream.read(8 + len(header))
    match = _EMBEDDED_CHECKSUM.search(length_and_header)
    embedded = match[0].decode() if match else None
    crc = zlib.crc32(_EMBEDDED_CHECKSUM.sub(PLACEHOLDER.encode(), length_and_header))
    return embedded, crc


def _finish_crc(stream: BinaryIO, crc: int) -> str:
    """Continues a CRC over the rest of the stream, and returns it as text."""
    while chunk := stream.read(_CHUNK_BYTES):
        crc = zlib.crc32(chunk, crc)
    return format_crc(crc)
