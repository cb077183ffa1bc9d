"""The `binary_search` task, in which a program finds a secret number in the fewest queries."""

import inspect
import json
from typing import Any

from tinsmith.agents.advisor import binary_search_script
from tinsmith.agents.advisor.task import AdvisorTask, Score
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.sandbox.base import SandboxError

_COMMAND = ("python", "-c", inspect.getsource(binary_search_script))
_MAX_SIZE = 1000  # A linear scan's games take time by the square of this.
_RULES = (
    "Write a Python function search(n, ask) that finds a secret whole number from 1 to n, where n "
    'is {size}. ask(guess) returns "higher" if the secret is higher than the guess, "lower" if it '
    'is lower, and "correct" if it is the guess. Get "correct" in as few calls of ask as you can.'
)


class BinarySearch(AdvisorTask):
    """Scores a program by the fewest queries possible over the queries that it makes.

    Only a plan of guesses leaves the sandbox, and the queries are counted against it here. So there
    is no secret to read and no count to forge, and whatever a program prints is at best a true
    binary search.
    """

    def problem(self, row: Row) -> str:
        return f"{super().problem(row)}\n\n{_RULES.format(size=_range_size(row))}"

    async def score(self, program: str, row: Row) -> Score:
        """Returns a score from 0 to 1, of which 1 is a true binary search's."""
        size = _range_size(row)
        request = json.dumps({"program": program, "size": size})
        result = await self.sandbox.run(_COMMAND, stdin=request, timeout=self.timeout)
        _, started, program_stderr = result.stderr.partition(binary_search_script.STARTED)
        if not started:
            raise SandboxError(
                f"Python stopped before it came to the solver's program: {result.complaint()}"
            )
        if result.exceeded:
            return Score(0, f"failed: {result.complaint()}")
        try:
            queries = _count_queries(json.loads(result.stdout), size)
        except (ValueError, TypeError, LookupError, RecursionError):
            # The program can print anything.
            last_line = program_stderr.strip().rpartition("\n")[2]
            return Score(0, f"failed: {last_line or 'it did not play its games to the end'}")
        # The k-th query can end the games of at most 2^(k-1) secrets.
        fewest = sum(number.bit_length() for number in range(1, size + 1))
        return Score(fewest / queries, f"{queries / size:.1f} queries on average")


def _count_queries(plan: Any, size: int) -> int:
    """Returns the queries that the plan takes, summed over every secret from 1 to `size`."""
    total = 0
    ranges = [(1, size)]
    while ranges:
        low, high = ranges.pop()
        *wasted, guess = plan[f"{low}-{high}"]
        if type(guess) is not int or not low <= guess <= high:
            raise ValueError(guess)
        total += (len(wasted) + 1) * (high - low + 1)
        if low < guess:
            ranges.append((low, guess - 1))
        if guess < high:
            ranges.append((guess + 1, high))
    return total


def _range_size(row: Row) -> int:
    text = str(row.extras.get("n")).strip()  # A CSV file has it as text.
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_SIZE):
        raise UserError(
            f"it needs a column n with a whole number from 1 to {_MAX_SIZE}, not {text:.80}"
        )
    return int(text)
