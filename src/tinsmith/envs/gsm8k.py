"""Grade-school arithmetic, in which the answer is the number after `####`."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from tinsmith.core.rows import Messages, Row
from tinsmith.envs.base import Environment, Episode, Instructions, Step, conclusion, ground_truth, instructed, refusal

MARK = "####"
_FORMAT = f'Work it out, then end with a line of the form "{MARK} number".'
_FORMAT_REWARD = 0.2  # the most that well-formed wrong answers can earn in an episode
# A number that goes on, as in 1/2, 1,23 or 1.2.3, is not taken for its beginning.
_NUMBER = r"([-\u2212]?)\\?[$€£]?(-?)((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?![.,/^:e]?\d)"
# "#### 1. Find the cost" is a Markdown heading.
_MARKED = re.compile(rf"{MARK}[\s*]*(?!\d[.)] +\**[A-Z]){_NUMBER}")


def _value(match: re.Match[str] | None) -> Decimal | None:
    return Decimal(("-" if match[1] or match[2] else "") + match[3].replace(",", "")) if match else None


def marked_number(text: str) -> Decimal | None:
    """Only the first counts, so that a reply gains nothing from a list of guesses."""
    return _value(_MARKED.search(text))


def _truth(row: Row) -> Decimal:
    text = str(ground_truth(row)).strip()
    number = _value(re.fullmatch(_NUMBER, text.rpartition(MARK)[2].strip().removesuffix(".")))
    if number is None:
        raise refusal(row, f'its answer should be a number, or end in "{MARK} number", not {text[-80:]!r}')
    return number


class Gsm8k(Environment):
    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = Instructions.parse(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        for row in rows:
            _truth(row)

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        prompt = instructed(row.prompt, self._settings.instruction, _FORMAT, MARK)
        if self.multi_turn:
            return _Attempts(prompt, _truth(row), max_turns or 5, _FORMAT_REWARD)
        return _Attempts(prompt, _truth(row), 1, 0.0)


class Gsm8kMultiTurn(Gsm8k):
    multi_turn = True


class _Attempts(Episode):
    def __init__(self, prompt: Messages, truth: Decimal, max_turns: int, format_reward: float) -> None:
        super().__init__(prompt, max_turns=max_turns)
        self._truth = truth
        self._consolation = format_reward / max_turns

    async def act(self, action: str) -> Step:
        number = marked_number(conclusion(action))
        self.metrics.update(answered=number is not None, correct=number == self._truth)
        if number == self._truth:
            return Step(reward=1.0)
        reward = 0.0 if number is None else self._consolation
        if self.turns == self.max_turns:
            return Step(reward=reward)
        verdict = "I found no answer in that." if number is None else "That is not right."
        return Step([{"role": "user", "content": f"{verdict} Try again. {_FORMAT}"}], reward, done=False)
