"""The default grader, which finds a reply's final answer and compares it with the row's as text."""

import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.rows import Row, is_blank
from tinsmith.envs import gsm8k
from tinsmith.envs.base import (
    Environment,
    Episode,
    Graded,
    Instructions,
    conclusion,
    ground_truth,
    instructed,
    refusal,
    tagged,
)

_log = logging.getLogger(__name__)

FORMAT = 'End your reply with a line of the form "Answer: your answer".'
SIGNS = ("answer:", "\\boxed", "<answer>", gsm8k.MARK)  # that a prompt states a format which `final_answer` reads
STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")  # for typographers' quotes and dashes

# Before the last line, #### is a Markdown heading.
_MARKS = re.compile(rf"<answer>|\\boxed\s*\{{|\banswer(?: is\b:?|\**:)|{gsm8k.MARK}(?=[^#\n]*\Z)", re.IGNORECASE)
_WRAPPED = re.compile(r"(\*{1,2}|[`\"'$])(.+)\1|\\text\{(.+)\}|\\\((.+)\\\)|\(([a-z])\)")
_DISPLAYED = re.compile(r"(?:\$\$([^$]+)\$\$|\\\[((?:(?!\\\]).)+)\\\]|```\w*\n([^`]+)```)[ .]*(?:\n|\Z)", re.DOTALL)
# The next sentence, or a reason. "St. Kitts and Nevis" has neither.
_REMARK = re.compile(r"(?<!\b[A-Z][a-z])\. +[A-Z][a-z']*,? [a-z].*|, (?:because|since) .*")


def final_answer(reply: str) -> str | None:
    """What the last of these holds: `<answer>`, `\\boxed{}`, or the line after `Answer:`, `answer is` or `####`."""
    text = conclusion(reply).strip()
    marks = list(_MARKS.finditer(text))
    if not marks:
        return None
    last = max(marks, key=lambda mark: (_formality(mark), mark.start()))
    rest = text[last.end() :]
    if last[0].endswith("{"):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return rest[: brace.start()].strip()
        return None
    if last[0].endswith(">"):
        return tagged(f"<answer>{rest}", "answer")
    if text[: last.end()].rpartition("\n")[2].count("**") % 2:  # the mark is in bold
        rest = rest.replace("**", "", 1)
    if shown := _DISPLAYED.match(rest.strip()):
        return shown[shown.lastindex or 0].strip()
    line = _REMARK.sub("", rest.strip().partition("\n")[0].partition("</answer>")[0].strip())
    return re.sub(r"\A\*\*(.+)\*\*", r"\1", re.sub(r"\A[Tt]he (?:final )?answer is:? +", "", line))


def _formality(mark: re.Match[str]) -> int:
    """Prose may only remark on an answer that was stated in form, and a last line may be only a heading."""
    if mark[0] == gsm8k.MARK:
        return 2 if gsm8k.marked_number(mark.string[mark.start() :]) is not None else 0
    before = mark.string[max(0, mark.start() - 7) : mark.start()]
    in_a_sentence = mark[0].startswith("a") and re.search(r"[a-z] \Z", before) and not before.lower().endswith("final ")
    return 1 if in_a_sentence or " is" in mark[0].lower() else 2


def answers(row: Row) -> list[str]:
    """A row may have one answer, or a list of which any is right."""
    truth = ground_truth(row)
    truth = truth.get("target") if isinstance(truth, Mapping) and "target" in truth else truth
    given = truth if isinstance(truth, list | tuple) else [truth]
    if not given or not all(isinstance(each, str | int | float) and not is_blank(each) for each in given):
        raise refusal(row, f"its answer should be text, a number or a list of them, not {truth!r:.80}")
    texts = [str(each) for each in given]
    # pandas writes 18 as 18.0 if its column has ever had a gap.
    return texts + [text.removesuffix(".0") for text in texts if re.fullmatch(r"-?\d+\.0", text)]


def check_answers(rows: Sequence[Row]) -> None:
    """Text that looks like a list is not split, since the list itself may be the answer, as to "Sort these words"."""
    listed = [row for row in rows if re.fullmatch(r"""\[\s*["'].*["']\s*\]""", answers(row)[0], re.DOTALL)]
    if listed:
        _log.warning(
            "%s: the answer %.60s is one text, which a reply must match whole (%d of %d rows are like it). If any of "
            "its items is right, save the data as JSON Lines or Parquet, with the answer as a list",
            *(listed[0].origin, listed[0].answer, len(listed), len(rows)),
        )


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).translate(STRAIGHT).casefold().split())
    for _ in range(3):
        text = text.removesuffix(".") or text
        if wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[wrapped.lastindex or 0].strip()
    return text


def _is_worked(row: Row) -> bool:
    """Whether the answer is in GSM8K's form: a solution whose last line is `#### number`."""
    truth = ground_truth(row)
    return isinstance(truth, str) and re.search(rf"{gsm8k.MARK} *-?\d[\d,.]*\s*\Z", truth) is not None


class Answer(Environment):
    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = Instructions.parse(config, table)
        self._worked = gsm8k.Gsm8k(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        check_answers(rows)
        await self._worked.check([row for row in rows if _is_worked(row)])

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        if _is_worked(row):
            return await self._worked.open(row, max_turns)
        right = {_plain(answer) for answer in answers(row)}

        async def grade(reply: str) -> float:
            whole = conclusion(reply)
            lines = whole.rpartition("Answer:")[2]  # the answer may have several
            return float(any(_plain(text) in right for text in (final_answer(reply), lines, whole) if text))

        return Graded(instructed(row.prompt, self._settings.instruction, FORMAT, *SIGNS), grade)
