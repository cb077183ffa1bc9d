"""Reads the records of a file or a data set, and knows a file's format by its content before its name."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, cast

from tinsmith.core.errors import UserError
from tinsmith.data.readers.arrow import parquet_records
from tinsmith.data.readers.csv_file import delimited_records
from tinsmith.data.readers.harbor_tasks import task_folders, task_records
from tinsmith.data.readers.hf_datasets import dataset_records, text_files
from tinsmith.data.readers.json_file import json_records
from tinsmith.data.readers.locations import existing_path, on_hub, parse_name_and_split
from tinsmith.data.readers.options import ReadOptions
from tinsmith.data.readers.text_encoding import open_text
from tinsmith.data.record import Record, Scanned

_FORMATS = "Data is JSON Lines, JSON, CSV, TSV or Parquet"
_MISTAKES = {
    b"PK\x03\x04": "an Excel workbook or another zip archive. Save the sheet as CSV UTF-8, "
    "or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "a web page, not the data. Download the raw file",
    b"<html": "a web page, not the data. Download the raw file",
    b"<?xml": f"an XML document. {_FORMATS}",
    b"%PDF-": f"a PDF document. {_FORMATS}",
    b"SQLite format 3": f"a database. {_FORMATS}",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file. Name the folder of its data set, or save it as Parquet",
}
_MISTAKEN_SUFFIXES = {
    ".toml": "a TOML file, not data. A run's config goes to `tinsmith train` or `tinsmith check`",
    ".yaml": "a YAML file",
    ".yml": "a YAML file",
    ".py": "a Python program",
    ".pkl": "a pickle",
    ".pickle": "a pickle",
    ".npy": "a NumPy array",
}
_SNIFFED_CHARACTERS = 4096


def read_records(source: str, *, expected: Collection[str] = ()) -> Iterator[Record]:
    """Yields the records of a source that has no settings, and raises at the first that cannot be read."""
    for scanned in scan_records(source, ReadOptions(expected=expected)):
        if isinstance(scanned, UserError):
            raise scanned
        yield scanned


def scan_records(source: str, options: ReadOptions) -> Iterator[Scanned]:
    """`source` is a file, or `name[:split]` of a data set on the Hub or in a folder. It must have a record."""
    name, split = parse_name_and_split(source)
    subset = options.subset
    if on_hub(source):
        records = dataset_records(name, split, options)
    elif existing_path(name).is_dir():
        records = _folder_records(str(existing_path(name).resolve()), split, options)
    elif subset or split:
        raise UserError(
            f"{name} is one file, so it has no {'subset' if subset else 'split'} "
            f"{subset or split!r}"
        )
    else:
        records = _file_records(existing_path(name), options)
    first = next(records, None)
    if first is None:
        raise UserError(f"{source} has no rows")
    yield first
    yield from records


def _folder_records(folder: str, split: str | None, options: ReadOptions) -> Iterator[Scanned]:
    """`datasets` would guess the types in a text file, and read 007 as 7, so it only says which files to read."""
    tasks = task_folders(Path(folder))
    if tasks:
        if options.subset or split:
            raise UserError(
                f"{folder} holds Harbor tasks, "
                f"so it has no subset or split {options.subset or split!r}"
            )
        options.refuse_encoding(folder)
        yield from task_records(tasks)
        return
    files = text_files(folder, split, options)
    if not files:
        yield from dataset_records(folder, split, options)
    for file in files:
        try:
            yield from _file_records(Path(file), options)
        except UserError as error:
            yield error


def _file_records(path: Path, options: ReadOptions) -> Iterator[Scanned]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with _open_bytes(path) as content:
        start = _start_of(content, 100)
        for signature, mistake in _MISTAKES.items():
            if start.lstrip().lower().startswith(signature.lower()):
                raise UserError(f"{path} is {mistake}")
        if suffix in _MISTAKEN_SUFFIXES:
            raise UserError(f"{path} is {_MISTAKEN_SUFFIXES[suffix]}. {_FORMATS}")
        if start.startswith(b"PAR1") or suffix == ".parquet":
            options.refuse_encoding(str(path))
            yield from parquet_records(content, str(path), options)
        else:
            with open_text(content, str(path), options) as text:
                yield from _text_records(text, str(path), suffix, options)


def _text_records(text: IO[str], file: str, suffix: str, options: ReadOptions) -> Iterator[Scanned]:
    start = text.read(_SNIFFED_CHARACTERS)
    text.seek(0)
    fence = re.match(r"\s*```", start)
    if fence:
        line = fence[0].count("\n") + 1
        raise UserError(
            f"{file}, line {line}: this is a Markdown code fence. Remove it, "
            "and the one that closes it"
        )
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', start):
        return json_records(text, file, options)
    return delimited_records(text, file, suffix, options)


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Gives a file's content, unpacked if it is gzip, as a stream that can seek."""
    try:
        with path.open("rb") as opened:
            content: IO[bytes] = opened if opened.seekable() else io.BytesIO(opened.read())
            if _start_of(content, 2) == b"\x1f\x8b":
                content = cast(IO[bytes], gzip.GzipFile(fileobj=content))
            yield content
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"{path} cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from None


def _start_of(content: IO[bytes], size: int) -> bytes:
    start = content.read(size)
    content.seek(0)
    return start
