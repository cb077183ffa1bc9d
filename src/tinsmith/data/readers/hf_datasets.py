"""Reads data sets through the `datasets` library, from the Hub or from a folder."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.data.readers.arrow import BATCH_ROWS, batch_records
from tinsmith.data.readers.options import ReadOptions
from tinsmith.data.record import Record, Scanned

# As a number, a cell like this would lose a zero, a sign or its last digits.
_NOT_A_QUANTITY = re.compile(r"\s*(\+|-?0\d|\d{16,}\s*$)")
_ONLY_GUESSED_TYPES = (
    "the cache has its CSV cells only as `datasets` guessed them, where 007 is 7. "
    "Read it once with the Hub in reach, or download the file and name that"
)


def dataset_records(name: str, split: str | None, options: ReadOptions) -> Iterator[Scanned]:
    """`name` is on the Hub, or a folder."""
    label = f"{name}:{split}" if split else name
    with _library(name, options) as datasets:
        if _was_saved(name):
            options.refuse_encoding(name)
            return _scan(_load_saved(datasets, name, options.subset, split), label, options)
        keys = {"encoding": options.encoding} if options.encoding else {}
        load = functools.partial(
            datasets.load_dataset, name, options.subset, split=split or "train", **keys
        )
        dataset = load()
        if dataset.info.builder_name == "json":
            return batch_records(map(_with_dates, _batches(dataset)), label, options)
        if dataset.info.builder_name != "csv" or _is_all_text(dataset):
            return _scan(dataset, label, options)
        try:
            cells = load(converters=dict.fromkeys(dataset.column_names, str), na_filter=False)
        except ValueError as error:
            raise ValueError(f"{_ONLY_GUESSED_TYPES} ({error})") from None
    as_text = [column for column, feature in cells.features.items() if _is_text(feature)]
    return _with_cells(_scan(dataset, label, options), cells.select_columns(as_text))


def text_files(folder: str, split: str | None, options: ReadOptions) -> list[str]:
    """The files of a split, if they are CSV or JSON."""
    if _was_saved(folder):
        return []
    with _library(folder, options) as datasets:
        builder = datasets.load_dataset_builder(folder, options.subset)
        return (
            list(_choose(builder.config.data_files, split))
            if builder.name in ("csv", "json")
            else []
        )


def _scan(dataset: Any, label: str, options: ReadOptions) -> Iterator[Scanned]:
    return batch_records(_batches(dataset), label, options)


def _batches(dataset: Any) -> Iterator[Any]:
    yield from dataset.with_format("arrow").iter(BATCH_ROWS)


def _with_dates(batch: Any) -> Any:
    """Undoes Arrow's reading of a JSON text such as `2024-01-02` as that day's midnight."""
    import pyarrow  # type: ignore[import-untyped]

    for index, column in enumerate(batch.schema):
        if column.type == pyarrow.timestamp("s"):
            moments = batch[index].to_pylist()
            texts = [moment and str(moment).removesuffix(" 00:00:00") for moment in moments]
            batch = batch.set_column(index, column.name, pyarrow.array(texts, pyarrow.string()))
    return batch


def _is_text(feature: Any) -> bool:
    return getattr(feature, "dtype", None) in ("string", "large_string")


def _is_all_text(dataset: Any) -> bool:
    """Says whether `datasets` took no cell for a number or a gap."""
    has_gaps = any(column.null_count for column in dataset.data.columns)
    return all(map(_is_text, dataset.features.values())) and not has_gaps


def _with_cells(typed: Iterator[Scanned], cells: Any) -> Iterator[Scanned]:
    """Puts back what `datasets` lost in guessing the types of a CSV file, whose text is in `cells`."""
    if not cells.column_names:  # the data set's card gives every column another type
        yield from typed
        return
    textual = [
        column for column in cells.column_names if any(map(_NOT_A_QUANTITY.match, cells[column]))
    ]
    for scanned, row in zip(typed, cells, strict=True):
        yield scanned if isinstance(scanned, UserError) else _restored(scanned, row, textual)


def _restored(record: Record, cells: Mapping[str, str], textual: Collection[str]) -> Record:
    """A column of plain numbers keeps its type. A cell such as `NA` or `None` is text, and not a gap."""
    fields = dict(record.fields)
    for column, cell in cells.items():
        if cell and (column in textual or fields[column] is None):
            fields[column] = cell
    spellings = {column: cell.strip() for column, cell in cells.items()}
    return dataclasses.replace(record, fields=fields, spellings=spellings, format="delimited")


def _was_saved(folder: str) -> bool:
    """By `save_to_disk`."""
    return any(
        os.path.exists(os.path.join(folder, mark)) for mark in ("dataset_dict.json", "state.json")
    )


def _load_saved(datasets: Any, folder: str, subset: str | None, split: str | None) -> Any:
    if subset:
        raise ValueError("it was saved without subsets")
    dataset = datasets.load_from_disk(folder)
    if isinstance(dataset, datasets.DatasetDict):
        return _choose(dataset, split)
    if split:
        raise ValueError("it was saved without splits")
    return dataset


def _choose(splits: Mapping[Any, Any], split: str | None) -> Any:
    by_name = {str(name): each for name, each in splits.items()}
    reject_unknown("split", [split or "train"], by_name)
    return by_name[split or "train"]


@contextlib.contextmanager
def _library(name: str, options: ReadOptions) -> Iterator[Any]:
    local = os.path.isdir(name)
    try:
        import datasets  # type: ignore[import-untyped]
    except ImportError:
        what = f"{name} is a folder" if local else f"{name}: no such file"
        raise UserError(
            f"{what}. To read it as a data set: pip install 'tinsmith[datasets]'"
        ) from None
    try:
        yield datasets
    except Exception as error:  # the library raises a dozen kinds, its HTTP client's among them
        what = "this folder's data set" if local else "no such file, and the Hub's data set"
        remedy = ""
        if "Config name is missing" in str(error):
            remedy = options.offer(". Name one with {}", "subset", "NAME")
        elif isinstance(error.__cause__ or error, UnicodeDecodeError):
            remedy = options.offer(". Name its encoding with {}", "encoding", "NAME")
        cause = (
            str(error.__cause__ or error)
            .partition("\nExample of usage")[0]
            .replace("\n", " ")
            .rstrip(". ")
        )
        raise UserError(f"{name}: {what} cannot be loaded: {cause}{remedy}") from error
