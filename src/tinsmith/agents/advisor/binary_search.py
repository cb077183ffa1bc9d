"""The binary-search task: a program finds a secret number, and is scored by how few queries that takes."""

import inspect
import json
from typing import Any

from tinsmith.agents.advisor import binary_search_script as harness
from tinsmith.agents.advisor.task import AdvisorTask, Score
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.sandbox.base import SandboxError

_COMMAND = ("python", "-c", inspect.getsource(harness))
_LARGEST = 1000  # a linear scan's games take time by the square of this
_RULES = (
    "Write a Python function search(n, ask) that finds a secret whole number from 1 to n, "
    "where n is {size}. "
    'ask(guess) returns "higher" if the secret is higher than the guess, "lower" if it is lower, '
    'and "correct" if it '
    'is the guess. Get "correct" in as few calls of ask as you can.'
)


class BinarySearch(AdvisorTask):
    """Only a plan of guesses leaves the sandbox. The secrets are tried against it here, where the queries are counted.

    So there is no secret to read and no count to forge, and whatever a program prints is at best a true binary search.
    """

    def problem(self, row: Row) -> str:
        return f"{super().problem(row)}\n\n{_RULES.format(size=_size(row))}"

    async def score(self, program: str, row: Row) -> Score:
        size = _size(row)
        request = json.dumps({"program": program, "size": size})
        ran = await self.sandbox.run(_COMMAND, stdin=request, timeout=self.timeout)
        _, started, complaints = ran.stderr.partition(harness.STARTED)
        if not started:
            raise SandboxError(
                f"Python stopped before it came to the solver's program: {ran.complaint()}"
            )
        if ran.exceeded:
            return Score(0, f"failed: {ran.complaint()}")
        try:
            queries = _queries(json.loads(ran.stdout), size)
        except (
            ValueError,
            TypeError,
            LookupError,
            RecursionError,
        ):  # the program can print anything
            last_line = complaints.strip().rpartition("\n")[2]
            return Score(0, f"failed: {last_line or 'it did not play its games to the end'}")
        # The k-th query can end the games of at most 2^(k-1) secrets.
        fewest = sum(number.bit_length() for number in range(1, size + 1))
        return Score(fewest / queries, f"{queries / size:.1f} queries on average")


def _queries(plan: Any, size: int) -> int:
    """The sum over every secret."""
    total, ranges = 0, [(1, size)]
    while ranges:
        low, high = ranges.pop()
        *wasted, guess = plan[f"{low}-{high}"]
        if type(guess) is not int or not low <= guess <= high:
            raise ValueError(guess)
        total += (len(wasted) + 1) * (high - low + 1)
        ranges += [
            (start, end) for start, end in ((low, guess - 1), (guess + 1, high)) if start <= end
        ]
    return total


def _size(row: Row) -> int:
    given = str(row.extras.get("n")).strip()  # a CSV file has it as text
    if not (given.isdecimal() and 1 <= int(given) <= _LARGEST):
        raise UserError(
            f"it needs a column n with a whole number from 1 to {_LARGEST}, not {given:.80}"
        )
    return int(given)
