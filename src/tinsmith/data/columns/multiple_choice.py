"""Reads a multiple-choice question's choices, and turns its answer into a choice's letter."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tinsmith.core.errors import UserError
from tinsmith.core.rows import is_blank
from tinsmith.data.conversations.tools import without_nulls
from tinsmith.data.record import Record, parse_if_nested
from tinsmith.data.sources import DataSource

_CHOICE_COLUMNS = ("choices", "options")
# Beside choices, one of these holds the answer if there is no `answer` column.
ANSWER_COLUMNS = (
    "answerkey",
    "answer_key",
    "answer_idx",
    "answer_index",
    "correct_answer",
    "correct",
    "label",
    "gold",
    "target",
)

_LABEL = re.compile(r"[A-Za-z]|\d{1,2}")
_WHOLE_NUMBER = re.compile(r"-?\d{1,9}(\.0)?")

# What an answer that is a whole number stands for: a choice's index, or a choice's own text.
NumberMeaning = Literal["index", "text"]


def _letter(index: int) -> str:
    """Returns A for 0, B for 1, and so on, with AA after Z."""
    quotient, remainder = divmod(index, 26)
    prefix = _letter(quotient - 1) if quotient else ""
    return prefix + string.ascii_uppercase[remainder]


@dataclass(frozen=True)
class Choices:
    """The choices of one question, in the order in which the model is shown them."""

    texts: Sequence[str]
    labels: Sequence[str] = ()  # the source's own labels, if it has any
    are_numbers: bool = False  # whether the source gave the texts as numbers

    def format_with_letters(self) -> str:
        """Returns a line such as `A. Neon` for each choice."""
        return "\n".join(f"{_letter(index)}. {text}" for index, text in enumerate(self.texts))

    def are_in(self, prompt: str) -> bool:
        """Returns whether the prompt has the text of every choice."""
        return all(text.strip() in prompt for text in self.texts)

    def are_lettered_in(self, prompt: str) -> bool:
        """Returns whether the prompt has every choice after its letter."""
        patterns = (
            rf"\b{_letter(index)}\W{{1,6}}{re.escape(text.strip())}"
            for index, text in enumerate(self.texts)
        )
        return self.are_in(prompt) and all(
            re.search(pattern, prompt, re.IGNORECASE) for pattern in patterns
        )

    def index_of(self, answer: str) -> int | None:
        """Returns the index of the choice that an answer names by its letter or else its text."""
        answer = answer.strip()
        letters = [_letter(index) for index in range(len(self.texts))]
        if answer in letters:
            return letters.index(answer)
        texts = [text.strip() for text in self.texts]
        return texts.index(answer) if answer in texts else None

    def possible_meanings(self, number: str) -> set[NumberMeaning]:
        """Returns the ways in which a whole number could name one of the choices."""
        meanings: set[NumberMeaning] = set()
        if 0 <= int(float(number)) < len(self.texts):
            meanings.add("index")
        if number in [text.strip() for text in self.texts]:
            meanings.add("text")
        return meanings


def read_choices(record: Record, source: DataSource) -> Choices | None:
    """Returns a record's choices, or None if it is not a multiple-choice question."""
    names = source.columns.choice_columns
    if len(names) > 1:
        return _from_columns(record, names)
    key = record.require(*names) if names else record.find(*_CHOICE_COLUMNS)
    if key is None:
        return None
    value = parse_if_nested(record.fields[key])
    if value in ([], {}) or (not names and _is_environment_settings(key, value)):
        return None
    choices = _from_cell(value)
    if choices is None or len(choices.texts) < 2:
        raise record.error(
            f'{key!r} should be a list of choices, such as ["Neon", "Tin"], '
            f"not {record.fields[key]!r:.80}. "
            f"If it is no part of the question, give {source.how_to_ignore(key)}"
        )
    record.use(key)
    return choices


def infer_number_meaning(questions: Iterable[tuple[Choices, str]]) -> NumberMeaning | None:
    """Infers what a source means by numbers as answers, from those that can mean only one thing.

    Each question is its choices and its answer. Returns None if they do not settle it.
    """
    possible: set[NumberMeaning] = {"index", "text"}
    for choices, answer in questions:
        if _WHOLE_NUMBER.fullmatch(answer) and not choices.labels:
            # An answer that names no choice is reported when its row is read.
            possible &= choices.possible_meanings(answer) or possible
    return possible.pop() if len(possible) == 1 else None


