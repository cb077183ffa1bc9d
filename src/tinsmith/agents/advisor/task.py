"""What an advisor's solver is set to do: a problem for each row, and a way to score a program for it."""

import math
from dataclasses import dataclass
from numbers import Real

from tinsmith.core.grader_errors import BadResultError
from tinsmith.core.rows import Row
from tinsmith.envs.base import message_text
from tinsmith.sandbox.base import Sandbox


@dataclass(frozen=True)
class Score:
    """Higher is better, and 0 is what no program at all gets. The advisor and the solver both see the `note`."""

    value: float
    note: str = ""

    def __post_init__(self) -> None:
        value: object = self.value
        if not (isinstance(value, Real) and 0 <= self.value < math.inf):
            raise BadResultError(
                f"a score should be a finite number of at least 0, not {value!r:.80}"
            )
        note: object = self.note
        if not isinstance(note, str):
            raise BadResultError(f"a score's note should be text, not {note!r:.80}")


class AdvisorTask:
    """A run makes one. `timeout` is the seconds that one command may take."""

    def __init__(self, sandbox: Sandbox, timeout: float) -> None:
        self.sandbox = sandbox
        self.timeout = timeout

    def problem(self, row: Row) -> str:
        """Raises `UserError` for a row that cannot be used. Every row is tried before the model loads."""
        return "\n\n".join(map(message_text, row.prompt))

    async def score(self, program: str, row: Row) -> Score:
        """A wrong program gets a score too. An exception makes the episode a wrong one, but see `GraderError`."""
        raise NotImplementedError
