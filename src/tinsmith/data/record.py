"""One row of a data source as it was read, before its columns are given a meaning."""

import ast
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tinsmith.core.errors import UserError
from tinsmith.core.rows import is_blank


def column_name(header: str) -> str:
    """Normalises a column's name, so that ` Data Source` and `data_source` are the same."""
    return re.sub(r"\s+", "_", header.replace("\ufeff", "").strip().lower())


def parse_nested(text: str) -> Any:
    """Parses JSON, or a Python literal as pandas writes one. Raises `ValueError` for other text."""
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


# The rows of a source mostly have the same keys, and each row is asked for dozens of names.
@functools.lru_cache(4096)
def _match_names(keys: tuple[str, ...], names: tuple[str, ...]) -> Mapping[str, tuple[str, ...]]:
    """Returns the keys that each name may mean, for the names that match any key."""
    matches = {}
    for name in names:
        if name in keys:
            matching_keys: tuple[str, ...] = (name,)
        else:
            matching_keys = tuple(key for key in keys if column_name(key) == column_name(name))
        if matching_keys:
            matches[name] = matching_keys
    return matches


@dataclass(frozen=True)
class Record:
    """A row's columns, and where the row came from.

    A *name* is what a reader asks for, such as `answer`. A *key* is the column as this record
    spells it, such as `Answer`. The methods that read a value also add its key to `used_keys`, so
    that a column which no reader has interpreted can be found afterwards.
    """

    fields: Mapping[str, Any]
    origin: str  # for error messages, as in "train.csv, line 3"
    # The cells of a CSV or TSV file do not say what type they have.
    format: Literal["csv", "json", "arrow"] = "json"
    # How the file spells the fields that are numbers, as in "1.50".
    number_texts: Mapping[str, str] = field(default_factory=dict)
    file: str | None = None
    # Arrow pads each object with nulls for the keys that other objects in its column have. This
    # function returns a column's value without them.
    get_unpadded: Callable[[str], Any] | None = field(default=None, compare=False)
    # The columns that the config has taken out of `fields`.
    ignored: Mapping[str, Any] = field(default_factory=dict)
    used_keys: set[str] = field(default_factory=set, compare=False)

    def error(self, message: str) -> UserError:
        """Returns an error whose message begins with this record's origin."""
        return UserError(f"{self.origin}: {message}")

    def ignoring(self, names: Iterable[str]) -> "Record":
        """Returns a copy with these columns moved from `fields` to `ignored`."""
        ignored = {key: self.fields[key] for name in names for key in self.columns(name)}
        fields = {key: value for key, value in self.fields.items() if key not in ignored}
        return dataclasses.replace(self, fields=fields, ignored=ignored)

    def columns(self, name: str) -> tuple[str, ...]:
        """Returns the keys that a name may mean in any letter case, or only its exact match."""
        return _match_names(tuple(self.fields), (name,)).get(name, ())

    def has_column(self, *names: str) -> bool:
        """Returns whether the record has any of these columns, even an empty one."""
        return bool(_match_names(tuple(self.fields), names))

    def find(self, *names: str) -> str | None:
        """Returns the key of the first of these columns that has a value, or None."""
        for name, keys in _match_names(tuple(self.fields), names).items():
            key = self._filled_key(name, keys)
            if key is not None:
                return key
        return None

    def find_all(self, *names: str) -> Iterator[str]:
        """Yields the key of each of these columns that has a value."""
        for name, keys in _match_names(tuple(self.fields), names).items():
            key = self._filled_key(name, keys)
            if key:
                yield key

    def require(self, *names: str, remedy: str = "") -> str:
        """Returns what `find` does, or raises an error, with the `remedy` if no column exists."""
        key = self.find(*names)
        if key:
            return key
        empty_keys = [key for name in names for key in self.columns(name)]
        if empty_keys:
            raise self.error(f"{empty_keys[0]!r} is empty. Fill it in, or remove the row")
        wanted = " or ".join(map(repr, names))
        present = ", ".join(map(repr, self.fields)) or "none"
        message = f"there is no {wanted} column. The columns are: {present:.300}. {remedy}"
        raise self.error(message.rstrip(". "))

    def use(self, key: str) -> Any:
        """Returns a column's value, and marks the column as used."""
        self.used_keys.add(key)
        return self.fields[key]

    def text(self, key: str) -> str:
        """Reads a column as text. A number is spelled as the file has it."""
        value = self.use(key)
        if isinstance(value, str):
            return value
        if not isinstance(value, int | float):
            raise self.error(f"{key!r} should be text, not {value!r:.80}")
        return self.number_texts.get(key) or json.dumps(value)

    def nested(self, key: str) -> Any:
        """Reads a list or an object, which a cell may hold as JSON or as a Python literal."""
        value = self.use(key)
        if not isinstance(value, str):
            return value
        try:
            return parse_nested(value)
        except ValueError as error:
            raise self.error(f"{key!r} should hold JSON, not {value!r:.80} ({error})") from None

    def nested_without_padding(self, key: str) -> Any:
        """Reads a column as `nested` does, without the nulls that Arrow has padded it with."""
        value = self.nested(key)
        if self.get_unpadded is None or isinstance(self.fields[key], str):
            return value
        return self.get_unpadded(key)

    def _filled_key(self, name: str, keys: tuple[str, ...]) -> str | None:
        """Returns the one key that has a value, and raises an error if several do."""
        filled = [key for key in keys if not is_blank(self.fields[key])]
        if len(filled) > 1:
            raise self.error(
                f"both {filled[0]!r} and {filled[1]!r} could be the {name}. Rename one"
            )
        return filled[0] if filled else None


# A reader yields an error in place of a row that it cannot read, and raises one if it cannot go on.
RecordOrError: TypeAlias = Record | UserError
