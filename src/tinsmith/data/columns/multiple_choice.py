"""Reads a multiple-choice question: its choices, which the model is shown with letters, and the right one."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tinsmith.core.errors import UserError
from tinsmith.core.rows import is_blank
from tinsmith.data.record import Record, parse_if_nested
from tinsmith.data.sources import DataSource

CHOICE_COLUMNS = ("choices", "options")
# Beside choices, these hold the answer if there is no `answer` column.
ANSWER_COLUMNS = (
    *(
        "answerkey",
        "answer_key",
        "answer_idx",
        "answer_index",
        "correct_answer",
        "correct",
        "label",
    ),
    *("gold", "target"),
)

_LABEL = re.compile(r"[A-Za-z]|\d{1,2}")
_WHOLE_NUMBER = re.compile(r"-?\d{1,9}(\.0)?")

Numbering = Literal["index", "text"]  # what a source means by an answer that is a whole number


def letter(index: int) -> str:
    """Returns A for 0, and after Z goes on with AA."""
    quotient, remainder = divmod(index, 26)
    return (letter(quotient - 1) if quotient else "") + string.ascii_uppercase[remainder]


@dataclass(frozen=True)
class Choices:
    texts: Sequence[str]
    labels: Sequence[str] = ()  # the source's own, if it has them
    are_numbers: bool = False  # the source gave the texts as numbers

    def lettered(self) -> str:
        return "\n".join(f"{letter(index)}. {text}" for index, text in enumerate(self.texts))

    def are_lettered_in(self, prompt: str) -> bool:
        patterns = (
            rf"\b{letter(index)}\W{{1,6}}{re.escape(text.strip())}"
            for index, text in enumerate(self.texts)
        )
        return self.are_in(prompt) and all(
            re.search(pattern, prompt, re.IGNORECASE) for pattern in patterns
        )

    def are_in(self, prompt: str) -> bool:
        return all(text.strip() in prompt for text in self.texts)

    def position(self, answer: str) -> int | None:
        """Finds the choice that an answer names by its letter or by its text."""
        for names in (
            [letter(index) for index in range(len(self.texts))],
            [text.strip() for text in self.texts],
        ):
            if answer.strip() in names:
                return names.index(answer.strip())
        return None

    def numberings(self, answer: str) -> set[Numbering]:
        """Returns the ways in which a whole number can name one of the choices."""
        ways: set[Numbering] = set()
        if 0 <= int(float(answer)) < len(self.texts):
            ways.add("index")
        if answer in [text.strip() for text in self.texts]:
            ways.add("text")
        return ways


def read_choices(record: Record, source: DataSource) -> Choices | None:
    named = source.columns.choice_columns
    if len(named) > 1:
        return _of_columns(record, named)
    key = record.require(*named) if named else record.find(*CHOICE_COLUMNS)
    if key is None:
        return None
    given = parse_if_nested(record.fields[key])
    if given in ([], {}) or (not named and _are_settings(key, given)):
        return None
    choices = _of_value(given)
    if choices is None or len(choices.texts) < 2:
        raise record.error(
            f'{key!r} should be a list of choices, such as ["Neon", "Tin"], '
            f"not {record.fields[key]!r:.80}. "
            f"If it is no part of the question, give {source.how_to_ignore(key)}"
        )
    record.use(key)
    return choices


def find_numbering(questions: Iterable[tuple[Choices, str]]) -> Numbering | None:
    """Finds what a source means by whole numbers as answers, from those that can mean only one thing."""
    possible: set[Numbering] = {"index", "text"}
    for choices, answer in questions:
        if _WHOLE_NUMBER.fullmatch(answer) and not choices.labels:
            possible &= choices.numberings(answer) or possible
    return possible.pop() if len(possible) == 1 else None


def resolve_answer(
    choices: Choices, answer: str, *, is_number: bool | None, numbering: Numbering | None
) -> str:
    """Returns the letter of an answer that is an index or one of the source's labels, and any other answer unchanged.

    `is_number` says whether the file has the answer as a number or as text. It is None for CSV, which does not say.
    """
    if answer.strip() in choices.labels:
        return letter(choices.labels.index(answer.strip()))
    if re.fullmatch("[A-Z]", answer) and choices.position(answer) is None:
        raise UserError(
            f"the answer is {answer}, but the choices end at {letter(len(choices.texts) - 1)}"
        )
    if not _WHOLE_NUMBER.fullmatch(answer):
        return answer
    index = int(float(answer))
    ways = choices.numberings(answer)
    if not ways:
        last = len(choices.texts) - 1
        raise UserError(
            f"the answer {answer} is none of the choices, nor an index from 0 to {last}. "
            "Write it as a letter"
        )
    if len(ways) > 1 and choices.position(answer) != index:
        ways = {numbering or _numbering_by_type(choices, answer, is_number)}
    return letter(index) if "index" in ways else answer


def _numbering_by_type(choices: Choices, answer: str, is_number: bool | None) -> Numbering:
    if is_number is None or (is_number and choices.are_numbers):
        raise UserError(
            f"the answer {answer} may be an index or the text of a choice. Write it as a letter"
        )
    return "index" if is_number else "text"


def _of_columns(record: Record, names: Sequence[str]) -> Choices:
    """A question may have fewer choices than there are columns, and then the last columns are empty."""
    count = max((number for number, name in enumerate(names, 1) if record.find(name)), default=0)
    return Choices([record.text(record.require(name)) for name in names[: max(count, 2)]])


def _are_settings(key: str, given: Any) -> bool:
    """An `options` column such as `{"timeout": 5}` is the environment's own."""
    if key.lower() != "options" or not isinstance(given, Mapping):
        return False
    choices = _of_value(given)
    return choices is None or (
        bool(choices.labels) and choices.labels[0] not in ("A", "a", "0", "1")
    )


