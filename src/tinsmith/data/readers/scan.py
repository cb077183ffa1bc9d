"""Chooses the reader for a file, a folder or a Hub data set. A file's content outranks its name."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, cast

from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.data.readers.arrow import parquet_records
from tinsmith.data.readers.csv_file import csv_records
from tinsmith.data.readers.harbor_tasks import task_folders, task_records
from tinsmith.data.readers.hf_datasets import dataset_records, text_files
from tinsmith.data.readers.json_file import json_records
from tinsmith.data.readers.locations import existing_path, is_on_hub, parse_name_and_split
from tinsmith.data.readers.options import ReadOptions
from tinsmith.data.readers.text_encoding import open_text
from tinsmith.data.record import Record, RecordOrError

_SUPPORTED_FORMATS = "Data is JSON Lines, JSON, CSV, TSV or Parquet"
# What to tell a user who names a file of another kind, by the bytes that it starts with.
_UNSUPPORTED_SIGNATURES = {
    b"PK\x03\x04": (
        "an Excel workbook or another zip archive. Save the sheet as CSV UTF-8, "
        "or unpack the archive"
    ),
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "a web page, not the data. Download the raw file",
    b"<html": "a web page, not the data. Download the raw file",
    b"<?xml": f"an XML document. {_SUPPORTED_FORMATS}",
    b"%PDF-": f"a PDF document. {_SUPPORTED_FORMATS}",
    b"SQLite format 3": f"a database. {_SUPPORTED_FORMATS}",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file. Name the folder of its data set, or save it as Parquet",
}
_UNSUPPORTED_SUFFIXES = {
    ".toml": "a TOML file, not data. A run's config goes to `tinsmith train` or `tinsmith check`",
    ".yaml": "a YAML file",
    ".yml": "a YAML file",
    ".py": "a Python program",
    ".pkl": "a pickle",
    ".pickle": "a pickle",
    ".npy": "a NumPy array",
}
_GZIP_SIGNATURE = b"\x1f\x8b"
_PARQUET_SIGNATURE = b"PAR1"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_SNIFFED_BYTES = 100
_SNIFFED_CHARACTERS = 4096


def read_records(source: str, *, expected: Collection[str] = ()) -> Iterator[Record]:
    """Yields the records of a source that has no settings, and raises at the first bad one.

    `expected` has the names of columns by which a table's header is recognised.
    """
    for record in scan_records(source, ReadOptions(expected_columns=expected)):
        if isinstance(record, UserError):
            raise record
        yield record


def scan_records(source: str, options: ReadOptions) -> Iterator[RecordOrError]:
    """Yields the rows of a file, or of `name[:split]` on the Hub or in a folder.

    Raises `UserError` if the source has no rows.
    """
    name, split = parse_name_and_split(source)
    if is_on_hub(source):
        records = dataset_records(name, split, options)
    else:
        records = _local_records(name, split, options)
    first = next(records, None)
    if first is None:
        raise UserError(f"{source} has no rows")
    yield first
    yield from records


def _local_records(name: str, split: str | None, options: ReadOptions) -> Iterator[RecordOrError]:
    path = existing_path(name)
    if path.is_dir():
        return _folder_records(str(path.resolve()), split, options)
    if options.subset:
        raise UserError(f"{name} is one file, so it has no subset {options.subset!r}")
    if split:
        raise UserError(f"{name} is one file, so it has no split {split!r}")
    return _file_records(path, options)


def _folder_records(
    folder: str, split: str | None, options: ReadOptions
) -> Iterator[RecordOrError]:
    """Yields the rows of a folder of Harbor tasks, or of a data set's folder."""
    tasks = task_folders(Path(folder))
    if tasks:
        if options.subset or split:
            raise UserError(
                f"{folder} holds Harbor tasks, "
                f"so it has no subset or split {options.subset or split!r}"
            )
        options.reject_encoding(folder)
        yield from task_records(tasks)
        return
    # `datasets` would guess the types in a text file and read 007 as 7. So for such files it only
    # says which belong to the split, and our own readers read them.
    files = text_files(folder, split, options)
    if not files:
        yield from dataset_records(folder, split, options)
    for file in files:
        try:
            yield from _file_records(Path(file), options)
        except UserError as error:
            yield error


def _file_records(path: Path, options: ReadOptions) -> Iterator[RecordOrError]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with _open_bytes(path) as content:
        start = _peek(content, _SNIFFED_BYTES)
        _reject_unsupported_format(path, start, suffix)
        if start.startswith(_PARQUET_SIGNATURE) or suffix == ".parquet":
            options.reject_encoding(str(path))
            yield from parquet_records(content, str(path), options)
        else:
            with open_text(content, str(path), options) as text:
                yield from _text_records(text, str(path), suffix, options)


def _reject_unsupported_format(path: Path, start: bytes, suffix: str) -> None:
    lowercase_start = start.lstrip().lower()
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if lowercase_start.startswith(signature.lower()):
            raise UserError(f"{path} is {description}")
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"{path} is {_UNSUPPORTED_SUFFIXES[suffix]}. {_SUPPORTED_FORMATS}")


def _text_records(
    text: IO[str], file: str, suffix: str, options: ReadOptions
) -> Iterator[RecordOrError]:
    start = text.read(_SNIFFED_CHARACTERS)
    text.seek(0)
    fence = re.match(r"\s*```", start)
    if fence:
        line = fence[0].count("\n") + 1
        raise UserError(
            f"{file}, line {line}: this is a Markdown code fence. Remove it, "
            "and the one that closes it"
        )
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(start):
        return json_records(text, file, options)
    return csv_records(text, file, suffix, options)


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file as a seekable stream, which is decompressed if the file is gzip."""
    failure = f"{path} cannot be read"
    with translate_os_errors(failure), path.open("rb") as file:
        content: IO[bytes] = file if file.seekable() else io.BytesIO(file.read())
        if _peek(content, len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE:
            content = cast(IO[bytes], gzip.GzipFile(fileobj=content))
        try:
            yield content
        except (EOFError, zlib.error) as error:  # The gzip data is cut short or damaged.
            raise UserError(f"{failure}: {error}") from None


def _peek(content: IO[bytes], size: int) -> bytes:
    start = content.read(size)
    content.seek(0)
    return start
