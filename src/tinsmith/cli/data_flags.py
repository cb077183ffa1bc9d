"""A data source from the command line, whose messages name flags in place of a config's keys."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, Self

from tinsmith.core.errors import UserError
from tinsmith.data.sources import DataSource

_FLAGS_BY_KEY = {
    "columns.prompt": "--prompt-column",
    "columns.answer": "--answer-column",
    "columns.choices": "--choices-column",
    "columns.ignore": "--ignore-column",
    "columns": "a flag that names a column",
    "message_fields.to_template": "--template-field",
    "message_fields.ignore": "--ignore-field",
    "message_fields": "a flag that names a field",
    "encoding": "--encoding",
    "max_row_mb": "--max-row-mb",
    "subset": "--subset",
    "source": "FILE",
}
# A key at the start of a line of an error message, after any bullet and before any list index.
_KEY_AT_START = re.compile(
    rf"^(- +| *)({'|'.join(map(re.escape, _FLAGS_BY_KEY))})(\.\d+)?(?=[: ])", re.MULTILINE
)


class FlagSource(DataSource):
    """The data source of `tinsmith data show`."""

    @classmethod
    def from_flags(cls, table: Mapping[str, Any]) -> Self:
        """Parses a table of the flags' values, and names the flag in any error."""
        try:
            return cls.parse(table)
        except UserError as error:
            message = _KEY_AT_START.sub(
                lambda match: match[1] + _FLAGS_BY_KEY[match[2]], str(error)
            )
            raise UserError(message) from None

    def format_setting(self, key: str, value: Any) -> str:
        """Returns the flags that would give the key this value."""
        values = value if isinstance(value, list) else [value]
        return " ".join(f"{_FLAGS_BY_KEY[key]} {shlex.quote(str(each))}" for each in values)
