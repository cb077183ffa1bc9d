"""The config's description of where rows come from, and the records that it stands for."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from tinsmith.core.problems import Problems
from tinsmith.core.settings import Settings
from tinsmith.data.generated import generated_records
from tinsmith.data.locations import REASONING_GYM, on_hub, split_off
from tinsmith.data.order import check_weights
from tinsmith.data.record import Record, column_name
from tinsmith.data.records import read_records

PROMPT_COLUMNS = ("prompt", "question")
EXAMPLE_COLUMNS = ("messages", "conversations", "input_ids", "instruction")
_COMPANION_COLUMNS = ("answer", "completion", "output", "loss_mask", "reward_spec")

Name = Annotated[str, Field(min_length=1)]


def _name_or_rows(given: Any) -> str | list[dict[str, Any]]:
    if isinstance(given, str | os.PathLike) and os.fspath(given):
        return str(os.fspath(given))
    if not (isinstance(given, list | tuple) and given):
        raise ValueError(f"should be a file, a Hub name, {REASONING_GYM}TASK or a list of rows, not {given!r:.80}")
    for number, row in enumerate(given, 1):
        if not (isinstance(row, Mapping) and all(isinstance(key, str) for key in row)):
            raise ValueError(f"row {number} should be a dict of columns by name, not {row!r:.80}")
    # pandas gives NumPy's arrays and numbers.
    return [{key: each.tolist() if hasattr(each, "tolist") else each for key, each in row.items()} for row in given]


class Columns(Settings):
    prompt: Name | None = None
    """Your name for the column of prompts."""
    answer: Name | None = None
    """Your name for the column of answers."""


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
    columns: Columns = Columns()
    options: dict[str, Any] = Field(default_factory=dict)
    """A reasoning-gym task's own settings. `size` is 500 and `seed` is 0 unless they are given."""

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        if self.task is None:
            self.refuse_idle(["options"], f"the source is {REASONING_GYM}TASK")
        else:
            self.refuse_idle(["columns"], "the source is a file, a data set or a list of rows")
        if self.task is not None or not isinstance(self.source, str):
            self.refuse_idle(["subset"], "the source is a data set on the Hub or in a folder")
        return self

    @property
    def task(self) -> str | None:
        """Of reasoning-gym."""
        generated = isinstance(self.source, str) and self.source.startswith(REASONING_GYM)
        return self.source.removeprefix(REASONING_GYM) if generated else None

    @property
    def name(self) -> str:
        """The `data_source` of a row that has none of its own."""
        if given := self.data_source or self.task:
            return given
        if not isinstance(self.source, str):
            return "default"
        name, _ = split_off(self.source)
        if on_hub(self.source):
            return name
        path = Path(os.path.abspath(name))
        return path.name if os.path.isdir(path) else Path(path.stem if path.suffix.lower() == ".gz" else path).stem

    def records(self, problems: Problems) -> list[Record]:
        """Returns the records that can be read, and adds what cannot to `problems`."""
        records = []
        with problems.caught():
            for record in self._scan():
                records.append(record)
        return records

    def _scan(self) -> Iterator[Record]:
        if self.task is not None:
            records = generated_records(self.task, self.options)
        elif isinstance(self.source, str):
            own = filter(None, (self.columns.prompt, self.columns.answer))
            expected = (*own, *PROMPT_COLUMNS, *EXAMPLE_COLUMNS, *_COMPANION_COLUMNS)
            records = read_records(self.source, subset=self.subset, expected=expected)
        else:
            records = (Record(row, f"row {number} of the list") for number, row in enumerate(self.source, 1))
        return islice(records, self.limit)


def is_row(given: Any) -> bool:
    """A row is known by its prompt, since many data sets have a column named `source`."""
    if not isinstance(given, Mapping):
        return False
    prompts = [each for key, each in given.items() if column_name(str(key)) in PROMPT_COLUMNS + EXAMPLE_COLUMNS]
    # As in {source = "a.csv", prompt = "problem"}, where `columns.prompt` was meant.
    misplaced = re.search("[./]", str(given.get("source", ""))) and all(str(each).isidentifier() for each in prompts)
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
