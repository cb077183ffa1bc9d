"""What the readers of files and data sets are told about a source."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tinsmith.core.errors import UserError

MAX_ROW_MB = 64


@dataclass(frozen=True)
class ReadOptions:
    subset: str | None = None
    expected: Collection[
        str
    ] = ()  # names of columns, by which a table's header is told from a title above it
    encoding: str | None = None
    max_row_mb: int = MAX_ROW_MB
    # Words a setting as the user would give it. It is None where the user has no way to give one.
    setting: Callable[[str, Any], str] | None = None

    @property
    def max_row_size(self) -> int:
        """The limit counts the characters of a text file, and the bytes of Arrow's data."""
        return self.max_row_mb * 2**20

    def offer(self, wording: str, key: str, value: Any) -> str:
        """Returns the wording with the setting in the place of `{}`, or nothing if the user has no way to give it."""
        return wording.format(self.setting(key, value)) if self.setting else ""

    def refuse_encoding(self, name: str) -> None:
        """Refuses an encoding that was given for a source which has no text files."""
        if self.encoding:
            raise UserError(
                f"{name} is not CSV or JSON, so an encoding has no effect on it. "
                "Remove the encoding"
            )

    def too_large(self, origin: str) -> "RowTooLargeError":
        remedy = "Remove it" + self.offer(
            ", or raise the limit with {}", "max_row_mb", 4 * self.max_row_mb
        )
        return RowTooLargeError(
            f"{origin}: this row is too large, at over {self.max_row_mb} MB. {remedy}"
        )


class RowTooLargeError(UserError):
    """A row is over the limit of size, so it was not read to its end."""
