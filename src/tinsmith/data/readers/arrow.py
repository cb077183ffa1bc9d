"""Turns Arrow's tables into records: those of Parquet files, and those of the `datasets` library."""

import datetime
import decimal
import functools
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, TypeAlias

from tinsmith.core.errors import UserError
from tinsmith.data.readers.options import ReadOptions
from tinsmith.data.record import Record, Scanned

BATCH_ROWS = 1024

_TEXTUAL = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)
# `datasets` stores text that looks like JSON as it is. It writes no number such as 1.50 or 1e5.
_SPELLED_NUMBER = re.compile(r"-?\d+(\.\d+0|(\.\d+)?[eE]\d+)")

_Convert: TypeAlias = Callable[[Any], Any]


def parquet_records(content: IO[bytes], file: str, options: ReadOptions) -> Iterator[Scanned]:
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        parquet = pyarrow.parquet.ParquetFile(content)
        _refuse_large_groups(parquet.metadata, file, options)
        yield from batch_records(parquet.iter_batches(BATCH_ROWS), file, options, file)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise UserError(
            f"{file} cannot be read as Parquet. Is it cut short, or in another format? {error}"
        ) from None


def _refuse_large_groups(metadata: Any, file: str, options: ReadOptions) -> None:
    """Parquet is unpacked a page at a time, so only the footer can tell of a huge row before it is in memory."""
    rows_before = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        first = rows_before + 1
        rows_before += group.num_rows
        if group.num_rows and group.total_byte_size > group.num_rows * options.max_row_size:
            place = (
                f"row {first}" if first == rows_before else f"a row from {first} to {rows_before}"
            )
            raise options.too_large(f"{file}, {place}")


def batch_records(
    batches: Iterable[Any], name: str, options: ReadOptions, file: str | None = None
) -> Iterator[Scanned]:
    number = 0
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise UserError(
                f"{name}: two columns are named {max(names, key=names.count)!r}. Rename one"
            )
        is_large = batch.nbytes > options.max_row_size
        for part in [batch.slice(index, 1) for index in range(len(batch))] if is_large else [batch]:
            if is_large and part.nbytes > options.max_row_size:
                yield options.too_large(f"{name}, row {number + 1}")
            else:
                yield from _records(part, name, number, file)
            number += len(part)


def _records(batch: Any, name: str, rows_before: int, file: str | None) -> Iterator[Record]:
    import pyarrow

    plain = {each.name: _converter(each.type, keep_nulls=True) for each in batch.schema}
    unpadded = {each.name: _converter(each.type, keep_nulls=False) for each in batch.schema}
    # Arrow spells a float32 as "0.1", where Python would widen it to 0.10000000149011612.
    floats = [each.name for each in batch.schema if pyarrow.types.is_floating(each.type)]
    spelled = {key: batch[key].cast(pyarrow.string()).to_pylist() for key in floats}
    for index, stored in enumerate(batch.to_pylist(maps_as_pydicts="strict")):
        yield Record(
            {key: plain[key](value) for key, value in stored.items()},
            f"{name}, row {rows_before + index + 1}",
            "arrow",
            {key: spelled[key][index] for key in floats},
            file,
            unpadded=functools.partial(_convert_column, unpadded, stored),
        )


def _convert_column(converters: Mapping[str, _Convert], stored: Mapping[str, Any], key: str) -> Any:
    return converters[key](stored[key])


def _converter(kind: Any, *, keep_nulls: bool) -> _Convert:
    """Returns what makes plain JSON values of those that Arrow gives for this type, at any depth.

    Without `keep_nulls`, it leaves out the null fields of structs. A null within stored JSON was meant, and stays.
    """
    import pyarrow

    convert: _Convert
    if _is_json(kind):
        convert = _decode_json
    elif pyarrow.types.is_struct(kind):
        fields = {each.name: _converter(each.type, keep_nulls=keep_nulls) for each in kind}
        if {"role", "content"} <= fields.keys() and _is_json(kind.field("content").type):
            fields["content"] = _decode_content
        convert = functools.partial(_convert_struct, fields, keep_nulls)
    elif pyarrow.types.is_map(kind):
        convert = functools.partial(
            _convert_map, _converter(kind.item_type, keep_nulls=keep_nulls), keep_nulls
        )
    elif pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _converter(kind.value_type, keep_nulls=keep_nulls)
        if item is _unchanged:  # as for a list of token ids
            return _unchanged
        convert = functools.partial(_convert_list, item)
    elif (
        pyarrow.types.is_integer(kind)
        or pyarrow.types.is_floating(kind)
        or pyarrow.types.is_string(kind)
    ):
        return _unchanged
    else:
        return _as_text_if_special
    return lambda value: None if value is None else convert(value)


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _convert_struct(
    fields: Mapping[str, _Convert], keep_nulls: bool, value: Mapping[str, Any]
) -> dict[str, Any]:
    return {key: fields[key](each) for key, each in value.items() if keep_nulls or each is not None}


def _convert_map(item: _Convert, keep_nulls: bool, value: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: item(each) for key, each in value.items() if keep_nulls or each is not None}


def _convert_list(item: _Convert, value: list[Any]) -> list[Any]:
    return [item(each) for each in value]


def _unchanged(value: Any) -> Any:
    return value


def _as_text_if_special(value: Any) -> Any:
    """Dates and decimals become text, as they are in every other format."""
    return str(value) if isinstance(value, _TEXTUAL) else value


def _decode_json(text: str) -> Any:
    """Text that only a lenient parser takes for JSON, such as `007`, was text before it was stored."""
    if _SPELLED_NUMBER.fullmatch(text):
        return text
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _decode_content(text: str | None) -> Any:
    """A message's content is text or a list of parts, so any other JSON in its place is the text of the message."""
    if text is None:
        return None
    decoded = _decode_json(text)
    is_parts = isinstance(decoded, list) and all(
        isinstance(part, dict) and "type" in part for part in decoded
    )
    return decoded if isinstance(decoded, str) or (is_parts and decoded) else text
