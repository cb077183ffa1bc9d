"""Collects the errors of several checks, so that the user sees them all at once."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from tinsmith.core.errors import MultipleErrors, UserError

T = TypeVar("T")
R = TypeVar("R")

_ROW_LOCATION = re.compile(r"\b(line|row) \d")
_MAX_GROUPS = 50
_MAX_LOCATIONS = 10


@dataclass
class _ErrorGroup:
    """The errors that have one cause: the first in full, and the locations of the others."""

    first: UserError
    other_locations: list[str] = field(default_factory=list)  # At most `_MAX_LOCATIONS`.
    repeats: int = 0

    def add_repeat(self, error: UserError, location: str) -> None:
        if str(error) == str(self.first) or location in self.other_locations:
            return
        self.repeats += 1
        if len(self.other_locations) < _MAX_LOCATIONS:
            self.other_locations.append(location)

    def describe(self) -> str:
        if not self.repeats:
            return str(self.first)
        locations = "; ".join(self.other_locations)
        unlisted = self.repeats - len(self.other_locations)
        more = f"; and {unlisted:,} more" if unlisted else ""
        return f"{self.first} (likewise {locations}{more})"


class ErrorCollector:
    """Collects `UserError`s, to raise them together. It is true once it holds one.

    Errors of the form `a.csv, line 3: cause` are grouped by their cause, so a million bad rows
    take one line of text.
    """

    def __init__(self) -> None:
        self._groups: dict[str, _ErrorGroup] = {}
        self._unlisted = 0

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, error: UserError) -> None:
        if isinstance(error, MultipleErrors):
            for message in error.messages:
                self.add(UserError(message))
            return
        location, _, cause = str(error).partition(": ")
        key = cause if cause and _ROW_LOCATION.search(location) else str(error)
        if key in self._groups:
            self._groups[key].add_repeat(error, location)
        elif len(self._groups) < _MAX_GROUPS:
            self._groups[key] = _ErrorGroup(error)
        else:
            self._unlisted += 1

    @contextlib.contextmanager
    def collect(self) -> Iterator[None]:
        """Records a `UserError` that the block raises, and goes on after the block."""
        try:
            yield
        except UserError as error:
            self.add(error)

    def map(self, items: Iterable[T], function: Callable[[T], R]) -> list[R]:
        """Calls the function on each item, and returns its results.

        An item for which it raises `UserError` has no result, and the error is recorded.
        """
        results = []
        for item in items:
            try:
                results.append(function(item))
            except UserError as error:
                self.add(error)
        return results

    def raise_if_any(self) -> None:
        """Raises a single error unchanged, and several as one `MultipleErrors`."""
        groups = list(self._groups.values())
        if len(groups) == 1 and not groups[0].repeats:
            raise groups[0].first
        messages = [group.describe() for group in groups]
        if self._unlisted:
            messages.append(f"{self._unlisted:,} more problems are not listed")
        if messages:
            raise MultipleErrors(messages)


def check_each(items: Iterable[T], check: Callable[[T], R]) -> list[R]:
    """Returns the check's result for every item, or raises all of their errors together."""
    errors = ErrorCollector()
    results = errors.map(items, check)
    errors.raise_if_any()
    return results
