"""One row of a file as it was read, before its columns are given a meaning."""

import ast
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tinsmith.core.errors import UserError
from tinsmith.core.rows import is_blank


def column_name(written: str) -> str:
    """` Data Source` and `data_source` name the same column."""
    return re.sub(r"\s+", "_", written.replace("\ufeff", "").strip().lower())


def parse_nested(text: str) -> Any:
    """Parses JSON or, as pandas writes lists and objects, a Python literal. Raises `ValueError` for anything else."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise ValueError(str(error)) from None


def parse_if_nested(value: Any) -> Any:
    """Returns the list or object that a cell holds as text, and any other value as it is."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    try:
        return parse_nested(value)
    except ValueError:
        return value


@functools.lru_cache(4096)
def _matching_columns(keys: tuple[str, ...], name: str) -> tuple[str, ...]:
    """The rows of a source mostly have the same columns, so the result is cached."""
    if name in keys:
        return (name,)
    return tuple(key for key in keys if column_name(key) == column_name(name))


@dataclass(frozen=True)
class Record:
    fields: Mapping[str, Any]
    origin: str  # as in "train.csv, line 3"
    format: Literal["delimited", "json", "arrow"] = (
        "json"  # delimited cells do not say what type they have
    )
    spellings: Mapping[str, str] = field(
        default_factory=dict
    )  # of the fields that are numbers, as in "1.50"
    file: str | None = None
    # Arrow gives each object the keys of the others in its column, as nulls. This gives a column without them.
    unpadded: Callable[[str], Any] | None = field(default=None, compare=False)
    ignored: Mapping[str, Any] = field(
        default_factory=dict
    )  # the columns that the config has taken out of `fields`
    used: set[str] = field(
        default_factory=set, compare=False
    )  # the columns that a reader has given a meaning

    def error(self, message: str) -> UserError:
        return UserError(f"{self.origin}: {message}")

    def ignoring(self, names: Iterable[str]) -> "Record":
        """Returns the record with these columns moved from `fields` to `ignored`."""
        ignored = {key: self.fields[key] for name in names for key in self.columns(name)}
        fields = {key: value for key, value in self.fields.items() if key not in ignored}
        return dataclasses.replace(self, fields=fields, ignored=ignored)

    def columns(self, name: str) -> tuple[str, ...]:
        """The columns that `name` may mean, in any letter case. An exact match stands alone."""
        return _matching_columns(tuple(self.fields), name)

    def find(self, *names: str) -> str | None:
        """The first of these columns that has a value, as the record spells it."""
        keys = tuple(self.fields)
        for name in names:
            matches = _matching_columns(keys, name)
            if not matches:
                continue
            filled = [key for key in matches if not is_blank(self.fields[key])]
            if len(filled) > 1:
                raise self.error(
                    f"both {filled[0]!r} and {filled[1]!r} could be the {name}. Rename one"
                )
            if filled:
                return filled[0]
        return None

    def require(self, *names: str, remedy: str = "") -> str:
        key = self.find(*names)
        if key:
            return key
        empty = [key for name in names for key in self.columns(name)]
        if empty:
            raise self.error(f"{empty[0]!r} is empty. Fill it in, or remove the row")
        wanted, found = " or ".join(map(repr, names)), ", ".join(map(repr, self.fields)) or "none"
        raise self.error(
            f"there is no {wanted} column. The columns are: {found:.300}. {remedy}".rstrip(". ")
        )

    def use(self, key: str) -> Any:
        """Returns a column's value, and notes that the column has been used."""
        self.used.add(key)
        return self.fields[key]

    def text(self, key: str) -> str:
        """A single value as it was written."""
        value = self.use(key)
        if isinstance(value, str):
            return value
        if not isinstance(value, int | float):
            raise self.error(f"{key!r} should be text, not {value!r:.80}")
        return self.spellings.get(key) or json.dumps(value)

    def nested(self, key: str) -> Any:
        """A list or an object, which a cell may hold as JSON or, when pandas wrote it, as a Python literal."""
        value = self.use(key)
        if not isinstance(value, str):
            return value
        try:
            return parse_nested(value)
        except ValueError as error:
            raise self.error(f"{key!r} should hold JSON, not {value!r:.80} ({error})") from None

    def nested_without_padding(self, key: str) -> Any:
        """Returns what `nested` does, less the nulls that Arrow has put in."""
        value = self.nested(key)
        if self.unpadded is None or isinstance(self.fields[key], str):
            return value
        return self.unpadded(key)


# A reader gives an error in the place of a row that it cannot read, and raises one where it cannot go on.
Scanned: TypeAlias = Record | UserError
