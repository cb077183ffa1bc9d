"""Finds the answer that a reply marks as its final one.

A *mark* is whatever announces an answer: a box, a tag, a JSON key, "Answer:" or `####`.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from tinsmith.envs.parsing.markup import last_tag_content
from tinsmith.envs.parsing.numerals import LONE_NUMBER, matched_number
from tinsmith.envs.parsing.reasoning import strip_reasoning

HASHES = "####"
JSON_KEY = r'"(?:final[_ ]?)?answer"\s*:\s*'
# A word with which a reply goes on to doubt or change its answer.
SECOND_THOUGHT = r"(?:or|maybe|perhaps|possibly|alternatively|actually|(?:no,? |but )?wait)\b"

_BOX = r"\\(?:boxed|fbox)\s*\{"
# Every kind of mark. Before the last line, #### is only a Markdown heading.
_MARKS = re.compile(
    rf"<answer>|{_BOX}(?! *\}})|{JSON_KEY}"
    r"|\b(?:answer|(?:correct|best) (?:option|choice))(?: is\b:?|\**[:\uff1a])"
    rf"|{HASHES}(?=[^#\n]*\Z)|^(?:#+ |\*\*)+(?:final )?answer\** *\n",
    re.IGNORECASE | re.MULTILINE,
)
# Spacing and LaTeX delimiters, which carry no meaning.
_FILLER = r"[ $}]|\\[() ,;]|\\q?quad|\\text\{|\s*\\[\[\]]\s*"
# What joins two boxes of a list. The group is the variable of a joint such as ", x =".
_BETWEEN_BOXES = re.compile(rf"(?:{_FILLER})*+(?:,|and|or)(?:{_FILLER}|and|or)*+(?:([a-z]) *= *)?")
# A displayed formula or a code block, on lines of its own.
_DISPLAYED = re.compile(
    r"(?:\$\$([^$]+)\$\$|\\\[((?:(?!\\\]).)+)\\\]|```\w*\n([^`]+)```)[ .]*(?:\n|\Z)", re.DOTALL
)
# The sentence or the reason that follows an answer. "St. Kitts and Nevis" has neither.
_REMARK = re.compile(
    rf"(?:(?<!\b[A-Z][a-z])\.|(?<=!)) +(?!(?i:{SECOND_THOUGHT}))[A-Z][a-z']*,? [a-z].*"
    r"|,? (?:because|since) .*"
)
_MARKED_NUMBER = re.compile(
    rf"{HASHES}[\s*]*(?:(?:[Ff]inal )?(?:[Aa]nswer|number):?[ *]*)?"
    rf"(?:(?:\$|\\\()? ?{_BOX}|<)?{LONE_NUMBER}"
)
# "Answer:" after an opening quote or asterisk, copied from the instruction.
_QUOTED_MARK = re.compile(r"([\"`]|(?<!\*)\*)(?:final )?answer:\Z", re.IGNORECASE)
# What follows the number of a heading, as in "#### 2. Find the cost".
_TITLE = re.compile(r"[.):]\** +\**[A-Za-z]")


@dataclass(frozen=True)
class Tag:
    """The text that opens and closes an answer.

    A label such as "Result:" has no `closer`, and its answer is the rest of the line.
    """

    opener: str
    closer: str = ""

    def last_content(self, text: str) -> str | None:
        """Returns what the last occurrence of this tag holds, or None if there is none."""
        if self.closer:
            text = text.rpartition(self.closer)[0]
        _, opener, rest = text.rpartition(self.opener)
        if not opener:
            return None
        if self.closer:
            return rest.partition(self.closer)[0].strip()
        return rest.removeprefix("**").strip().partition("\n")[0]


def final_answer(reply: str, tags: Sequence[Tag] = (), *, with_remarks: bool = False) -> str | None:
    """Returns the answer at the reply's last mark, or None if it has no mark.

    `tags` are further marks that the prompt asks for, and come first. `with_remarks` keeps the
    sentences that follow the answer on a marked line.
    """
    text = strip_reasoning(reply).strip()
    content = inside_tags(text, tags)
    if content is not None:
        return _last_marked_answer(content, with_remarks) or content
    return _last_marked_answer(text, with_remarks)


def inside_tags(text: str, tags: Sequence[Tag]) -> str | None:
    """Takes the first of the `tags` that the text has, and returns what its last pair holds."""
    for tag in tags:
        content = tag.last_content(text)
        if content is not None:
            return content
    return None


def number_after_hashes(text: str) -> Decimal | None:
    """Returns the first number after `####`, so that a reply gains nothing from a list of guesses.

    "#### 2. Find the cost" is a Markdown heading if it is next in the count from 1, or if another
    `####` follows.
    """
    for count, match in enumerate(_MARKED_NUMBER.finditer(text), 1):
        number = matched_number(match)
        has_title = _TITLE.match(text, match.end())
        is_heading = has_title and (number == count or HASHES in text[match.end() :])
        if not is_heading:
            return number
    return None


def _last_marked_answer(text: str, with_remarks: bool) -> str | None:
    """Returns the answer at the last of the most formal marks."""
    marks = list(_MARKS.finditer(text))
    if not marks:
        return None
    last = max(marks, key=lambda mark: (_formality(mark), mark.start()))
    boxes = [mark for mark in marks if mark[0].endswith("{")]
    boxed = _last_box_content(boxes) if boxes else None
    if last[0].endswith("{"):
        return boxed
    if last[0].endswith(">"):
        return last_tag_content(f"<answer>{text[last.end() :]}", "answer")
    if last[0].startswith('"'):
        return _leading_json_value(text[last.end() :])
    return _answer_after_label(last, boxed, with_remarks)


def _answer_after_label(label: re.Match[str], boxed: str | None, with_remarks: bool) -> str:
    """Returns the displayed formula or the line that follows a mark such as "Answer:".

    `boxed` is what the reply's last box holds, which the line may only restate.
    """
    rest = label.string[label.end() :]
    line_up_to_label = label.string[: label.end()].rpartition("\n")[2]
    if line_up_to_label.count("**") % 2:  # The label is in bold, which closes after it.
        rest = rest.replace("**", "", 1)
    displayed = _DISPLAYED.match(rest.strip())
    if displayed:
        return displayed[displayed.lastindex or 0].strip()
    line = rest.strip().partition("\n")[0]
    line = line.partition("</answer>")[0].strip()
    quoted = _QUOTED_MARK.search(line_up_to_label)
    if quoted:
        line = line.removesuffix(".").removesuffix(quoted[1])
    if boxed and _restates(line, boxed):
        return boxed
    if not with_remarks:
        line = _REMARK.sub("", line)
    line = re.sub(r"\A[Tt]he (?:final )?answer is:? +", "", line)
    return re.sub(r"\A\*\*(.+)\*\*", r"\1", line)


def _restates(line: str, boxed: str) -> bool:
    """Returns whether the line is a sentence around the boxed number, with no other number."""
    before, match, after = line.partition(boxed)
    if not (match and re.search(r"\d", boxed)):
        return False
    follows_words = re.search(r"[a-z]{2} [a-z]{2,}:? (?:\*\*|\$|\\\( ?)*\Z", before)
    is_continued = re.match(r"[\w\\]", after)
    has_other_claim = re.search(r"\d|\bnot\b", before + after)
    return bool(follows_words) and not is_continued and not has_other_claim


def _formality(mark: re.Match[str]) -> int:
    """Ranks a mark from 0 to 2, of which the highest wins.

    A formal mark (2) is one such as a box, a tag or "Answer:". Prose or a heading (1), such as "the
    answer is", may only remark on that answer. A last `####` with no number (0) may be a heading.
    """
    if mark[0] == HASHES:
        has_number = number_after_hashes(mark.string[mark.start() :]) is not None
        return 2 if has_number else 0
    before = mark.string[max(0, mark.start() - 7) : mark.start()]
    follows_word = re.search(r"[a-z] \Z", before) and not before.lower().endswith("final ")
    is_in_sentence = mark[0][0].islower() and follows_word
    is_heading = mark[0].endswith("\n")
    return 1 if is_in_sentence or " is" in mark[0].lower() or is_heading else 2


def _last_box_content(openings: Sequence[re.Match[str]]) -> str | None:
    """Returns what the last box holds. Boxes joined by a comma, "and" or "or" are one list."""
    text = openings[0].string
    contents: list[str] = []
    limit = len(text)
    for opening in reversed(openings):
        end = _closing_brace(text, opening.end(), limit)
        if end is None:
            break
        before = text[max(0, opening.start() - 8) : opening.start()]
        if contents and not _are_boxes_listed(before, between=text[end + 1 : limit]):
            break
        contents.append(text[opening.end() : end].strip())
        limit = opening.start()
    return ", ".join(dict.fromkeys(reversed(contents))) if contents else None


def _are_boxes_listed(before: str, between: str) -> bool:
    """Returns whether two boxes are a list, from the text before the first and between them.

    If the second is the value of a variable, the first must be a value of the same one.
    """
    joint = _BETWEEN_BOXES.fullmatch(between)
    if joint is None:
        return False
    variable = joint[1]
    return not variable or before.replace(" ", "").endswith(f"{variable}=")


def _closing_brace(text: str, start: int, limit: int) -> int | None:
    """Returns the index, before `limit`, of the brace that closes the one before `start`."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _leading_json_value(text: str) -> str | None:
    """Returns the JSON value that begins the text: a string decoded, and any other as written."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, str) else text[:end]
