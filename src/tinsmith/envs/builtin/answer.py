"""The default grader, which compares a reply's final answer with the row's, as text, a number or a choice."""

import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.error_collector import ErrorCollector, check_each
from tinsmith.core.rows import Row, is_blank
from tinsmith.envs.base import (
    Environment,
    Episode,
    InstructionSettings,
    SingleTurnEpisode,
    ground_truth,
    row_error,
)
from tinsmith.envs.builtin import gsm8k
from tinsmith.envs.parsing.answer_format import format_of, with_format
from tinsmith.envs.parsing.final_answer import HASHES, Tag, final_answer
from tinsmith.envs.parsing.multiple_choice import continues_a_list, lettered_choices, picked_letter
from tinsmith.envs.parsing.numerals import same_plain_number
from tinsmith.envs.parsing.reasoning import strip_reasoning

_log = logging.getLogger(__name__)

FORMAT = 'End your reply with a line of the form "Answer: your answer".'
STRAIGHT = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--"
)  # for typographers' quotes and dashes

_WRAPPED = re.compile(r"(\*{1,2}|[`\"'$])(.+)\1|\\text(?:bf)?\{(.+)\}|\\\((.+)\\\)|\(([a-z])\)")
_TYPESET_THOUSANDS = re.compile(r"(?<=\d)(?:[\u2009\u202f]|,?\\[,!])(?=\d{3}(?!\d))")
_FULL_STOP = re.compile(r"(?<=.)[.\u3002]\Z")
_CLOSING_MARKS = re.compile(r"(?<=[^!\uff01])(?:[!\uff01]+|[.,;\u3002])\Z")


def answers(row: Row) -> list[str]:
    """A row may have one answer, or a list of which any is right."""
    truth = ground_truth(row)
    truth = truth.get("target") if isinstance(truth, Mapping) and "target" in truth else truth
    given = truth if isinstance(truth, list | tuple) else [truth]
    if not given or not all(
        isinstance(each, str | int | float) and not is_blank(each) for each in given
    ):
        raise row_error(
            row, f"its answer should be text, a number or a list of them, not {truth!r:.80}"
        )
    texts = [str(each) for each in given]
    # pandas writes 18 as 18.0 if its column has ever had a gap.
    return texts + [text.removesuffix(".0") for text in texts if re.fullmatch(r"-?\d+\.0", text)]


def check_answers(rows: Sequence[Row]) -> None:
    """Text that looks like a list is not split, since the list itself may be the answer, as to "Sort these words"."""
    check_each(rows, answers)
    listed = [
        row for row in rows if re.fullmatch(r"""\[\s*["'].*["']\s*\]""", answers(row)[0], re.DOTALL)
    ]
    if listed:
        _log.warning(
            "%s: the answer %.60s is one text, "
            "which a reply must match whole (%d of %d rows are like it). If any of "
            "its items is right, save the data as JSON Lines or Parquet, with the answer as a list",
            *(listed[0].origin, listed[0].answer, len(listed), len(rows)),
        )


def _plain(text: str, ending: re.Pattern[str] = _FULL_STOP) -> str:
    text = _TYPESET_THOUSANDS.sub(",", text)
    text = " ".join(unicodedata.normalize("NFC", text).translate(STRAIGHT).casefold().split())
    for _ in range(3):
        text = ending.sub("", text)
        wrapped = _WRAPPED.fullmatch(text)
        if wrapped:
            text = wrapped[wrapped.lastindex or 0].strip()
    return text


def _is_same(said: str, truth: str) -> bool:
    """Says whether two answers agree. A reply may add an exclamation mark, but not leave out that of "5!"."""
    meant = _plain(truth)
    readings = (_plain(said), _plain(said, _CLOSING_MARKS))
    return any(reading == meant or same_plain_number(reading, meant) for reading in readings)


def _right_letters(truths: Sequence[str], choices: Mapping[str, str]) -> set[str]:
    """Returns the letters of the right choices. A row may give its answer as the letter, the choice's text, or both."""
    letters = set()
    for truth in truths:
        letter = _plain(truth).upper()
        if letter in choices or (not choices and re.fullmatch(r"\(?[A-Z]\)?", truth)):
            letters.add(letter)
        else:
            for label, text in choices.items():
                unlettered = re.sub(rf"\A\s*\(?{label}[.):]\s*", "", truth)
                if _plain(text) in (_plain(truth), _plain(unlettered)):
                    letters.add(label)
    return letters


def _is_right(
    reply: str, truths: Sequence[str], choices: Mapping[str, str], tags: Sequence[Tag]
) -> bool:
    whole = strip_reasoning(reply).strip()
    lines = whole.rpartition("Answer:")[2]  # the answer may have several
    readings = [text for text in (final_answer(whole, tags), lines, whole) if text]
    letters = _right_letters(truths, choices)
    if letters and whole:
        stated = final_answer(whole, tags, with_remarks=True) or whole
        if continues_a_list(stated, whole, choices):
            return False
        picked = picked_letter(stated, choices)
        if picked is not None and (picked in choices or not choices):
            return picked in letters
        # What is left is to name the choice by its text. A letter here is the start of a hedge.
        readings = [text for text in readings if picked_letter(text, choices) not in letters]
        truths = [*truths, *(choices[letter] for letter in letters if letter in choices)]
    return any(_is_same(said, truth) for said in readings for truth in truths)


def _is_worked(row: Row) -> bool:
    """Whether the answer is in GSM8K's form: a solution whose last line is `#### number`."""
    truth = row.answer
    return isinstance(truth, str) and re.search(rf"{HASHES} *-?\d[\d,.]*\s*\Z", truth) is not None


class Answer(Environment):
    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = InstructionSettings.parse(config, table)
        self._worked = gsm8k.Gsm8k(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        problems = ErrorCollector()
        with problems.collect():
            check_answers(rows)
        with problems.collect():
            await self._worked.check([row for row in rows if _is_worked(row)])
        problems.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        if _is_worked(row):
            return await self._worked.open(row, max_turns)
        prompt = with_format(row.prompt, self._settings.instruction, FORMAT)
        truths = answers(row)
        choices = lettered_choices(row.prompt)
        tags = format_of(prompt).tags

        async def grade(reply: str) -> float:
            return float(_is_right(reply, truths, choices, tags))

        return SingleTurnEpisode(prompt, grade)
