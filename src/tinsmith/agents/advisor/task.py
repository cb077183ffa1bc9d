"""The base class of an advisor's tasks: a problem for each row, and a score for each program."""

import math
from dataclasses import dataclass
from numbers import Real

from tinsmith.core.grader_errors import BadResultError
from tinsmith.core.rows import Row
from tinsmith.envs.base import message_text
from tinsmith.sandbox.base import Sandbox


@dataclass(frozen=True)
class Score:
    """The score of a program. Higher is better, and a reply with no program gets 0.

    The advisor and the solver both see the `note`.
    """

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
    """What the solver is set to do. A subclass implements `score`, and a run makes one instance.

    `timeout` is the seconds that one command in the `sandbox` may take.
    """

    def __init__(self, sandbox: Sandbox, timeout: float) -> None:
        self.sandbox = sandbox
        self.timeout = timeout

    def problem(self, row: Row) -> str:
        """Returns the text of the row's problem, or raises `UserError` if the row cannot be used.

        Every row is tried before the model loads.
        """
        return "\n\n".join(map(message_text, row.prompt))

    async def score(self, program: str, row: Row) -> Score:
        """Returns the program's score, also if the program is wrong.

        A `GraderError` leaves the episode out of training. Any other exception makes it wrong.
        """
        raise NotImplementedError
