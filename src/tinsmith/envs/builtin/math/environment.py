"""Mathematics, in which an answer is right if it has the value of the row's."""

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
    message_text,
)
from tinsmith.envs.builtin.answer import answers, check_answers
from tinsmith.envs.builtin.math.notation import bases_named_in
from tinsmith.envs.parsing.answer_format import format_of, with_format
from tinsmith.envs.parsing.final_answer import final_answer
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.envs.worker_pool import WorkerPool

_FORMAT = "Work it out, then give the final answer in \\boxed{}."
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}")
_RATIO = re.compile(r"\b(?:ratios?|odds)\b", re.IGNORECASE)
_WARM_UP: tuple[Any, ...] = ("\\frac{x}{2}", ["0.5x"], [], False)


class MathSettings(InstructionSettings):
    timeout: PositiveFloat = 10.0
    """Seconds for one comparison."""


class Math(Environment):
    wrong = 0.0

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = MathSettings.parse(config, table)
        self._workers = WorkerPool(
            "tinsmith.envs.builtin.math.equality:equals_any", self._settings.timeout, _WARM_UP
        )

    async def check(self, rows: Sequence[Row]) -> None:
        check_answers(rows)
        await self._workers.call(*_WARM_UP)

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        prompt = with_format(row.prompt, self._settings.instruction, _FORMAT)
        tags = format_of(prompt).tags
        truths = [
            final_answer(truth) or truth for truth in answers(row)
        ]  # it may be a worked solution
        question = "\n".join(map(message_text, row.prompt))
        context = (bases_named_in(question), bool(_RATIO.search(question)))

        async def grade(reply: str) -> float:
            # Prose is not searched for a number, or a reply that was cut short could be right by chance.
            bare = strip_reasoning(reply).strip()
            answer = final_answer(reply, tags) or (
                "" if _WORD.search(bare) or "\n" in bare else bare
            )
            right = bool(answer) and (
                answer in truths or await self._workers.call(answer, truths, *context)
            )
            return 1.0 if right else self.wrong

        return SingleTurnEpisode(prompt, grade)

    def close(self) -> None:
        self._workers.close()


class Aime(Math):
    wrong = -1.0
