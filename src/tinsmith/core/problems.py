"""Collects the problems that several checks find, so that a user hears of them all at once."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from tinsmith.core.errors import SeveralErrors, UserError

T = TypeVar("T")
R = TypeVar("R")

_ROW = re.compile(r"\b(line|row) \d")
_MAX_CAUSES = 50
_MAX_PLACES = 10


@dataclass
class _Cause:
    """One cause, as it was first reported, and the other places that have it."""

    first: UserError
    other_places: list[str] = field(default_factory=list)
    repeats: int = 0

    def describe(self) -> str:
        if not self.repeats:
            return str(self.first)
        places = "; ".join(self.other_places)
        unnamed = self.repeats - len(self.other_places)
        more = f"; and {unnamed:,} more" if unnamed else ""
        return f"{self.first} (likewise {places}{more})"


class Problems:
    """Errors such as `a.csv, line 3: cause` are grouped by cause, so a million bad rows take one line of text."""

    def __init__(self) -> None:
        self._causes: dict[str, _Cause] = {}
        self._unlisted = 0

    def __bool__(self) -> bool:
        return bool(self._causes)

    def add(self, error: UserError) -> None:
        if isinstance(error, SeveralErrors):
            for message in error.messages:
                self.add(UserError(message))
            return
        place, _, cause = str(error).partition(": ")
        key = cause if cause and _ROW.search(place) else str(error)
        known = self._causes.get(key)
        if known is None and len(self._causes) == _MAX_CAUSES:
            self._unlisted += 1
        elif known is None:
            self._causes[key] = _Cause(error)
        elif str(error) != str(known.first) and place not in known.other_places:
            known.repeats += 1
            if len(known.other_places) < _MAX_PLACES:
                known.other_places.append(place)

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Records a `UserError` that ends the block, and goes on after the block."""
        try:
            yield
        except UserError as error:
            self.add(error)

    def each(self, items: Iterable[T], function: Callable[[T], R]) -> list[R]:
        """Returns the function's results, without those of the items for which it raised `UserError`."""
        results = []
        for item in items:
            try:
                results.append(function(item))
            except UserError as error:
                self.add(error)
        return results

    def raise_any(self) -> None:
        """Raises a lone problem as it was found, and several as one `SeveralErrors`."""
        causes = list(self._causes.values())
        if len(causes) == 1 and not causes[0].repeats:
            raise causes[0].first
        messages = [cause.describe() for cause in causes]
        if self._unlisted:
            messages.append(f"{self._unlisted:,} more problems are not listed")
        if messages:
            raise SeveralErrors(messages)


def check_each(items: Iterable[T], check: Callable[[T], R]) -> list[R]:
    """Returns the results of the check for all the items, or raises all of their problems together."""
    problems = Problems()
    results = problems.each(items, check)
    problems.raise_any()
    return results
