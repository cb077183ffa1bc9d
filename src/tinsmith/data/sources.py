"""The config's description of where rows come from, and the records that it stands for."""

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
from tinsmith.data.readers.gym_tasks import generated_records
from tinsmith.data.readers.locations import REASONING_GYM, on_hub, parse_name_and_split
from tinsmith.data.readers.options import MAX_ROW_MB, ReadOptions
from tinsmith.data.readers.scan import scan_records
from tinsmith.data.readers.text_encoding import check_encoding
from tinsmith.data.record import Record, Scanned, column_name

PROMPT_COLUMNS = ("prompt", "question", "problem")
EXAMPLE_COLUMNS = ("messages", "conversations", "input_ids", "instruction")
_COMPANION_COLUMNS = (
    "answer",
    "completion",
    "output",
    "loss_mask",
    "reward_spec",
    "chosen",
    "test_list",
)

Name = Annotated[str, Field(min_length=1)]


def _name_or_rows(given: Any) -> str | list[dict[str, Any]]:
    if isinstance(given, str | os.PathLike) and os.fspath(given):
        return str(os.fspath(given))
    if not (isinstance(given, list | tuple) and given):
        raise ValueError(
            f"should be a file, a Hub name, {REASONING_GYM}TASK or a list of rows, "
            f"not {given!r:.80}"
        )
    for number, row in enumerate(given, 1):
        if not (isinstance(row, Mapping) and all(isinstance(key, str) for key in row)):
            raise ValueError(f"row {number} should be a dict of columns by name, not {row!r:.80}")
    # pandas gives NumPy's arrays and numbers.
    return [
        {key: each.tolist() if hasattr(each, "tolist") else each for key, each in row.items()}
        for row in given
    ]


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _one_or_several(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """A lone name stays text, which is how run folders have it stored."""
    names = _as_list(given)
    if not (
        isinstance(names, list) and names and all(isinstance(name, str) and name for name in names)
    ):
        raise ValueError(f"should be a column's name, or a list of them, not {given!r:.80}")
    return handler(given)


Names = Annotated[list[Name], BeforeValidator(_as_list)]
OneOrSeveral = Annotated[str | list[str], WrapValidator(_one_or_several)]


class Columns(Settings):
    prompt: OneOrSeveral | None = None
    """Your name for the column of prompts, or a list of columns whose texts are joined by blank lines."""
    answer: Name | None = None
    """Your name for the column of answers."""
    choices: OneOrSeveral | None = None
    """Your name for the column of a multiple-choice question's choices, or a list of columns with one choice each."""
    ignore: Names = Field(default_factory=list)
    """Columns that are given no meaning, whatever their names. In RL they still reach the environment in `extras`."""

    @property
    def prompts(self) -> list[str]:
        return _as_list(self.prompt) or []

    @property
    def choice_columns(self) -> list[str]:
        return _as_list(self.choices) or []

    @property
    def named(self) -> list[str]:
        """The columns that are to be read."""
        return [*self.prompts, *(_as_list(self.answer) or []), *self.choice_columns]

    @model_validator(mode="after")
    def _refuse_reading_what_is_ignored(self) -> Self:
        for name in self.ignore:
            if name in self.named:
                raise ValueError(f"the column {name!r} cannot be both read and ignored")
        return self


class MessageFields(Settings):
    to_template: Names = Field(default_factory=list)
    """Fields of messages that go to the chat template as they are. A field that is not known is otherwise refused."""
    ignore: Names = Field(default_factory=list)
    """Fields of messages that are left out."""

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        for name in (*self.to_template, *self.ignore):
            if name in ("role", "content"):
                raise ValueError(f"a message's {name} is always read")
            if name in self.to_template and name in self.ignore:
                raise ValueError(
                    f"the field {name!r} cannot both go to the template and be ignored"
                )
        return self


class DataSource(Settings):
    source: Annotated[Any, PlainValidator(_name_or_rows)]  # a str, or a list of dicts
    """A file, a Hub data set as `owner/name[:split]`, a data set's folder as `folder[:split]`, a folder of Harbor
    tasks, `reasoning-gym:TASK`, or from Python a list of rows. The default split is `train`."""
    subset: Name | None = None
    """Of a Hub data set or a folder."""
    weight: float | None = Field(None, gt=0)
    """The source's share of a mixture. Give one to every source, or to none."""
    env_class: Name | None = None
    """For RL, the environment of every row: an id, `module:Class`, or `"default"` for the one in `[environment]`.
    Unset, each row's own."""
    data_source: Name | None = None
    """Groups the metrics of evaluation. Unset, the row's own, or else the file's stem, the Hub name or the task."""
    limit: int | None = Field(None, gt=0)
    """Reads only the first so many rows."""
    encoding: Annotated[str, AfterValidator(check_encoding)] | None = None
    """The encoding of a CSV or JSON file that is not Unicode, such as `windows-1250`, `gbk` or `shift-jis`."""
    max_row_mb: int = Field(MAX_ROW_MB, gt=0)
    """The most megabytes in one row of a file or a data set. A larger row is refused before it is read whole."""
    templated: bool = False
    """The prompts have been through the chat template already, and are encoded as they are, as are completions."""
    columns: Columns = Columns()
    message_fields: MessageFields = MessageFields()
    options: dict[str, Any] = Field(default_factory=dict)
    """A reasoning-gym task's own settings. `size` is 500 and `seed` is 0 unless they are given."""

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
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
        """Of reasoning-gym."""
        generated = isinstance(self.source, str) and self.source.startswith(REASONING_GYM)
        return self.source.removeprefix(REASONING_GYM) if generated else None

    @property
    def name(self) -> str:
        """The `data_source` of a row that has none of its own."""
        given = self.data_source or self.task
        if given:
            return given
        if not isinstance(self.source, str):
            return "default"
        name, _ = parse_name_and_split(self.source)
        if on_hub(self.source):
            return name
        path = Path(os.path.abspath(name))
        return (
            path.name
            if os.path.isdir(path)
            else Path(path.stem if path.suffix.lower() == ".gz" else path).stem
        )

    def setting(self, key: str, value: Any) -> str:
        """Words one of the source's settings as the user would give it, for a message that advises it."""
        return f"{key} = {json.dumps(value, ensure_ascii=False)} in the source's table"

    def how_to_ignore(self, *columns: str) -> str:
        return self.setting("columns.ignore", [*self.columns.ignore, *columns])

    def records(self, problems: ErrorCollector) -> list[Record]:
        """Returns the records that can be read, and adds what cannot to `problems`."""
        records = []
        with problems.collect():
            for scanned in islice(self._scan(), self.limit):
                if isinstance(scanned, UserError):
                    problems.add(scanned)
                else:
                    records.append(scanned)
        if not (self.columns.ignore and records):
            return records
        if self.limit is None:
            with problems.collect(), error_prefix(self.name):
                _refuse_absent(self.columns.ignore, records)
        return [record.ignoring(self.columns.ignore) for record in records]

    def _scan(self) -> Iterator[Scanned]:
        if self.task is not None:
            return generated_records(self.task, self.options)
        if not isinstance(self.source, str):
            return (
                Record(row, f"row {number} of the list")
                for number, row in enumerate(self.source, 1)
            )
        expected = (*self.columns.named, *PROMPT_COLUMNS, *EXAMPLE_COLUMNS, *_COMPANION_COLUMNS)
        options = ReadOptions(self.subset, expected, self.encoding, self.max_row_mb, self.setting)
        return scan_records(self.source, options)


def _refuse_absent(ignored: Sequence[str], records: Sequence[Record]) -> None:
    absent = [name for name in ignored if not any(record.columns(name) for record in records)]
    if absent:
        reject_unknown(
            "column to ignore", absent, {key for record in records for key in record.fields}
        )


def is_row(given: Any) -> bool:
    """A row is known by its prompt, since many data sets have a column named `source`."""
    if not isinstance(given, Mapping):
        return False
    prompts = [
        each
        for key, each in given.items()
        if column_name(str(key)) in PROMPT_COLUMNS + EXAMPLE_COLUMNS
    ]
    # As in {source = "a.csv", prompt = "problem"}, where `columns.prompt` was meant.
    misplaced = re.search("[./]", str(given.get("source", ""))) and all(
        str(each).isidentifier() for each in prompts
    )
    return bool(prompts) and not misplaced


def _as_tables(given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if isinstance(given, list | tuple) and given and is_row(given[0]):
        listed = [listed]
    return [each if isinstance(each, dict | DataSource) else {"source": each} for each in listed]


def _check_mixture(sources: list[DataSource]) -> list[DataSource]:
    check_weights([source.weight for source in sources], ValueError)
    return sources


# Takes a name, a path, a table, a list of any of those, or a list of rows.
Sources = Annotated[list[DataSource], BeforeValidator(_as_tables), AfterValidator(_check_mixture)]
