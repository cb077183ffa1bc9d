"""The `gsm8k` environments, for grade-school arithmetic.

The answer is the number after `####`, or the number where the prompt asks for it.
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from tinsmith.core.error_collector import check_each
from tinsmith.core.rows import Messages, Row
from tinsmith.envs.base import (
    Environment,
    Episode,
    InstructionSettings,
    StepResult,
    add_instruction,
    ground_truth,
    row_error,
)
from tinsmith.envs.parsing.answer_format import AnswerFormat, requested_format
from tinsmith.envs.parsing.final_answer import HASHES, final_answer, number_after_hashes
from tinsmith.envs.parsing.numerals import leading_number, parse_number
from tinsmith.envs.parsing.reasoning import strip_reasoning

_FORMAT = f'Work it out, then end with a line of the form "{HASHES} number".'
_DEFAULT_MAX_TURNS = 5
_FORMAT_REWARD = 0.2  # the most that well-formed wrong answers can earn in an episode
_TYPESETTING = re.compile(
    r"\\(?:text|textbf|mathrm|mathbf|mbox)\{|\\[()\[\] ]|\\?\$|\*\*|[`\"]|(?<!\{,)\}"
)
# The working before a result, as in "9 * 2 = 18".
_CALCULATION = re.compile(r"\A(?:[-+*/x\u00d7\u00f7().,\d ]|\\times|\\cdot|\\div)++= *")
# Words and then a number. The group is the number and all that follows it.
_NUMBER_IN_WORDS = re.compile(r"(?:[A-Za-z']+,? )*+(?:= )?([-\u2212€£]*\.?\d.*)", re.DOTALL)
# Words before a number that mean another value, or none for certain.
_DOUBT = re.compile(
    r"\b(?:not|or|than|least|most|over|under|minus|negative|half|twice)\b|n't\b", re.IGNORECASE
)


class Gsm8kEnvironment(Environment):
    """Gives 1 for the row's number, else 0."""

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = InstructionSettings.parse(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        check_each(rows, _expected_number)

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        default = "" if requested_format(row.prompt).is_stated else _FORMAT
        prompt = add_instruction(row.prompt, self._settings.instruction, default)
        expected = _expected_number(row)
        if self.multi_turn:
            return _Gsm8kEpisode(prompt, expected, max_turns or _DEFAULT_MAX_TURNS, _FORMAT_REWARD)
        return _Gsm8kEpisode(prompt, expected, max_turns=1, format_reward=0.0)


class Gsm8kMultiTurnEnvironment(Gsm8kEnvironment):
    """Lets the model try again until it is right, with a small reward for each wrong number."""

    multi_turn = True


class _Gsm8kEpisode(Episode):
    def __init__(
        self, prompt: Messages, expected: Decimal, max_turns: int, format_reward: float
    ) -> None:
        super().__init__(prompt, max_turns=max_turns)
        self._expected = expected
        self._format = requested_format(prompt)
        self._wrong_number_reward = format_reward / max_turns

    async def act(self, action: str) -> StepResult:
        """Ends the episode at the right number, and otherwise asks for another try."""
        number = _extract_number(action, self._format)
        self.metrics.update(answered=number is not None, correct=number == self._expected)
        if number == self._expected:
            return StepResult(reward=1.0)
        reward = 0.0 if number is None else self._wrong_number_reward
        if self.turns == self.max_turns:
            return StepResult(reward=reward)
        verdict = "I found no answer in that." if number is None else "That is not right."
        has_own_format = self._format.is_stated and not self._format.hashes
        reminder = "Give your answer in the form that was asked for." if has_own_format else _FORMAT
        feedback = {"role": "user", "content": f"{verdict} Try again. {reminder}"}
        return StepResult([feedback], reward, done=False)


def _expected_number(row: Row) -> Decimal:
    text = str(ground_truth(row)).strip()
    after_hashes = text.rpartition(HASHES)[2]
    number = parse_number(after_hashes.strip().removesuffix("."))
    if number is None:
        cause = f'its answer should be a number, or end in "{HASHES} number", not {text[-80:]!r}'
        raise row_error(row, cause)
    return number


def _extract_number(reply: str, requested: AnswerFormat) -> Decimal | None:
    """Returns the reply's answer. `####` is always read, and other marks if the prompt has one."""
    text = strip_reasoning(reply)
    after_hashes = number_after_hashes(text)
    has_other_format = requested.tags or requested.marked or requested.bare or requested.cued
    if not has_other_format or (requested.hashes and after_hashes is not None):
        return after_hashes
    stated = final_answer(text.replace(HASHES, ""), requested.tags)
    if stated is None:
        return _only_number(text) if after_hashes is None and requested.bare else after_hashes
    number = _only_number(stated)
    if number is None:
        return after_hashes
    if after_hashes is not None and number != after_hashes:
        # Of two marks that disagree, `####` wins only on the last line.
        last_line = text.rstrip().rpartition("\n")[2]
        return after_hashes if last_line.startswith(HASHES) else number
    return number


def _only_number(answer: str) -> Decimal | None:
    """Returns the number in an answer such as "She makes $18", unless it offers another too."""
    text = _CALCULATION.sub("", _TYPESETTING.sub("", answer).strip())
    match = _NUMBER_IN_WORDS.fullmatch(text)
    if match is None or _DOUBT.search(text[: match.start(1)]):
        return None
    outside_brackets = re.sub(r" \((?!or\b)[^()]*\)", "", match[1])
    numbers = re.findall(r"\d+(?:(?:[., ]|\{,\}|,?\\[,!])\d+)*", outside_brackets)
    is_formula = re.match(r"[\d.]+ *(?:\^|\\(?![%,!]))", outside_brackets)
    if len(numbers) > 1 or is_formula:
        return None
    return leading_number(outside_brackets)
