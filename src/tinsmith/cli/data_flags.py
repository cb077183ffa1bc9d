"""A source that was given on the command line, whose messages name flags where a config's would name keys."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, Self

from tinsmith.core.errors import UserError
from tinsmith.data.sources import DataSource

_FLAGS = {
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
_KEY_AT_START = re.compile(
    rf"^(- +| *)({'|'.join(map(re.escape, _FLAGS))})(\.\d+)?(?=[: ])", re.MULTILINE
)


class FlagSource(DataSource):
    @classmethod
    def from_flags(cls, table: Mapping[str, Any]) -> Self:
        try:
            return cls.parse(table)
        except UserError as error:
            raise UserError(
                _KEY_AT_START.sub(lambda key: key[1] + _FLAGS[key[2]], str(error))
            ) from None

    def setting(self, key: str, value: Any) -> str:
        values = value if isinstance(value, list) else [value]
        return " ".join(f"{_FLAGS[key]} {shlex.quote(str(each))}" for each in values)
