"""Reads what Arrow holds: Parquet files, and data sets of the `datasets` library."""

import contextlib
import datetime
import decimal
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tinsmith.core.errors import UserError, refuse_unknown
from tinsmith.data.record import Record

_BATCH_ROWS = 1024


def parquet_records(content: bytes, file: str) -> Iterator[Record]:
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        batches = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).iter_batches(_BATCH_ROWS)
        yield from _records(batches, file, file)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise UserError(f"{file} cannot be read as Parquet. Is it cut short, or in another format? {error}") from None


def dataset_records(name: str, subset: str | None, split: str | None) -> Iterator[Record]:
    """`name` is on the Hub, or a folder."""
    with _library(name) as datasets:
        if not _was_saved(name):
            dataset = datasets.load_dataset(name, subset, split=split or "train")
        elif subset:
            raise ValueError("it was saved without subsets")
        elif isinstance(dataset := datasets.load_from_disk(name), datasets.DatasetDict):
            dataset = _choose(dataset, split)
        elif split:
            raise ValueError("it was saved without splits")
    return _records(dataset.with_format("arrow").iter(_BATCH_ROWS), f"{name}:{split}" if split else name)


def text_files(folder: str, subset: str | None, split: str | None) -> list[str]:
    """The files of a split, if they are CSV or JSON."""
    if _was_saved(folder):
        return []
    with _library(folder) as datasets:
        builder = datasets.load_dataset_builder(folder, subset)
        return list(_choose(builder.config.data_files, split)) if builder.name in ("csv", "json") else []


def _was_saved(folder: str) -> bool:
    """By `save_to_disk`."""
    return any(os.path.exists(os.path.join(folder, mark)) for mark in ("dataset_dict.json", "state.json"))


def _choose(splits: Mapping[Any, Any], split: str | None) -> Any:
    by_name = {str(name): each for name, each in splits.items()}
    refuse_unknown("split", [split or "train"], by_name)
    return by_name[split or "train"]


@contextlib.contextmanager
def _library(name: str) -> Iterator[Any]:
    local = os.path.isdir(name)
    try:
        import datasets  # type: ignore[import-untyped]
    except ImportError:
        what = f"{name} is a folder" if local else f"{name}: no such file"
        raise UserError(f"{what}. To read it as a data set: pip install 'tinsmith[datasets]'") from None
    try:
        yield datasets
    except Exception as error:  # the library raises a dozen kinds, its HTTP client's among them
        what = "this folder's data set" if local else "no such file, and the Hub's data set"
        remedy = '. Name one with subset = "..."' if "Config name is missing" in str(error) else ""
        cause = str(error.__cause__ or error).partition("\nExample of usage")[0].replace("\n", " ").rstrip(". ")
        raise UserError(f"{name}: {what} cannot be loaded: {cause}{remedy}") from error


def _records(batches: Iterable[Any], name: str, file: str | None = None) -> Iterator[Record]:
    import pyarrow

    number = 0
    for batch in batches:
        if len(set(names := batch.schema.names)) < len(names):
            raise UserError(f"{name}: two columns are named {max(names, key=names.count)!r}. Rename one")
        # Arrow spells a float32 as "0.1", where Python would widen it to 0.10000000149011612.
        floats = [each.name for each in batch.schema if pyarrow.types.is_floating(each.type)]
        spelled = {key: batch[key].cast(pyarrow.string()).to_pylist() for key in floats}
        for index, fields in enumerate(batch.to_pylist(maps_as_pydicts="strict")):
            number += 1
            spellings = {key: spelled[key][index] for key in floats}
            yield Record(_plain(fields), f"{name}, row {number}", "arrow", spellings, file)


def _plain(value: Any) -> Any:
    """Dates and decimals become text, as they are in every other format."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return value if value and isinstance(value[0], int | float | str) else [_plain(each) for each in value]
    textual = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)
    return str(value) if isinstance(value, textual) else value
