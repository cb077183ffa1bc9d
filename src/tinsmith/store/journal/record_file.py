"""A file of checksummed records that is only appended to, or replaced whole."""

import io
import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tinsmith.core.errors import UserError
from tinsmith.system.files import replace_file
from tinsmith.system.permissions import PRIVATE_FILE

_FRAME = struct.Struct(
    "<IQII"
)  # the lengths of the head and the body, their CRC-32, and that of these three
FRAME_BYTES = _FRAME.size


class JournalRecord(NamedTuple):
    head: dict[str, Any]
    body: bytes = b""


def append(file: Path, record: JournalRecord, *, flush: bool) -> None:
    """If this fails, the file is as it was. Unflushed, a record outlasts the process but perhaps not the power."""
    with file.open("ab", buffering=0) as out:
        end = out.tell()
        try:
            for part in _parts(record):
                rest = memoryview(part)
                while rest:
                    rest = rest[out.write(rest) :]
            if flush:
                os.fsync(out.fileno())
        except OSError:
            out.truncate(end)
            raise


def replace(file: Path, records: Iterable[JournalRecord]) -> None:
    """`records` may be read from the file itself."""
    replace_file(file, (part for record in records for part in _parts(record)), PRIVATE_FILE)


def read(file: Path) -> Iterator[JournalRecord]:
    """Cuts off a last record that a crash left unfinished. Raises `UserError` for damage anywhere else."""
    with file.open("r+b") as source:
        size = os.fstat(source.fileno()).st_size
        while (start := source.tell()) < size:
            if record := _next(source):
                yield record
            elif source.read().strip(b"\0"):  # a power cut can leave zeros
                raise UserError(f"{file.name} is damaged at byte {start}")
            else:
                source.truncate(start)
                return


def salvage(file: Path) -> tuple[list[JournalRecord], int]:
    """Returns the whole records of a damaged file, and the number of bytes that belong to none."""
    content = file.read_bytes()
    source = io.BytesIO(content)
    records = []
    lost_bytes = 0
    while source.tell() < len(content):
        start = source.tell()
        record = _next(source)
        if record:
            records.append(record)
        else:
            lost_bytes += 1
            source.seek(start + 1)
    return records, lost_bytes


def _parts(record: JournalRecord) -> tuple[bytes, bytes]:
    head = json.dumps(record.head, separators=(",", ":")).encode()
    fields = len(head), len(record.body), zlib.crc32(record.body, zlib.crc32(head))
    return _FRAME.pack(*fields, _own_checksum(_FRAME.pack(*fields, 0))) + head, record.body


def _next(source: BinaryIO) -> JournalRecord | None:
    frame = source.read(_FRAME.size)
    if len(frame) < _FRAME.size:
        return None
    head_size, body_size, checksum, own_checksum = _FRAME.unpack(frame)
    if own_checksum != _own_checksum(frame):
        return None
    head, body = source.read(head_size), source.read(body_size)
    return (
        JournalRecord(json.loads(head), body)
        if zlib.crc32(body, zlib.crc32(head)) == checksum
        else None
    )


def _own_checksum(frame: bytes) -> int:
    return zlib.crc32(frame[:-4])