def _of_value(given: Any) -> Choices | None:
    if isinstance(given, str):
        return _of_lettered_text(given)
    if isinstance(given, Mapping):
        filled = {str(key): each for key, each in given.items() if each is not None}
        if isinstance(filled.get("text"), list):  # as ARC has them
            return _of_texts(filled["text"], filled.get("label", ()))
        return (
            _of_texts(list(filled.values()), list(filled))
            if all(map(_LABEL.fullmatch, filled))
            else None
        )
    if not isinstance(given, list | tuple):
        return None
    if all(isinstance(each, Mapping) for each in given):
        texts = [each.get("text", each.get("value")) for each in given]
        labels = [each.get("label", each.get("key")) for each in given]
        return _of_texts(texts, () if None in labels else labels)
    return _of_texts(given, ())


def _of_texts(texts: Sequence[Any], labels: Any) -> Choices | None:
    if not all(isinstance(text, str | int | float) for text in texts) or all(map(is_blank, texts)):
        return None
    if not isinstance(labels, list | tuple) or len(labels) not in (0, len(texts)):
        return None
    are_numbers = not any(isinstance(text, str) for text in texts)
    names = [str(label) for label in labels]
    pairs = list(zip(names, texts, strict=False))
    if sorted(names) == [letter(index) for index in range(len(texts))]:
        names, texts = sorted(names), [text for _, text in sorted(pairs)]
    return Choices(_without_letters([str(text) for text in texts]), names, are_numbers)


def _letter_pattern(index: int) -> str:
    return rf"(?i:\(?{letter(index)} ?[).:])\s*"


def _without_letters(texts: list[str]) -> list[str]:
    """Takes off the letters of choices that have their own, as in `A) Neon`."""
    prefixes = [re.match(_letter_pattern(index), text) for index, text in enumerate(texts)]
    if not all(prefixes):
        return texts
    return [text[prefix.end() :] for text, prefix in zip(texts, prefixes, strict=True) if prefix]


def _of_lettered_text(text: str) -> Choices | None:
    """Splits one text that has all the choices, as in `A) Neon B) Tin`."""
    first = re.match(rf"\s*{_letter_pattern(0)}", text)
    if first is None:
        return None
    texts: list[str] = []
    start = first.end()
    while True:
        following = re.compile(rf"(?<=[\s,;|]){_letter_pattern(len(texts) + 1)}").search(
            text, start
        )
        if following is None:
            return Choices([*texts, text[start:].strip()])
        texts.append(text[start : following.start()].rstrip(" \t\n,;|"))
        start = following.end()
