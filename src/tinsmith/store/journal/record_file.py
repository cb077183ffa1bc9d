"""A file of checksummed records, which is only ever appended to or replaced as a whole.

A record is a frame of fixed size, then a head of JSON, then a body of any bytes.
"""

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

# The head's length, the body's length, the CRC-32 of both, and the CRC-32 of these three fields.
_FRAME = struct.Struct("<IQII")
FRAME_BYTES = _FRAME.size


class JournalRecord(NamedTuple):
    """One record: a JSON object that describes it, and an opaque body."""

    head: dict[str, Any]
    body: bytes = b""


def append(file: Path, record: JournalRecord, *, flush: bool) -> None:
    """Appends a record, or on failure leaves the file as it was.

    Without `flush`, the record outlives the process but may not outlive a power cut.
    """
    with file.open("ab", buffering=0) as stream:
        old_size = stream.tell()
        try:
            for chunk in _encode(record):
                remaining = memoryview(chunk)
                while remaining:
                    written = stream.write(remaining)
                    remaining = remaining[written:]
            if flush:
                os.fsync(stream.fileno())
        except OSError:
            stream.truncate(old_size)
            raise


def replace(file: Path, records: Iterable[JournalRecord]) -> None:
    """Atomically replaces the file's records. They may be read lazily from the file itself."""
    chunks = (chunk for record in records for chunk in _encode(record))
    replace_file(file, chunks, PRIVATE_FILE)


def read(file: Path) -> Iterator[JournalRecord]:
    """Yields the file's records, and truncates a last record that a crash left unfinished.

    Damage anywhere else raises `UserError`.
    """
    with file.open("r+b") as stream:
        size = os.fstat(stream.fileno()).st_size
        while stream.tell() < size:
            start = stream.tell()
            record = _read_record(stream)
            if record:
                yield record
            elif stream.read().strip(b"\0"):  # A power cut can leave zeros at the end.
                raise UserError(f"{file.name} is damaged at byte {start}")
            else:
                stream.truncate(start)
                return


def salvage(file: Path) -> tuple[list[JournalRecord], int]:
    """Returns the intact records of a damaged file, and the number of bytes that belong to none."""
    content = file.read_bytes()
    stream = io.BytesIO(content)
    records = []
    lost_bytes = 0
    while stream.tell() < len(content):
        start = stream.tell()
        record = _read_record(stream)
        if record:
            records.append(record)
        else:
            lost_bytes += 1
            stream.seek(start + 1)
    return records, lost_bytes


def _encode(record: JournalRecord) -> tuple[bytes, bytes]:
    """Returns the frame with the head, and separately the body, which is too large to copy."""
    head = json.dumps(record.head, separators=(",", ":")).encode()
    fields = (len(head), len(record.body), _content_checksum(head, record.body))
    frame_checksum = _frame_checksum(_FRAME.pack(*fields, 0))
    return _FRAME.pack(*fields, frame_checksum) + head, record.body


def _read_record(stream: BinaryIO) -> JournalRecord | None:
    """Reads the next record, or returns None if it is cut short or fails a checksum."""
    frame = stream.read(_FRAME.size)
    if len(frame) < _FRAME.size:
        return None
    head_size, body_size, content_checksum, frame_checksum = _FRAME.unpack(frame)
    if frame_checksum != _frame_checksum(frame):
        return None
    head = stream.read(head_size)
    body = stream.read(body_size)
    if content_checksum != _content_checksum(head, body):
        return None
    return JournalRecord(json.loads(head), body)


def _content_checksum(head: bytes, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(head))


def _frame_checksum(frame: bytes) -> int:
    return zlib.crc32(frame[:-4])
