"""`DataSource`: the config's description of where rows come from, and how to read them."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError, error_prefix, reject_unknown
from tinsmith.core.settings import Settings
from tinsmith.data.order import check_weights
from tinsmith.data.readers.gym_tasks import gym_records
from tinsmith.data.readers.locations import REASONING_GYM, is_on_hub, parse_name_and_split
from tinsmith.data.readers.options import MAX_ROW_MB, ReadOptions
from tinsmith.data.readers.scan import scan_records
from tinsmith.data.readers.text_encoding import check_encoding
from tinsmith.data.record import Record, RecordOrError, column_name

PROMPT_COLUMNS = ("prompt", "question", "problem")
SFT_COLUMNS = ("messages", "conversations", "input_ids", "instruction")
# A table's header is recognised by these columns too.
_OTHER_KNOWN_COLUMNS = (
    "answer",
    "completion",
    "output",
    "loss_mask",
    "reward_spec",
    "chosen",
    "test_list",
)


def _validate_source(value: Any) -> str | list[dict[str, Any]]:
    """Returns a source's name or path as text, or its list of rows as plain Python values."""
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return str(os.fspath(value))
    if not (isinstance(value, list | tuple) and value):
        raise ValueError(
            f"should be a file, a Hub name, {REASONING_GYM}TASK or a list of rows, "
            f"not {value!r:.80}"
        )
    for number, row in enumerate(value, 1):
        if not (isinstance(row, Mapping) and all(isinstance(key, str) for key in row)):
            raise ValueError(f"row {number} should be a dict of columns by name, not {row!r:.80}")
    return [_without_numpy(row) for row in value]


def _without_numpy(row: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the NumPy arrays and numbers that pandas gives into lists and Python numbers."""
    return {key: cell.tolist() if hasattr(cell, "tolist") else cell for key, cell in row.items()}


def _string_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _validate_name_or_names(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Accepts a name or a list of names. A lone name stays text, as run folders have it stored."""
    names = _string_to_list(value)
    is_list = isinstance(names, list) and bool(names)
    if not (is_list and all(isinstance(name, str) and name for name in names)):
        raise ValueError(f"should be a column's name, or a list of them, not {value!r:.80}")
    return handler(value)


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_string_to_list)]
NameOrNames = Annotated[str | list[str], WrapValidator(_validate_name_or_names)]


class Columns(Settings):
    """A source's `columns` table, which says what the user's own column names mean."""

    prompt: NameOrNames | None = None
    """Your name for the column of prompts, or a list of columns whose texts are joined by blank
    lines.
    """
    answer: Name | None = None
    """Your name for the column of answers."""
    choices: NameOrNames | None = None
    """Your name for the column of a multiple-choice question's choices, or a list of columns with
    one choice each.
    """
    ignore: Names = Field(default_factory=list)
    """Columns that are given no meaning, whatever their names.

    In RL they still reach the environment in `extras`.
    """

    @property
    def prompt_columns(self) -> list[str]:
        return _string_to_list(self.prompt) or []

    @property
    def choice_columns(self) -> list[str]:
        return _string_to_list(self.choices) or []

    @property
    def named(self) -> list[str]:
        """All the columns that the user has named to be read."""
        answer_columns = [self.answer] if self.answer else []
        return [*self.prompt_columns, *answer_columns, *self.choice_columns]

    @model_validator(mode="after")
    def _reject_contradictions(self) -> Self:
        for name in self.ignore:
            if name in self.named:
                raise ValueError(f"the column {name!r} cannot be both read and ignored")
        return self


class MessageFields(Settings):
    """A source's `message_fields` table, which says what to do with unknown fields of messages."""

    to_template: Names = Field(default_factory=list)
    """Fields of messages that go to the chat template as they are.

    A field that is not known is otherwise refused.
    """
    ignore: Names = Field(default_factory=list)
    """Fields of messages that are left out."""

    @model_validator(mode="after")
    def _reject_contradictions(self) -> Self:
        for name in (*self.to_template, *self.ignore):
            if name in ("role", "content"):
                raise ValueError(f"a message's {name} is always read")
            if name in self.to_template and name in self.ignore:
                raise ValueError(
                    f"the field {name!r} cannot both go to the template and be ignored"
                )
        return self


