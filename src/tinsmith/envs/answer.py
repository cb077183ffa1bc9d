"""The default grader, which finds a reply's final answer and compares it with the row's as text."""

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
)

FORMAT = 'End your reply with a line of the form "Answer: your answer".'
SIGNS = ("answer:", "\\boxed", "<answer>", gsm8k.MARK)  # that a prompt states a format which `final_answer` reads

# Before the last line, #### is a Markdown heading.
_MARKS = re.compile(rf"<answer>|\\boxed\s*\{{|\banswer(?: is\b:?|\**:)|{gsm8k.MARK}(?=[^#\n]*\Z)", re.IGNORECASE)
_WRAPPED = re.compile(r"(\*{1,2}|[`\"'$])(.+)\1|\\text\{(.+)\}|\\\((.+)\\\)")


def final_answer(reply: str) -> str | None:
    """What the last of these holds: `<answer>`, `\\boxed{}`, or the line after `Answer:`, `answer is` or `####`."""
    text = conclusion(reply).strip()
    marks = list(_MARKS.finditer(text))
    if not marks:
        return None
    # "The answer is" may be only a remark on an answer that was stated in form.
    last = max(marks, key=lambda mark: (" is" not in mark[0].lower(), mark.start()))
    rest = text[last.end() :]
    if last[0].endswith("{"):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return rest[: brace.start()].strip()
        return None
    if last[0].endswith(">"):
        inside, closed, _ = rest.partition("</answer>")
        return inside.strip() if closed else None
    if text[: last.end()].rpartition("\n")[2].count("**") % 2:  # the mark is in bold
        rest = rest.replace("**", "", 1)
    line = rest.strip().partition("\n")[0].partition("</answer>")[0].strip()
    return re.sub(r"\A\*\*(.+)\*\*", r"\1", line)


def answers(row: Row) -> list[str]:
    """A row may have one answer, or a list of which any is right."""
    truth = ground_truth(row)
    truth = truth.get("target") if isinstance(truth, Mapping) and "target" in truth else truth
    given = truth if isinstance(truth, list | tuple) else [truth]
    if not given or not all(isinstance(each, str | int | float) and not is_blank(each) for each in given):
        raise refusal(row, f"its answer should be text, a number or a list of them, not {truth!r:.80}")
    return [str(each) for each in given]


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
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
        for row in rows:
            answers(row)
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
