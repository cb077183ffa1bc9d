"""Mathematics, in which an answer is right if math-verify finds it equal to the row's."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import PositiveFloat

from tinsmith.core.rows import Row
from tinsmith.envs.answer import answers, check_answers
from tinsmith.envs.answer_format import format_of, with_format
from tinsmith.envs.base import Environment, Episode, Graded, Instructions
from tinsmith.envs.final_answer import final_answer
from tinsmith.envs.numerals import SCALES
from tinsmith.envs.reasoning import conclusion
from tinsmith.envs.workers import Workers

_FORMAT = "Work it out, then give the final answer in \\boxed{}."
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}")
_SCALED = re.compile(rf"[\d}}$](?:\s|~|\\[ ,;]|\\(?:text|mathrm|mbox)\{{)*({SCALES})", re.IGNORECASE)
_WORDS = re.compile(r"(?:\\text\{)?([a-zA-Z]+(?: [a-zA-Z]+)*)\}?")
_WARM_UP = ("\\frac{x}{2}", ["0.5x"])


class MathSettings(Instructions):
    timeout: PositiveFloat = 10.0
    """Seconds for one comparison."""


class Math(Environment):
    wrong = 0.0

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = MathSettings.parse(config, table)
        self._workers = Workers(f"{__name__}:equals_any", self._settings.timeout, _WARM_UP)

    async def check(self, rows: Sequence[Row]) -> None:
        check_answers(rows)
        await self._workers.call(*_WARM_UP)

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        prompt = with_format(row.prompt, self._settings.instruction, _FORMAT)
        tags = format_of(prompt).tags
        truths = [final_answer(truth) or truth for truth in answers(row)]  # it may be a worked solution

        async def grade(reply: str) -> float:
            # Prose is not searched for a number, or a reply that was cut short could be right by chance.
            bare = conclusion(reply).strip()
            answer = final_answer(reply, tags) or ("" if _WORD.search(bare) or "\n" in bare else bare)
            right = bool(answer) and (answer in truths or await self._workers.call(answer, truths))
            return 1.0 if right else self.wrong

        return Graded(prompt, grade)

    def close(self) -> None:
        self._workers.close()


class Aime(Math):
    wrong = -1.0


def equals_any(answer: str, truths: list[str]) -> bool:
    """Runs in a worker, whose time limit takes the place of math-verify's, which would score a hang as wrong."""
    return any(_equals(answer, truth) for truth in truths)


def _equals(answer: str, truth: str) -> bool:
    import math_verify  # type: ignore[import-untyped]

    if _SCALED.findall(answer.lower()) != _SCALED.findall(truth.lower()):  # math-verify drops them as units
        return False
    answer, truth = _latex(answer), _latex(truth)
    said, meant = _WORDS.fullmatch(answer), _WORDS.fullmatch(truth)
    if said and meant and (len(meant[1]) > 2 or meant[1].lower() == "no"):  # as products, anagrams would be equal
        return said[1].lower() == meant[1].lower()
    given, known = (math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (answer, truth))
    return bool(math_verify.verify(known, given, float_rounding=_places(known, given), timeout_seconds=None))


def _places(known: list[Any], given: list[Any]) -> int:
    """math-verify rounds decimals to six places, which leaves nothing of a small one. This keeps four digits."""
    import sympy  # type: ignore[import-untyped]

    numbers = [each for each in known if isinstance(each, sympy.Expr) and each.is_number]
    numbers += [n for each in (*known, *given) if isinstance(each, sympy.Basic) for n in each.atoms(sympy.Float)]
    sizes = (abs(number.evalf()) for number in numbers)
    return max([6, *(3 - math.floor(math.log10(size)) for size in sizes if size.is_Float and 1e-300 < size < 1)])


def _latex(text: str) -> str:
    """Takes off the prose that LaTeX would read as a product of variables."""
    text = text.strip().removesuffix(".")
    if span := re.fullmatch(r"[a-zA-Z ]*(?:\$+([^$]+)\$+|\\\(((?:(?!\\\().)+)\\\))[a-zA-Z .,]*", text):
        return span[1] or span[2]
    if counted := re.fullmatch(r"(-?\$?[\d,.]+)(?: [a-z]{3,})+", text):
        return counted[1]
    return re.sub(r"\A(-?[\d.]+)e\+?(-?)0*(\d+)\Z", r"\1 \\times 10^{\2\3}", text)
