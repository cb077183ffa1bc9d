"""The default environment, which compares a reply's final answer with the row's.

An answer may be text, a number or one of the prompt's lettered choices.
"""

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
from tinsmith.envs.builtin.gsm8k import Gsm8kEnvironment
from tinsmith.envs.parsing.answer_format import add_format_instruction, requested_format
from tinsmith.envs.parsing.final_answer import HASHES, Tag, final_answer
from tinsmith.envs.parsing.multiple_choice import continues_a_list, lettered_choices, picked_letter
from tinsmith.envs.parsing.numerals import same_plain_number
from tinsmith.envs.parsing.reasoning import strip_reasoning

logger = logging.getLogger(__name__)

FORMAT = 'End your reply with a line of the form "Answer: your answer".'
# A table for `str.translate`, which replaces typographers' quotes and dashes.
ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")

# A text in bold, quotes, `$`, `\text{}` or `\(\)`, or a letter in brackets.
_WRAPPED = re.compile(r"(\*{1,2}|[`\"'$])(.+)\1|\\text(?:bf)?\{(.+)\}|\\\((.+)\\\)|\(([a-z])\)")
_TYPESET_THOUSANDS = re.compile(r"(?<=\d)(?:[\u2009\u202f]|,?\\[,!])(?=\d{3}(?!\d))")
_FULL_STOP = re.compile(r"(?<=.)[.\u3002]\Z")
_CLOSING_MARKS = re.compile(r"(?<=[^!\uff01])(?:[!\uff01]+|[.,;\u3002])\Z")
_LIST_OF_STRINGS = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)


class AnswerEnvironment(Environment):
    """Gives 1 for the row's answer, else 0. A row with a GSM8K solution is graded as by `gsm8k`."""

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = InstructionSettings.parse(config, table)
        self._gsm8k = Gsm8kEnvironment(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        errors = ErrorCollector()
        with errors.collect():
            check_answers(rows)
        with errors.collect():
            await self._gsm8k.check([row for row in rows if _has_gsm8k_solution(row)])
        errors.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        if _has_gsm8k_solution(row):
            return await self._gsm8k.open(row, max_turns)
        prompt = add_format_instruction(row.prompt, self._settings.instruction, FORMAT)
        truths = accepted_answers(row)
        choices = lettered_choices(row.prompt)
        tags = requested_format(prompt).tags

        async def grade(reply: str) -> float:
            return float(_is_correct(reply, truths, choices, tags))

        return SingleTurnEpisode(prompt, grade)


def accepted_answers(row: Row) -> list[str]:
    """Returns the row's answers as text. A row may have one, or a list of which any is right."""
    truth = ground_truth(row)
    if isinstance(truth, Mapping) and "target" in truth:
        truth = truth["target"]
    values = truth if isinstance(truth, list | tuple) else [truth]
    are_usable = all(
        isinstance(value, str | int | float) and not is_blank(value) for value in values
    )
    if not (values and are_usable):
        cause = f"its answer should be text, a number or a list of them, not {truth!r:.80}"
        raise row_error(row, cause)
    texts = [str(value) for value in values]
    # pandas writes 18 as 18.0 if its column has ever had a gap.
    return texts + [text.removesuffix(".0") for text in texts if re.fullmatch(r"-?\d+\.0", text)]


def check_answers(rows: Sequence[Row]) -> None:
    """Raises `UserError` for rows with no usable answer, and warns of text that looks like a list.

    Such text is not split, since the list itself may be the answer, as to "Sort these words".
    """
    check_each(rows, accepted_answers)
    list_like = [row for row in rows if _LIST_OF_STRINGS.fullmatch(accepted_answers(row)[0])]
    if list_like:
        logger.warning(
            "%s: the answer %.60s is one text, which a reply must match whole (%d of %d rows are "
            "like it). If any of its items is right, save the data as JSON Lines or Parquet, with "
            "the answer as a list",
            list_like[0].origin,
            list_like[0].answer,
            len(list_like),
            len(rows),
        )


def _has_gsm8k_solution(row: Row) -> bool:
    """Returns whether the row's answer is a worked solution that ends in `#### number`."""
    truth = row.answer
    return isinstance(truth, str) and re.search(rf"{HASHES} *-?\d[\d,.]*\s*\Z", truth) is not None


def _is_correct(
    reply: str, truths: Sequence[str], choices: Mapping[str, str], tags: Sequence[Tag]
) -> bool:
    text = strip_reasoning(reply).strip()
    after_label = text.rpartition("Answer:")[2]  # The answer may have several lines.
    candidates = list(filter(None, [final_answer(text, tags), after_label, text]))
    letters = _correct_letters(truths, choices)
    if letters and text:
        stated = final_answer(text, tags, with_remarks=True) or text
        if continues_a_list(stated, text, choices):
            return False
        picked = picked_letter(stated, choices)
        if picked is not None and (picked in choices or not choices):
            return picked in letters
        # The reply can now only name the choice by its text. A letter here begins a hedge.
        candidates = [each for each in candidates if picked_letter(each, choices) not in letters]
        truths = [*truths, *(choices[letter] for letter in letters if letter in choices)]
    return any(_matches(candidate, truth) for candidate in candidates for truth in truths)


def _correct_letters(truths: Sequence[str], choices: Mapping[str, str]) -> set[str]:
    """Returns the letters of the right choices. A row may give the letter, the text, or both."""
    letters = set()
    for truth in truths:
        letter = _normalize(truth).upper()
        if letter in choices or (not choices and re.fullmatch(r"\(?[A-Z]\)?", truth)):
            letters.add(letter)
            continue
        for label, text in choices.items():
            without_label = re.sub(rf"\A\s*\(?{label}[.):]\s*", "", truth)
            if _normalize(text) in (_normalize(truth), _normalize(without_label)):
                letters.add(label)
    return letters


def _matches(answer: str, truth: str) -> bool:
    """Returns whether two answers agree. A reply may add a "!", but not drop that of "5!"."""
    expected = _normalize(truth)
    readings = (_normalize(answer), _normalize(answer, _CLOSING_MARKS))
    return any(reading == expected or same_plain_number(reading, expected) for reading in readings)


def _normalize(text: str, ending: re.Pattern[str] = _FULL_STOP) -> str:
    """Evens out case, spacing and punctuation, and removes the `ending` and any wrappers."""
    text = _TYPESET_THOUSANDS.sub(",", text)
    text = unicodedata.normalize("NFC", text).translate(ASCII_PUNCTUATION)
    text = " ".join(text.casefold().split())
    for _ in range(3):  # Wrappers may be nested.
        text = ending.sub("", text)
        wrapped = _WRAPPED.fullmatch(text)
        if wrapped:
            text = wrapped[wrapped.lastindex or 0].strip()
    return text
