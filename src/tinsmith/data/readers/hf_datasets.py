"""Reads data sets from the Hub or from a folder, through the `datasets` library."""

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
from tinsmith.data.record import Record, RecordOrError

_DEFAULT_SPLIT = "train"
# Matches a cell that would lose a leading zero, a plus sign or its last digits as a number.
_LOSSY_AS_NUMBER = re.compile(r"\s*(\+|-?0\d|\d{16,}\s*$)")
_CSV_TEXT_NOT_CACHED = (
    "the cache has its CSV cells only as `datasets` guessed them, where 007 is 7. "
    "Read it once with the Hub in reach, or download the file and name that"
)


def dataset_records(name: str, split: str | None, options: ReadOptions) -> Iterator[RecordOrError]:
    """Loads a data set by its name on the Hub or by its folder, and returns its rows."""
    label = f"{name}:{split}" if split else name
    with _datasets_library(name, options) as datasets:
        if _is_saved_to_disk(name):
            options.reject_encoding(name)
            dataset = _load_from_disk(datasets, name, options.subset, split)
            return batch_records(_batches(dataset), label, options)

        encoding = {"encoding": options.encoding} if options.encoding else {}
        load = functools.partial(
            datasets.load_dataset, name, options.subset, split=split or _DEFAULT_SPLIT, **encoding
        )
        dataset = load()
        if dataset.info.builder_name == "json":
            return batch_records(map(_restore_dates, _batches(dataset)), label, options)
        records = batch_records(_batches(dataset), label, options)
        if dataset.info.builder_name != "csv" or _is_all_text(dataset):
            return records
        # `datasets` has guessed the types of a CSV file's cells, so their text is loaded too.
        try:
            as_text = load(converters=dict.fromkeys(dataset.column_names, str), na_filter=False)
        except ValueError as error:
            raise ValueError(f"{_CSV_TEXT_NOT_CACHED} ({error})") from None
    text_columns = [column for column, feature in as_text.features.items() if _is_text(feature)]
    return _restore_csv_text(records, as_text.select_columns(text_columns))


def text_files(folder: str, split: str | None, options: ReadOptions) -> list[str]:
    """Returns the files of a folder's split if they are CSV or JSON, and otherwise []."""
    if _is_saved_to_disk(folder):
        return []
    with _datasets_library(folder, options) as datasets:
        builder = datasets.load_dataset_builder(folder, options.subset)
        if builder.name not in ("csv", "json"):
            return []
        return list(_select_split(builder.config.data_files, split))


def _batches(dataset: Any) -> Iterator[Any]:
    yield from dataset.with_format("arrow").iter(BATCH_ROWS)


def _restore_dates(batch: Any) -> Any:
    """Undoes Arrow's reading of a JSON string such as `2024-01-02` as that day's midnight."""
    import pyarrow  # type: ignore[import-untyped]

    for index, column in enumerate(batch.schema):
        if column.type == pyarrow.timestamp("s"):
            timestamps = batch[index].to_pylist()
            texts = [each and str(each).removesuffix(" 00:00:00") for each in timestamps]
            batch = batch.set_column(index, column.name, pyarrow.array(texts, pyarrow.string()))
    return batch


def _is_text(feature: Any) -> bool:
    return getattr(feature, "dtype", None) in ("string", "large_string")


def _is_all_text(dataset: Any) -> bool:
    """Returns whether `datasets` took no cell for a number or a missing value."""
    has_nulls = any(column.null_count for column in dataset.data.columns)
    return all(map(_is_text, dataset.features.values())) and not has_nulls


def _restore_csv_text(records: Iterator[RecordOrError], as_text: Any) -> Iterator[RecordOrError]:
    """Puts back what `datasets` lost by guessing types, from the same data set read `as_text`."""
    if not as_text.column_names:  # The data set's card gives every column another type.
        yield from records
        return
    lossy_columns = [
        name for name in as_text.column_names if any(map(_LOSSY_AS_NUMBER.match, as_text[name]))
    ]
    for record, cells in zip(records, as_text, strict=True):
        if isinstance(record, UserError):
            yield record
        else:
            yield _restore_cells(record, cells, lossy_columns)


def _restore_cells(
    record: Record, cells: Mapping[str, str], lossy_columns: Collection[str]
) -> Record:
    """Returns the record with text in the lossy columns, and for cells such as `NA` or `None`.

    A column of plain numbers keeps its type.
    """
    fields = dict(record.fields)
    for column, cell in cells.items():
        if cell and (column in lossy_columns or fields[column] is None):
            fields[column] = cell
    number_texts = {column: cell.strip() for column, cell in cells.items()}
    return dataclasses.replace(record, fields=fields, number_texts=number_texts, format="csv")


def _is_saved_to_disk(folder: str) -> bool:
    """Returns whether `save_to_disk` wrote the folder."""
    index_files = ("dataset_dict.json", "state.json")
    return any(os.path.exists(os.path.join(folder, name)) for name in index_files)


def _load_from_disk(datasets: Any, folder: str, subset: str | None, split: str | None) -> Any:
    if subset:
        raise ValueError("it was saved without subsets")
    dataset = datasets.load_from_disk(folder)
    if isinstance(dataset, datasets.DatasetDict):
        return _select_split(dataset, split)
    if split:
        raise ValueError("it was saved without splits")
    return dataset


def _select_split(splits: Mapping[Any, Any], split: str | None) -> Any:
    wanted = split or _DEFAULT_SPLIT
    by_name = {str(name): value for name, value in splits.items()}
    reject_unknown("split", [wanted], by_name)
    return by_name[wanted]


@contextlib.contextmanager
def _datasets_library(name: str, options: ReadOptions) -> Iterator[Any]:
    """Imports `datasets` for the block, and turns any error in the block into a `UserError`."""
    is_folder = os.path.isdir(name)
    try:
        import datasets  # type: ignore[import-untyped]
    except ImportError:
        problem = f"{name} is a folder" if is_folder else f"{name}: no such file"
        raise UserError(
            f"{problem}. To read it as a data set: pip install 'tinsmith[datasets]'"
        ) from None
    try:
        yield datasets
    except Exception as error:  # The library raises a dozen kinds, its HTTP client's among them.
        subject = "this folder's data set" if is_folder else "no such file, and the Hub's data set"
        reason = _explain(error, options)
        raise UserError(f"{name}: {subject} cannot be loaded: {reason}") from error


def _explain(error: Exception, options: ReadOptions) -> str:
    """Returns one line on an error of `datasets`, with any setting that would mend it."""
    cause = error.__cause__ or error
    reason = str(cause).partition("\nExample of usage")[0]
    reason = reason.replace("\n", " ").rstrip(". ")
    if "Config name is missing" in str(error):
        return reason + options.suggest_setting(". Name one with {}", "subset", "NAME")
    if isinstance(cause, UnicodeDecodeError):
        return reason + options.suggest_setting(". Name its encoding with {}", "encoding", "NAME")
    return reason
