"""One row of a file as it was read, before its columns are given a meaning."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tinsmith.core.errors import UserError
from tinsmith.core.rows import is_blank


def column_name(written: str) -> str:
    """` Data Source` and `data_source` name the same column."""
    return re.sub(r"\s+", "_", written.replace("\ufeff", "").strip().lower())


@dataclass(frozen=True)
class Record:
    fields: Mapping[str, Any]
    origin: str  # as in "train.csv, line 3"
    # Delimited cells are all text. Arrow gives each object the keys of the others in its column, as nulls.
    format: Literal["delimited", "json", "arrow"] = "json"
    spellings: Mapping[str, str] = field(default_factory=dict)  # of the fields that are floats, as in "1.50"
    file: str | None = None
    used: set[str] = field(default_factory=set, compare=False)  # the columns that a reader has given a meaning

    def error(self, message: str) -> UserError:
        return UserError(f"{self.origin}: {message}")

    def columns(self, name: str) -> list[str]:
        """The columns that `name` may mean, in any letter case. An exact match stands alone."""
        return [name] if name in self.fields else [key for key in self.fields if column_name(key) == column_name(name)]

    def find(self, *names: str) -> str | None:
        """The first of these columns that has a value, as the record spells it."""
        for name in names:
            filled = [key for key in self.columns(name) if not is_blank(self.fields[key])]
            if len(filled) > 1:
                raise self.error(f"both {filled[0]!r} and {filled[1]!r} could be the {name}. Rename one")
            if filled:
                return filled[0]
        return None

    def require(self, *names: str, remedy: str = "") -> str:
        if key := self.find(*names):
            return key
        if empty := [key for name in names for key in self.columns(name)]:
            raise self.error(f"{empty[0]!r} is empty. Fill it in, or remove the row")
        wanted, found = " or ".join(map(repr, names)), ", ".join(map(repr, self.fields)) or "none"
        raise self.error(f"there is no {wanted} column. The columns are: {found:.300}. {remedy}".rstrip(". "))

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
            return json.loads(value)
        except ValueError as error:
            try:
                return ast.literal_eval(value.strip())
            except (ValueError, SyntaxError, TypeError):
                raise self.error(f"{key!r} should hold JSON, not {value!r:.80} ({error})") from None
