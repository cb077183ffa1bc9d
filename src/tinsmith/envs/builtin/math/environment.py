"""The `math` and `aime` environments, in which an answer is right if it has the row's value."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import PositiveFloat

from tinsmith.core.rows import Row
from tinsmith.envs.base import (
    Environment,
    Episode,
    InstructionSettings,
    SingleTurnEpisode,
    prompt_text,
)
from tinsmith.envs.builtin.answer import accepted_answers, check_answers
from tinsmith.envs.builtin.math.notation import bases_named_in
from tinsmith.envs.parsing.answer_format import add_format_instruction, requested_format
from tinsmith.envs.parsing.final_answer import final_answer
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.envs.worker_pool import WorkerPool

_FORMAT = "Work it out, then give the final answer in \\boxed{}."
# Two letters together that are not part of a LaTeX command.
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}")
_ASKS_FOR_RATIO = re.compile(r"\b(?:ratios?|odds)\b", re.IGNORECASE)
_WARM_UP_ARGS: tuple[Any, ...] = ("\\frac{x}{2}", ["0.5x"], [], False)


class MathSettings(InstructionSettings):
    """The config table of `math` or `aime`."""

    timeout: PositiveFloat = 10.0
    """Seconds for one comparison."""


class MathEnvironment(Environment):
    """Gives 1 for an answer of the right value, else 0. Workers make the comparisons."""

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = MathSettings.parse(config, table)
        self._workers = WorkerPool(
            "tinsmith.envs.builtin.math.equality:equals_any", self._settings.timeout, _WARM_UP_ARGS
        )

    async def check(self, rows: Sequence[Row]) -> None:
        check_answers(rows)
        await self._workers.call(*_WARM_UP_ARGS)

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        """Starts an episode. The row's answer may be a worked solution that marks its result."""
        prompt = add_format_instruction(row.prompt, self._settings.instruction, _FORMAT)
        tags = requested_format(prompt).tags
        truths = [final_answer(truth) or truth for truth in accepted_answers(row)]
        question = prompt_text(row.prompt)
        bases = bases_named_in(question)
        is_ratio = bool(_ASKS_FOR_RATIO.search(question))

        async def grade(reply: str) -> float:
            answer = final_answer(reply, tags) or _bare_expression(reply)
            if not answer:
                return self.wrong_reward
            if answer in truths or await self._workers.call(answer, truths, bases, is_ratio):
                return 1.0
            return self.wrong_reward

        return SingleTurnEpisode(prompt, grade)

    def close(self) -> None:
        self._workers.close()


class AimeEnvironment(MathEnvironment):
    """Grades as `math` does, but gives -1 for a wrong answer."""

    wrong_reward = -1.0


def _bare_expression(reply: str) -> str:
    """Returns a reply that is one line with no words, or else "".

    Prose is not searched for a number, or a reply that was cut short could be right by chance.
    """
    text = strip_reasoning(reply).strip()
    return "" if _WORD.search(text) or "\n" in text else text
