"""Reads records from Arrow batches, which come from Parquet files and from `datasets`."""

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
from tinsmith.data.record import Record, RecordOrError

BATCH_ROWS = 1024

# Values of these types become text, as they are in every other format.
_TYPES_READ_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)
# In a JSON column, `datasets` stores text that looks like JSON as it is. It never writes a number
# as 1.50 or 1e5, so such a value was text.
_NON_CANONICAL_NUMBER = re.compile(r"-?\d+(\.\d+0|(\.\d+)?[eE]\d+)")

# Turns a value that Arrow gives for one type into a plain JSON value.
_Converter: TypeAlias = Callable[[Any], Any]


def parquet_records(content: IO[bytes], file: str, options: ReadOptions) -> Iterator[RecordOrError]:
    """Yields the rows of a Parquet file, with one batch in memory at a time."""
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        parquet = pyarrow.parquet.ParquetFile(content)
        _reject_large_row_groups(parquet.metadata, file, options)
        yield from batch_records(parquet.iter_batches(BATCH_ROWS), file, options, file)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise UserError(
            f"{file} cannot be read as Parquet. Is it cut short, or in another format? {error}"
        ) from None


def _reject_large_row_groups(metadata: Any, file: str, options: ReadOptions) -> None:
    """Raises an error for a row group whose mean row is over the size limit.

    Parquet is decompressed a page at a time, so only the footer can reveal a huge row before it is
    in memory.
    """
    last_row = 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        first_row = last_row + 1
        last_row += group.num_rows
        if group.num_rows and group.total_byte_size > group.num_rows * options.max_row_size:
            if first_row == last_row:
                raise options.too_large_error(f"{file}, row {first_row}")
            raise options.too_large_error(f"{file}, a row from {first_row} to {last_row}")


def batch_records(
    batches: Iterable[Any], label: str, options: ReadOptions, file: str | None = None
) -> Iterator[RecordOrError]:
    """Yields the rows of Arrow batches. `label` names their source in each row's origin."""
    rows_before = 0
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            repeated = max(names, key=names.count)
            raise UserError(f"{label}: two columns are named {repeated!r}. Rename one")
        # Only a batch that is over the limit can have a row that is, so only then is it split.
        slices = [batch]
        if batch.nbytes > options.max_row_size:
            slices = [batch.slice(index, 1) for index in range(len(batch))]
        for rows in slices:
            if rows.nbytes > options.max_row_size:
                yield options.too_large_error(f"{label}, row {rows_before + 1}")
            else:
                yield from _to_records(rows, label, rows_before, file)
            rows_before += len(rows)


def _to_records(batch: Any, label: str, rows_before: int, file: str | None) -> Iterator[Record]:
    import pyarrow

    converters = {}
    unpadding_converters = {}
    float_texts = {}
    for column in batch.schema:
        converters[column.name] = _make_converter(column.type, keep_nulls=True)
        unpadding_converters[column.name] = _make_converter(column.type, keep_nulls=False)
        if pyarrow.types.is_floating(column.type):
            # Arrow spells a float32 as "0.1", where Python would widen it to 0.10000000149011612.
            float_texts[column.name] = batch[column.name].cast(pyarrow.string()).to_pylist()

    for index, row in enumerate(batch.to_pylist(maps_as_pydicts="strict")):
        yield Record(
            fields={key: converters[key](value) for key, value in row.items()},
            origin=f"{label}, row {rows_before + index + 1}",
            format="arrow",
            number_texts={key: texts[index] for key, texts in float_texts.items()},
            file=file,
            get_unpadded=functools.partial(_convert_column, unpadding_converters, row),
        )


def _convert_column(converters: Mapping[str, _Converter], row: Mapping[str, Any], key: str) -> Any:
    return converters[key](row[key])


def _make_converter(arrow_type: Any, *, keep_nulls: bool) -> _Converter:
    """Returns the converter for values of an Arrow type, however deeply they are nested.

    Without `keep_nulls`, it leaves out the null fields of structs and maps. A null within stored
    JSON was written on purpose, and always stays.
    """
    from pyarrow import types

    convert: _Converter
    if _is_json(arrow_type):
        convert = _decode_json
    elif types.is_struct(arrow_type):
        converters = {
            field.name: _make_converter(field.type, keep_nulls=keep_nulls) for field in arrow_type
        }
        is_message = {"role", "content"} <= converters.keys()
        if is_message and _is_json(arrow_type.field("content").type):
            converters["content"] = _decode_message_content
        convert = functools.partial(_convert_struct, converters, keep_nulls)
    elif types.is_map(arrow_type):
        convert_item = _make_converter(arrow_type.item_type, keep_nulls=keep_nulls)
        convert = functools.partial(_convert_map, convert_item, keep_nulls)
    elif types.is_nested(arrow_type) and hasattr(arrow_type, "value_type"):
        convert_item = _make_converter(arrow_type.value_type, keep_nulls=keep_nulls)
        if convert_item is _unchanged:  # A long list of token ids need not be copied.
            return _unchanged
        convert = functools.partial(_convert_list, convert_item)
    elif (
        types.is_integer(arrow_type) or types.is_floating(arrow_type) or types.is_string(arrow_type)
    ):
        return _unchanged
    else:
        return _convert_other
    return lambda value: None if value is None else convert(value)


def _is_json(arrow_type: Any) -> bool:
    return getattr(arrow_type, "extension_name", None) == "arrow.json"


def _convert_struct(
    converters: Mapping[str, _Converter], keep_nulls: bool, struct: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        key: converters[key](item) for key, item in struct.items() if keep_nulls or item is not None
    }


def _convert_map(convert: _Converter, keep_nulls: bool, items: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: convert(item) for key, item in items.items() if keep_nulls or item is not None}


def _convert_list(convert: _Converter, items: list[Any]) -> list[Any]:
    return [convert(item) for item in items]


def _unchanged(value: Any) -> Any:
    return value


def _convert_other(value: Any) -> Any:
    return str(value) if isinstance(value, _TYPES_READ_AS_TEXT) else value


def _decode_json(text: str) -> Any:
    """Decodes a cell of a JSON column. Text that is not strict JSON, such as `007`, stays text."""
    if _NON_CANONICAL_NUMBER.fullmatch(text):
        return text
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _decode_message_content(text: str | None) -> Any:
    """Decodes a message's content if it is a string or a list of parts.

    Any other JSON in that place, such as an object, is the message's own text.
    """
    if text is None:
        return None
    decoded = _decode_json(text)
    if isinstance(decoded, str):
        return decoded
    is_list = isinstance(decoded, list) and bool(decoded)
    if is_list and all(isinstance(part, dict) and "type" in part for part in decoded):
        return decoded
    return text
