"""Reads which one of a question's lettered choices a reply picks."""

import re
import string
from collections.abc import Mapping

from tinsmith.core.rows import Messages
from tinsmith.envs.base import message_text
from tinsmith.envs.parsing.final_answer import SECOND_THOUGHT

_LISTED = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(.+)", re.MULTILINE)
_DECORATION = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|\\[() ]|[*`${}]")
_PICKED = re.compile(
    r"(?:(?:option|choice|letter):? )?"
    r"(?:[(\[\"']([a-z])[)\]\"']|([a-z])(?=\Z|[.):,!](?:\s|\Z)| [-\u2013\u2014] | \("
    r"| is (?:the )?(?:correct|right)| (?:because|since|as)\b))"
    r"[\s.):,!\u2013\u2014]*(?:- )?(.*)",
    re.IGNORECASE,
)
_TEXT_THEN_LETTER = re.compile(r"(.+) \((?:option |choice )?([A-Z])\)\.?", re.IGNORECASE)
# "A" and "I" are also words.
_LETTER = re.compile(r"(?<![\w'.-])(?![AI] (?!or\b|and\b|is\b)[a-z])([A-Z])(?![\w'+#-]|\.\w)")
_ALTERNATIVE = re.compile(
    rf"\A\W*(?:{SECOND_THOUGHT}|and\b|is (?:not|wrong|incorrect)\b(?! in\b))", re.IGNORECASE
)
_RULES_OUT = re.compile(
    r"\b(?:not(?! sure| certain)|wrong|incorrect|false|because|since|whereas|unlike)\b|n't\b"
)


def lettered_choices(prompt: Messages) -> dict[str, str]:
    """Returns the last list of lines such as "A. Rome" that the prompt has, by letter."""
    choices: dict[str, str] = {}
    for message in prompt:
        for letter, text in _LISTED.findall(message_text(message)):
            if letter == "A":
                choices = {}
            if ord(letter) - ord("A") == len(choices):
                choices[letter] = text.strip()
    return choices if len(choices) > 1 else {}


def picked_letter(answer: str, choices: Mapping[str, str]) -> str | None:
    """Returns the letter that begins `answer`, as in "(B) Paris", unless the rest points to another choice too."""
    first_line, _, later_lines = _undecorated(answer).partition("\n")
    picked = _PICKED.fullmatch(first_line.strip())
    if picked:
        letter = (picked[1] or picked[2]).upper()
        rest = f"{picked[3]}\n{later_lines}".strip()
        return None if _hedges(letter, rest, choices) else letter
    letter, _, text = first_line.strip().partition(" ")
    if letter in choices and not later_lines and _folded(text) == _folded(choices[letter]):
        return letter
    named = _TEXT_THEN_LETTER.fullmatch(first_line.strip())
    if (
        named
        and not later_lines
        and _folded(named[1]) == _folded(choices.get(named[2].upper(), ""))
    ):
        return named[2].upper()
    return None


def continues_a_list(answer: str, reply: str, choices: Mapping[str, str]) -> bool:
    """Says whether the line after the answer is only another choice, as when a reply repeats them all."""
    next_line = reply.rpartition(answer)[2].partition("\n")[2].strip().partition("\n")[0]
    picked = _PICKED.fullmatch(re.sub(r"(?i)\A(?:or|and) ", "", _undecorated(next_line)))
    if not picked:
        return False
    letter = (picked[1] or picked[2]).upper()
    is_only_a_choice = _folded(picked[3]) in ("", _folded(choices.get(letter, "")))
    return is_only_a_choice and letter != picked_letter(answer, choices)


def _hedges(letter: str, rest: str, choices: Mapping[str, str]) -> bool:
    others = {other: _folded(text) for other, text in choices.items() if other != letter}
    own = _undecorated(choices.get(letter, "")).removesuffix(".")
    sentence = re.split(r"\.\s|\n", rest, maxsplit=1)[0]
    if _folded(sentence) != _folded(own) and _folded(sentence) in others.values():
        return True
    if own:  # it may name letters itself, as "Both A and B" does
        rest = re.sub(rf"\A\(?{re.escape(own)}(?!\w)", "", rest, flags=re.IGNORECASE)
    if _ALTERNATIVE.match(rest):
        return True
    labels = set(others or string.ascii_uppercase[:10]) - {letter}
    if (
        re.match(r"[A-Z](?:,| because| since)", rest) and rest[0] in labels
    ):  # a reason excuses no list of letters
        return True
    return bool(labels.intersection(_LETTER.findall(rest))) and not _RULES_OUT.search(rest)


def _undecorated(text: str) -> str:
    return _DECORATION.sub("", text).strip()


def _folded(text: str) -> str:
    return " ".join(_undecorated(text).strip("().! ").casefold().split())