class DataSource(Settings):
    """One entry of `data.train` or `eval.data`."""

    source: Annotated[Any, PlainValidator(_validate_source)]  # a str, or a list of dicts
    """A file, a Hub data set as `owner/name[:split]`, a data set's folder as `folder[:split]`, a
    folder of Harbor tasks, `reasoning-gym:TASK`, or from Python a list of rows. The default split
    is `train`.
    """
    subset: Name | None = None
    """Of a Hub data set or a folder."""
    weight: float | None = Field(None, gt=0)
    """The source's share of a mixture. Give one to every source, or to none."""
    env_class: Name | None = None
    """For RL, the environment of every row: an id, `module:Class`, or `"default"` for the one in
    `[environment]`. Unset, each row's own.
    """
    data_source: Name | None = None
    """Groups the metrics of evaluation.

    Unset, the row's own, or else the file's stem, the Hub name or the task.
    """
    limit: int | None = Field(None, gt=0)
    """Reads only the first so many rows."""
    encoding: Annotated[str, AfterValidator(check_encoding)] | None = None
    """The encoding of a CSV or JSON file that is not Unicode, such as `windows-1250`, `gbk` or
    `shift-jis`.
    """
    max_row_mb: int = Field(MAX_ROW_MB, gt=0)
    """The most megabytes in one row of a file or a data set.

    A larger row is refused before it is read whole.
    """
    templated: bool = False
    """The prompts have been through the chat template already, and are encoded as they are, as are
    completions.
    """
    columns: Columns = Columns()
    message_fields: MessageFields = MessageFields()
    options: dict[str, Any] = Field(default_factory=dict)
    """A reasoning-gym task's own settings. `size` is 500 and `seed` is 0 unless they are given."""

    @model_validator(mode="after")
    def _reject_ineffective_keys(self) -> Self:
        if self.task is None:
            self.reject_ineffective(["options"], f"the source is {REASONING_GYM}TASK")
        else:
            self.reject_ineffective(
                ["columns", "message_fields", "templated"],
                "the source is a file, a data set or a list of rows",
            )
        if self.task is not None or not isinstance(self.source, str):
            self.reject_ineffective(
                ["subset"], "the source is a data set on the Hub or in a folder"
            )
            self.reject_ineffective(
                ["encoding", "max_row_mb"], "the source is a file or a data set"
            )
        return self

    @property
    def task(self) -> str | None:
        """The name of the reasoning-gym task, or None for any other kind of source."""
        if isinstance(self.source, str) and self.source.startswith(REASONING_GYM):
            return self.source.removeprefix(REASONING_GYM)
        return None

    @property
    def name(self) -> str:
        """The `data_source` of a row that has none of its own."""
        explicit_name = self.data_source or self.task
        if explicit_name:
            return explicit_name
        if not isinstance(self.source, str):
            return "default"
        name, _ = parse_name_and_split(self.source)
        if is_on_hub(self.source):
            return name
        path = Path(os.path.abspath(name))
        if os.path.isdir(path):
            return path.name
        if path.suffix.lower() == ".gz":
            path = Path(path.stem)
        return path.stem

    def format_setting(self, key: str, value: Any) -> str:
        """Formats one of a source's settings as the user would write it, for an error message."""
        return f"{key} = {json.dumps(value, ensure_ascii=False)} in the source's table"

    def how_to_ignore(self, *columns: str) -> str:
        """Formats the setting that would ignore these columns too, for an error message."""
        return self.format_setting("columns.ignore", [*self.columns.ignore, *columns])

    def records(self, errors: ErrorCollector) -> list[Record]:
        """Returns the records that can be read, and adds an error for each one that cannot."""
        records = []
        with errors.collect():
            for record in islice(self._scan(), self.limit):
                if isinstance(record, UserError):
                    errors.add(record)
                else:
                    records.append(record)
        if not (self.columns.ignore and records):
            return records
        # With a limit, a column to ignore may be in the rows that were not read.
        if self.limit is None:
            with errors.collect(), error_prefix(self.name):
                _reject_absent_columns(self.columns.ignore, records)
        return [record.ignoring(self.columns.ignore) for record in records]

    def _scan(self) -> Iterator[RecordOrError]:
        if self.task is not None:
            return gym_records(self.task, self.options)
        if not isinstance(self.source, str):
            numbered_rows = enumerate(self.source, 1)
            return (Record(row, f"row {number} of the list") for number, row in numbered_rows)
        expected = (*self.columns.named, *PROMPT_COLUMNS, *SFT_COLUMNS, *_OTHER_KNOWN_COLUMNS)
        options = ReadOptions(
            subset=self.subset,
            expected_columns=expected,
            encoding=self.encoding,
            max_row_mb=self.max_row_mb,
            format_setting=self.format_setting,
        )
        return scan_records(self.source, options)


def absent_columns(names: Sequence[str], records: Sequence[Record]) -> list[str]:
    """Returns the names for which no record has a column."""
    absent = []
    for name in names:
        if not any(record.has_column(name) for record in records):
            absent.append(name)
    return absent


def _reject_absent_columns(ignored: Sequence[str], records: Sequence[Record]) -> None:
    absent = absent_columns(ignored, records)
    if absent:
        present = {key for record in records for key in record.fields}
        reject_unknown("column to ignore", absent, present)


def is_row(value: Any) -> bool:
    """Tells a row of data from a source's table.

    A row is known by its prompt column, because many data sets also have a column named `source`.
    """
    if not isinstance(value, Mapping):
        return False
    prompt_names = PROMPT_COLUMNS + SFT_COLUMNS
    prompts = [cell for key, cell in value.items() if column_name(str(key)) in prompt_names]
    # A table such as {source = "a.csv", prompt = "problem"} has `prompt` for `columns.prompt`.
    source_is_path = re.search("[./]", str(value.get("source", "")))
    is_mistaken_table = source_is_path and all(str(prompt).isidentifier() for prompt in prompts)
    return bool(prompts) and not is_mistaken_table


def _to_source_tables(value: Any) -> list[Any]:
    """Converts each form that `Sources` accepts into a list of sources' tables."""
    is_list = isinstance(value, list | tuple)
    is_list_of_rows = is_list and bool(value) and is_row(value[0])
    if is_list_of_rows:
        return [{"source": list(value)}]
    sources = value if is_list else [value]
    return [each if isinstance(each, dict | DataSource) else {"source": each} for each in sources]


def _check_mixture(sources: list[DataSource]) -> list[DataSource]:
    check_weights([source.weight for source in sources], ValueError)
    return sources


# The type of `data.train`. It accepts a name, a path, a table, a list of those, or a list of rows.
Sources = Annotated[
    list[DataSource], BeforeValidator(_to_source_tables), AfterValidator(_check_mixture)
]
