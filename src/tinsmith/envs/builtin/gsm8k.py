"""Grade-school arithmetic, in which the answer is the number after `####`, or where the prompt asks for it."""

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
    Step,
    add_instruction,
    ground_truth,
    row_error,
)
from tinsmith.envs.parsing.answer_format import AnswerFormat, format_of
from tinsmith.envs.parsing.final_answer import HASHES, final_answer, marked_number
from tinsmith.envs.parsing.numerals import leading_number, whole_number
from tinsmith.envs.parsing.reasoning import strip_reasoning

_FORMAT = f'Work it out, then end with a line of the form "{HASHES} number".'
_FORMAT_REWARD = 0.2  # the most that well-formed wrong answers can earn in an episode
_TYPESETTING = re.compile(
    r"\\(?:text|textbf|mathrm|mathbf|mbox)\{|\\[()\[\] ]|\\?\$|\*\*|[`\"]|(?<!\{,)\}"
)
_CALCULATION = re.compile(r"\A(?:[-+*/x\u00d7\u00f7().,\d ]|\\times|\\cdot|\\div)++= *")
_NUMBER_IN_WORDS = re.compile(r"(?:[A-Za-z']+,? )*+(?:= )?([-\u2212€£]*\.?\d.*)", re.DOTALL)
_DOUBT = re.compile(
    r"\b(?:not|or|than|least|most|over|under|minus|negative|half|twice)\b|n't\b", re.IGNORECASE
)


def _truth(row: Row) -> Decimal:
    text = str(ground_truth(row)).strip()
    number = whole_number(text.rpartition(HASHES)[2].strip().removesuffix("."))
    if number is None:
        raise row_error(
            row, f'its answer should be a number, or end in "{HASHES} number", not {text[-80:]!r}'
        )
    return number


def _number_in(reply: str, asked: AnswerFormat) -> Decimal | None:
    """Returns the reply's answer. `####` is always read, and other marks only if the prompt has one."""
    text = strip_reasoning(reply)
    marked = marked_number(text)
    has_other_format = asked.tags or asked.marked or asked.bare or asked.cued
    if not has_other_format or (asked.hashes and marked is not None):
        return marked
    stated = final_answer(text.replace(HASHES, ""), asked.tags)
    if stated is None:
        return _only_number(text) if marked is None and asked.bare else marked
    number = _only_number(stated)
    if number is not None and marked is not None and number != marked:
        return marked if text.rstrip().rpartition("\n")[2].startswith(HASHES) else number
    return marked if number is None else number


def _only_number(answer: str) -> Decimal | None:
    """Returns the number in an answer such as "$18" or "She makes 18 dollars", unless it offers another too."""
    result = _CALCULATION.sub("", _TYPESETTING.sub("", answer).strip())
    words = _NUMBER_IN_WORDS.fullmatch(result)
    if words is None or _DOUBT.search(words.string[: words.start(1)]):
        return None
    outside_brackets = re.sub(r" \((?!or\b)[^()]*\)", "", words[1])
    if len(re.findall(r"\d+(?:(?:[., ]|\{,\}|,?\\[,!])\d+)*", outside_brackets)) > 1:
        return None
    return (
        None
        if re.match(r"[\d.]+ *(?:\^|\\(?![%,!]))", outside_brackets)
        else leading_number(outside_brackets)
    )


class Gsm8k(Environment):
    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = InstructionSettings.parse(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        check_each(rows, _truth)

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        default = "" if format_of(row.prompt).is_stated else _FORMAT
        prompt = add_instruction(row.prompt, self._settings.instruction, default)
        if self.multi_turn:
            return _Attempts(prompt, _truth(row), max_turns or 5, _FORMAT_REWARD)
        return _Attempts(prompt, _truth(row), 1, 0.0)


class Gsm8kMultiTurn(Gsm8k):
    multi_turn = True


class _Attempts(Episode):
    def __init__(
        self, prompt: Messages, truth: Decimal, max_turns: int, format_reward: float
    ) -> None:
        super().__init__(prompt, max_turns=max_turns)
        self._truth = truth
        self._format = format_of(prompt)
        self._consolation = format_reward / max_turns

    async def act(self, action: str) -> Step:
        number = _number_in(action, self._format)
        self.metrics.update(answered=number is not None, correct=number == self._truth)
        if number == self._truth:
            return Step(reward=1.0)
        reward = 0.0 if number is None else self._consolation
        if self.turns == self.max_turns:
            return Step(reward=reward)
        verdict = "I found no answer in that." if number is None else "That is not right."
        has_own_format = self._format.is_stated and not self._format.hashes
        reminder = "Give your answer in the form that was asked for." if has_own_format else _FORMAT
        return Step(
            [{"role": "user", "content": f"{verdict} Try again. {reminder}"}], reward, done=False
        )
