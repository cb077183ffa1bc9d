"""The settings of a data source that the readers need."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tinsmith.core.errors import UserError

MAX_ROW_MB = 64


class RowTooLargeError(UserError):
    """A row is over the size limit, so it was not read to its end."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file or a data set."""

    subset: str | None = None
    # Column names by which a table's header is told apart from a title above it.
    expected_columns: Collection[str] = ()
    encoding: str | None = None
    max_row_mb: int = MAX_ROW_MB
    # Formats a key and a value as the user would write them in a config, for error messages. It is
    # None if the user has no way to give this source any settings.
    format_setting: Callable[[str, Any], str] | None = None

    @property
    def max_row_size(self) -> int:
        """The size limit of a row, in characters for a text file and in bytes for Arrow data."""
        return self.max_row_mb * 2**20

    def suggest_setting(self, wording: str, key: str, value: Any) -> str:
        """Returns the wording with the setting in place of `{}`, or "" if it cannot be given."""
        if self.format_setting is None:
            return ""
        return wording.format(self.format_setting(key, value))

    def reject_encoding(self, name: str) -> None:
        """Raises `UserError` if an encoding was given, for a source that has no text files."""
        if self.encoding:
            raise UserError(
                f"{name} is not CSV or JSON, so an encoding has no effect on it. "
                "Remove the encoding"
            )

    def too_large_error(self, origin: str) -> RowTooLargeError:
        """Returns the error for a row that is over the size limit."""
        raise_limit = self.suggest_setting(
            ", or raise the limit with {}", "max_row_mb", 4 * self.max_row_mb
        )
        return RowTooLargeError(
            f"{origin}: this row is too large, at over {self.max_row_mb} MB. Remove it{raise_limit}"
        )