def resolve_answer(
    choices: Choices, answer: str, *, is_number: bool | None, source_meaning: NumberMeaning | None
) -> str:
    """Returns the letter for an answer that is an index or a label, and any other answer as it is.

    `is_number` says whether the file has the answer as a number or as text, and is None for CSV,
    which does not say. `source_meaning` is the result of `infer_number_meaning`.
    """
    last_index = len(choices.texts) - 1
    if answer.strip() in choices.labels:
        return _letter(choices.labels.index(answer.strip()))
    if re.fullmatch("[A-Z]", answer) and choices.index_of(answer) is None:
        raise UserError(f"the answer is {answer}, but the choices end at {_letter(last_index)}")
    if not _WHOLE_NUMBER.fullmatch(answer):
        return answer
    index = int(float(answer))
    meanings = choices.possible_meanings(answer)
    if not meanings:
        raise UserError(
            f"the answer {answer} is none of the choices, nor an index from 0 to {last_index}. "
            "Write it as a letter"
        )
    is_ambiguous = len(meanings) > 1 and choices.index_of(answer) != index
    if is_ambiguous:
        meanings = {source_meaning or _meaning_from_type(choices, answer, is_number)}
    return _letter(index) if "index" in meanings else answer


def _meaning_from_type(choices: Choices, answer: str, is_number: bool | None) -> NumberMeaning:
    """Takes a JSON number for an index and a string for a text, unless the types cannot tell."""
    if is_number is None or (is_number and choices.are_numbers):
        raise UserError(
            f"the answer {answer} may be an index or the text of a choice. Write it as a letter"
        )
    return "index" if is_number else "text"


def _is_environment_settings(key: str, value: Any) -> bool:
    """Recognises an `options` column such as `{"timeout": 5}`, which is the environment's own."""
    if key.lower() != "options" or not isinstance(value, Mapping):
        return False
    choices = _from_cell(value)
    if choices is None:
        return True
    return bool(choices.labels) and choices.labels[0] not in ("A", "a", "0", "1")


def _from_columns(record: Record, names: Sequence[str]) -> Choices:
    """Reads one choice from each column. A question with fewer leaves the last columns empty."""
    filled_numbers = [number for number, name in enumerate(names, 1) if record.find(name)]
    num_choices = max([2, *filled_numbers])
    return Choices([record.text(record.require(name)) for name in names[:num_choices]])


def _from_cell(value: Any) -> Choices | None:
    """Reads all the choices from one cell, or returns None if it has none of the known forms."""
    if isinstance(value, str):
        return _from_lettered_text(value)
    if isinstance(value, Mapping):
        fields = {str(key): item for key, item in without_nulls(value).items()}
        if isinstance(fields.get("text"), list):  # ARC has {"text": [...], "label": [...]}.
            return _from_texts(fields["text"], fields.get("label", ()))
        if all(map(_LABEL.fullmatch, fields)):
            return _from_texts(list(fields.values()), list(fields))
        return None
    if not isinstance(value, list | tuple):
        return None
    if all(isinstance(item, Mapping) for item in value):
        texts = [item.get("text", item.get("value")) for item in value]
        labels = [item.get("label", item.get("key")) for item in value]
        return _from_texts(texts, () if None in labels else labels)
    return _from_texts(value, ())


def _from_texts(values: Sequence[Any], labels: Any) -> Choices | None:
    """Makes choices of texts or numbers, which have either no labels or one each."""
    are_scalars = all(isinstance(value, str | int | float) for value in values)
    if not are_scalars or all(map(is_blank, values)):
        return None
    if not isinstance(labels, list | tuple) or len(labels) not in (0, len(values)):
        return None
    are_numbers = not any(isinstance(value, str) for value in values)
    texts = [str(value) for value in values]
    label_texts = [str(label) for label in labels]
    # Choices whose labels are the letters in another order are sorted, so that both agree.
    letters = [_letter(index) for index in range(len(texts))]
    if sorted(label_texts) == letters:
        text_by_label = dict(zip(label_texts, texts, strict=True))
        texts = [text_by_label[letter] for letter in letters]
        label_texts = letters
    return Choices(_strip_letters(texts), label_texts, are_numbers)


def _letter_pattern(index: int) -> str:
    """Returns a regex for a choice's letter in forms such as `A)`, `(a)`, `A.` and `A:`."""
    return rf"(?i:\(?{_letter(index)} ?[).:])\s*"


def _strip_letters(texts: list[str]) -> list[str]:
    """Removes the letters from choices such as `A) Neon`, if every choice has its own."""
    stripped = []
    for index, text in enumerate(texts):
        prefix = re.match(_letter_pattern(index), text)
        if prefix is None:
            return texts
        stripped.append(text[prefix.end() :])
    return stripped


def _from_lettered_text(text: str) -> Choices | None:
    """Splits one text that has all the choices, as in `A) Neon B) Tin`."""
    first_letter = re.match(rf"\s*{_letter_pattern(0)}", text)
    if first_letter is None:
        return None
    texts: list[str] = []
    start = first_letter.end()
    while True:
        pattern = re.compile(rf"(?<=[\s,;|]){_letter_pattern(len(texts) + 1)}")
        next_letter = pattern.search(text, start)
        if next_letter is None:
            return Choices([*texts, text[start:].strip()])
        texts.append(text[start : next_letter.start()].rstrip(" \t\n,;|"))
        start = next_letter.end()
