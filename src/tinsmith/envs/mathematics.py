"""Mathematics, in which an answer is right if math-verify finds it equal to the row's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import PositiveFloat

from tinsmith.core.rows import Row
from tinsmith.envs.answer import SIGNS, answers, final_answer
from tinsmith.envs.base import Environment, Episode, Graded, Instructions, conclusion, instructed
from tinsmith.envs.workers import Workers

_FORMAT = "Work it out, then give the final answer in \\boxed{}."
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}")
_WARM_UP = ("\\frac{x}{2}", ["0.5x"])


class MathSettings(Instructions):
    timeout: PositiveFloat = 10.0


class Math(Environment):
    wrong = 0.0

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = MathSettings.parse(config, table)
        self._workers = Workers(f"{__name__}:equals_any", self._settings.timeout, _WARM_UP)

    async def check(self, rows: Sequence[Row]) -> None:
        for row in rows:
            answers(row)
        await self._workers.call(*_WARM_UP)

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        truths = [final_answer(truth) or truth for truth in answers(row)]  # it may be a worked solution

        async def grade(reply: str) -> float:
            # Prose is not searched for a number, or a reply that was cut short could be right by chance.
            bare = conclusion(reply).strip()
            answer = final_answer(reply) or ("" if _WORD.search(bare) or "\n" in bare else bare)
            right = bool(answer) and (answer in truths or await self._workers.call(answer, truths))
            return 1.0 if right else self.wrong

        return Graded(instructed(row.prompt, self._settings.instruction, _FORMAT, *SIGNS), grade)

    def close(self) -> None:
        self._workers.close()


class Aime(Math):
    wrong = -1.0


def equals_any(answer: str, truths: list[str]) -> bool:
    """Runs in a worker, whose time limit takes the place of math-verify's, which would score a hang as wrong."""
    import math_verify  # type: ignore[import-untyped]

    given, *known = (
        math_verify.parse(f"\\boxed{{{_latex(text)}}}", parsing_timeout=None) for text in (answer, *truths)
    )
    return any(math_verify.verify(truth, given, timeout_seconds=None) for truth in known)


def _latex(text: str) -> str:
    """Takes off the prose that LaTeX would read as a product of variables."""
    text = text.strip().removesuffix(".")
    if span := re.fullmatch(r"[a-zA-Z ]*(?:\$+([^$]+)\$+|\\\(((?:(?!\\\().)+)\\\))[a-zA-Z .,]*", text):
        return span[1] or span[2]
    if counted := re.fullmatch(r"(-?\$?[\d,.]+)(?: [a-z]{3,})+", text):
        return counted[1]
    return re.sub(r"\A(-?[\d.]+)e\+?(-?)0*(\d+)\Z", r"\1 \\times 10^{\2\3}", text)
