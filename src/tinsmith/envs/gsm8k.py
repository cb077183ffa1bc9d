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
SCALES = r"(?:hundred|thousand|[bm]illion|trillion|squared|cubed|factorial)\b"  # words that change a number's value
_THOUSANDS = r"(?:[, \u00a0\u2009\u202f]|\{,\}|\\,)"
_NUMBER = rf"([-\u2212]?)\\?[$€£]?(-?)((?>(?:\d{{1,3}}(?:{_THOUSANDS}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|\.\d+))"
# A number that goes on, as in 1/2, 1,23, 2 million, 18 + 2 or "18 or 19", is not taken for its beginning.
_GOES_ON = (
    rf"[.:e]\d|k\b|\** *(?:{SCALES}|(?:[a-z]+ )?or\b"
    r"|(?:[-+*/^=,x\u00d7\u00f7]|\{,\}|\\times|\\cdot|to|and)? *[-$]?\d)"
)
_MARKED = re.compile(rf"{MARK}[\s*]*{_NUMBER}(?!{_GOES_ON})")
_TITLE = re.compile(r"[.):]\** +\**[A-Za-z]")


def _value(match: re.Match[str] | None) -> Decimal | None:
    return Decimal(("-" if match[1] or match[2] else "") + re.sub(_THOUSANDS, "", match[3])) if match else None


def marked_number(text: str) -> Decimal | None:
    """Only the first counts, so that a reply gains nothing from a list of guesses.

    "#### 2. Find the cost" is a Markdown heading if it is next in the count from 1, or if another mark follows.
    """
    for count, match in enumerate(_MARKED.finditer(text), 1):
        if not (_TITLE.match(text, match.end()) and (_value(match) == count or MARK in text[match.end() :])):
            return _value(match)
    return None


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
