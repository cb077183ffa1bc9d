"""Reads what Arrow holds: Parquet files, and data sets of the `datasets` library."""

import datetime
import decimal
import os
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.data.record import Record

_BATCH_ROWS = 1024


def parquet_records(content: bytes, file: str) -> Iterator[Record]:
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        yield from _records(pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).iter_batches(_BATCH_ROWS), file)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise UserError(f"{file} cannot be read as Parquet. Is it cut short, or in another format? {error}") from None


def dataset_records(name: str, subset: str | None, split: str | None) -> Iterator[Record]:
    """`name` is on the Hub, or a folder."""
    try:
        import datasets  # type: ignore[import-untyped]
    except ImportError:
        raise UserError(f"{name} is no file. To read it as a data set: pip install 'tinsmith[datasets]'") from None
    saved = any(os.path.exists(os.path.join(name, mark)) for mark in ("dataset_dict.json", "state.json"))
    try:
        if not saved:
            dataset = datasets.load_dataset(name, subset, split=split or "train")
        elif isinstance(dataset := datasets.load_from_disk(name), datasets.DatasetDict):
            if (split or "train") not in dataset:
                raise ValueError(f"its splits are {', '.join(map(str, dataset))}")
            dataset = dataset[split or "train"]
        elif split:
            raise ValueError("it was saved without splits")
        if saved and subset:
            raise ValueError("it was saved without subsets")
    except Exception as error:  # the library raises a dozen kinds, its HTTP client's among them
        what = "this folder's data set" if os.path.isdir(name) else "no such file, and the Hub's data set"
        remedy = '. Name one with subset = "..."' if "Config name is missing" in str(error) else ""
        cause = str(error.__cause__ or error).partition("\nExample of usage")[0].replace("\n", " ").rstrip(". ")
        raise UserError(f"{name}: {what} cannot be loaded: {cause}{remedy}") from error
    return _records(dataset.with_format("arrow").iter(_BATCH_ROWS), f"{name}:{split}" if split else name)


def _records(batches: Iterable[Any], name: str) -> Iterator[Record]:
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
            yield Record(_plain(fields), f"{name}, row {number}", "arrow", {key: spelled[key][index] for key in floats})


def _plain(value: Any) -> Any:
    """Dates and decimals become text, as they are in every other format."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return value if value and isinstance(value[0], int | float | str) else [_plain(each) for each in value]
    textual = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)
    return str(value) if isinstance(value, textual) else value
