"""Reads the records of a file or a data set, and knows a file's format by its content before its name."""

import gzip
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from tinsmith.core.errors import UserError
from tinsmith.data.arrow import dataset_records, parquet_records, text_files
from tinsmith.data.delimited import delimited_records
from tinsmith.data.encodings import decode
from tinsmith.data.json_values import json_records
from tinsmith.data.locations import existing_path, on_hub, split_off
from tinsmith.data.record import Record
from tinsmith.data.task_folders import task_folders, task_records

_MISTAKES = {
    b"PK\x03\x04": "an Excel workbook or another zip archive. Save the sheet as CSV UTF-8, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "a web page, not the data. Download the raw file",
    b"<html": "a web page, not the data. Download the raw file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file. Name the folder of its data set, or save it as Parquet",
}


def read_records(source: str, *, subset: str | None = None, expected: Collection[str] = ()) -> Iterator[Record]:
    """`source` is a file, or `name[:split]` of a data set on the Hub or in a folder. It must have a record.

    `expected` has names of columns, by which the header of a CSV file is told from a title above it.
    """
    name, split = split_off(source)
    if on_hub(source):
        records = dataset_records(name, subset, split)
    elif (path := existing_path(name)).is_dir():
        records = _folder_records(str(path.resolve()), subset, split, expected)
    elif subset or split:
        raise UserError(f"{name} is one file, so it has no {'subset' if subset else 'split'} {subset or split!r}")
    else:
        records = _file_records(path, expected)
    if (first := next(records, None)) is None:
        raise UserError(f"{source} has no rows")
    yield first
    yield from records


def _folder_records(folder: str, subset: str | None, split: str | None, expected: Collection[str]) -> Iterator[Record]:
    """`datasets` would guess the types in a text file, and read 007 as 7, so it only says which files to read."""
    if tasks := task_folders(Path(folder)):
        if subset or split:
            raise UserError(f"{folder} holds Harbor tasks, so it has no subset or split {subset or split!r}")
        return task_records(tasks)
    if files := text_files(folder, subset, split):
        return (record for file in files for record in _file_records(Path(file), expected))
    return dataset_records(folder, subset, split)


def _file_records(path: Path, expected: Collection[str]) -> Iterator[Record]:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    for start, mistake in _MISTAKES.items():
        if content[:100].lstrip().lower().startswith(start.lower()):
            raise UserError(f"{path} is {mistake}")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if content.startswith(b"PAR1") or suffix == ".parquet":
        return parquet_records(content, str(path))
    text = decode(content, str(path))
    if fence := re.match(r"\s*```", text):
        line = fence[0].count("\n") + 1
        raise UserError(f"{path}, line {line}: this is a Markdown code fence. Remove it, and the one that closes it")
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return json_records(text, str(path), expected)
    return delimited_records(text, str(path), expected, "\t" if suffix == ".tsv" else ",")
