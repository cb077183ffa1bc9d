"""Finds the answer that a reply marks as its final one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from tinsmith.envs.parsing.markup import last_tag_content
from tinsmith.envs.parsing.numerals import LONE_NUMBER, value_of
from tinsmith.envs.parsing.reasoning import strip_reasoning

HASHES = "####"
JSON_KEY = r'"(?:final[_ ]?)?answer"\s*:\s*'
SECOND_THOUGHT = r"(?:or|maybe|perhaps|possibly|alternatively|actually|(?:no,? |but )?wait)\b"

_BOX = r"\\(?:boxed|fbox)\s*\{"
# Before the last line, #### is a Markdown heading.
_MARKS = re.compile(
    rf"<answer>|{_BOX}(?! "
    rf"*\}})|{JSON_KEY}|\b(?:answer|(?:correct|best) (?:option|choice))(?: is\b:?|\**[:\uff1a])"
    rf"|{HASHES}(?=[^#\n]*\Z)|^(?:#+ |\*\*)+(?:final )?answer\** *\n",
    re.IGNORECASE | re.MULTILINE,
)
_FILLER = r"[ $}]|\\[() ,;]|\\q?quad|\\text\{|\s*\\[\[\]]\s*"
_BETWEEN_BOXES = re.compile(rf"(?:{_FILLER})*+(?:,|and|or)(?:{_FILLER}|and|or)*+(?:([a-z]) *= *)?")
_DISPLAYED = re.compile(
    r"(?:\$\$([^$]+)\$\$|\\\[((?:(?!\\\]).)+)\\\]|```\w*\n([^`]+)```)[ .]*(?:\n|\Z)", re.DOTALL
)
# The next sentence, or a reason. "St. Kitts and Nevis" has neither.
_REMARK = re.compile(
    rf"(?:(?<!\b[A-Z][a-z])\.|(?<=!)) +(?!(?i:{SECOND_THOUGHT}))[A-Z][a-z']*,? [a-z].*|,? "
    r"(?:because|since) .*"
)
_MARKED_NUMBER = re.compile(
    rf"{HASHES}[\s*]*(?:(?:[Ff]inal )?(?:[Aa]nswer|number):?[ *]*)?(?:(?:\$|\\\()? "
    rf"?{_BOX}|<)?{LONE_NUMBER}"
)
_QUOTED_MARK = re.compile(r"([\"`]|(?<!\*)\*)(?:final )?answer:\Z", re.IGNORECASE)
_TITLE = re.compile(r"[.):]\** +\**[A-Za-z]")


@dataclass(frozen=True)
class Tag:
    """Marks around an answer. After a label such as "Result:", which has no `closer`, it is the rest of the line."""

    opener: str
    closer: str = ""

    def last_in(self, text: str) -> str | None:
        _, opened, rest = (text.rpartition(self.closer)[0] if self.closer else text).rpartition(
            self.opener
        )
        if not opened:
            return None
        if self.closer:
            return rest.partition(self.closer)[0].strip()
        return rest.removeprefix("**").strip().partition("\n")[0]


def final_answer(reply: str, tags: Sequence[Tag] = (), *, with_remarks: bool = False) -> str | None:
    """Returns what the last of these holds: a box, `<answer>`, a JSON `"answer"`, or the line after a mark.

    `tags` are further ones that the prompt asks for. `with_remarks` keeps the sentences that follow on a marked line.
    """
    text = strip_reasoning(reply).strip()
    inside = inside_tags(text, tags)
    if inside is not None:
        return _last_marked(inside, with_remarks) or inside
    return _last_marked(text, with_remarks)


def inside_tags(text: str, tags: Sequence[Tag]) -> str | None:
    """Returns what the last pair of the first of these tags that the text has holds."""
    for tag in tags:
        inside = tag.last_in(text)
        if inside is not None:
            return inside
    return None


def marked_number(text: str) -> Decimal | None:
    """Returns the first number after `####`, so that a reply gains nothing from a list of guesses.

    "#### 2. Find the cost" is a Markdown heading if it is next in the count from 1, or if another mark follows.
    """
    for count, match in enumerate(_MARKED_NUMBER.finditer(text), 1):
        is_titled = _TITLE.match(text, match.end())
        if not (is_titled and (value_of(match) == count or HASHES in text[match.end() :])):
            return value_of(match)
    return None


def _last_marked(text: str, with_remarks: bool) -> str | None:
    marks = list(_MARKS.finditer(text))
    if not marks:
        return None
    last = max(marks, key=lambda mark: (_formality(mark), mark.start()))
    rest = text[last.end() :]
    boxes = [mark for mark in marks if mark[0].endswith("{")]
    boxed = _boxed(boxes) if boxes else None
    if last[0].endswith("{"):
        return boxed
    if last[0].endswith(">"):
        return last_tag_content(f"<answer>{rest}", "answer")
    if last[0].startswith('"'):
        return _json_value(rest)
    up_to_mark = text[: last.end()].rpartition("\n")[2]
    if up_to_mark.count("**") % 2:  # the mark is in bold
        rest = rest.replace("**", "", 1)
    shown = _DISPLAYED.match(rest.strip())
    if shown:
        return shown[shown.lastindex or 0].strip()
    line = rest.strip().partition("\n")[0].partition("</answer>")[0].strip()
    quoted = _QUOTED_MARK.search(up_to_mark)
    if quoted:  # as the instruction shows it
        line = line.removesuffix(".").removesuffix(quoted[1])
    if boxed and _restates(line, boxed):
        return boxed
    if not with_remarks:
        line = _REMARK.sub("", line)
    line = re.sub(r"\A[Tt]he (?:final )?answer is:? +", "", line)
    return re.sub(r"\A\*\*(.+)\*\*", r"\1", line)


def _restates(line: str, boxed: str) -> bool:
    """Says whether the line is a sentence around the boxed number or formula, with no other number."""
    before, found, after = line.partition(boxed)
    is_sentence = re.search(r"[a-z]{2} [a-z]{2,}:? (?:\*\*|\$|\\\( ?)*\Z", before) and not re.match(
        r"[\w\\]", after
    )
    return bool(found and is_sentence and re.search(r"\d", boxed)) and not re.search(
        r"\d|\bnot\b", before + after
    )


def _formality(mark: re.Match[str]) -> int:
    """Ranks a mark. Prose may only remark on an answer that was stated in form, and a last line may be a heading."""
    if mark[0] == HASHES:
        return 2 if marked_number(mark.string[mark.start() :]) is not None else 0
    before = mark.string[max(0, mark.start() - 7) : mark.start()]
    in_a_sentence = (
        mark[0][0].islower()
        and re.search(r"[a-z] \Z", before)
        and not before.lower().endswith("final ")
    )
    return 1 if in_a_sentence or " is" in mark[0].lower() or mark[0].endswith("\n") else 2


def _boxed(openings: Sequence[re.Match[str]]) -> str | None:
    """Returns what the last box holds. Boxes with only a comma, "and" or "or" between them are one list."""
    text = openings[0].string
    contents: list[str] = []
    limit = len(text)
    for opening in reversed(openings):
        end = _closing_brace(text, opening.end(), limit)
        before = text[max(0, opening.start() - 8) : opening.start()]
        if end is None or (contents and not _are_listed(before, text[end + 1 : limit])):
            break
        contents.append(text[opening.end() : end].strip())
        limit = opening.start()
    return ", ".join(dict.fromkeys(reversed(contents))) if contents else None


def _are_listed(before: str, between: str) -> bool:
    """Says whether two boxes are a list, from the text around the first. Both may be values of one variable."""
    joint = _BETWEEN_BOXES.fullmatch(between)
    return joint is not None and (not joint[1] or before.replace(" ", "").endswith(f"{joint[1]}="))


def _closing_brace(text: str, start: int, limit: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _json_value(text: str) -> str | None:
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, str) else text[:end]
