"""Reads which one of a question's lettered choices a reply picks."""

import re
import string
from collections.abc import Mapping

from tinsmith.core.rows import Messages
from tinsmith.envs.base import message_text
from tinsmith.envs.parsing.final_answer import SECOND_THOUGHT

# A line of the prompt such as "B. Paris".
_LISTED_CHOICE = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(.+)", re.MULTILINE)
_DECORATION = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|\\[() ]|[*`${}]")
# An answer that begins with a letter, such as "(B) Paris". The letter is in group 1 if it has
# brackets or quotes, and else in group 2. Group 3 is the rest.
_LEADING_LETTER = re.compile(
    r"(?:(?:option|choice|letter):? )?"
    r"(?:[(\[\"']([a-z])[)\]\"']|([a-z])(?=\Z|[.):,!](?:\s|\Z)| [-\u2013\u2014] | \("
    r"| is (?:the )?(?:correct|right)| (?:because|since|as)\b))"
    r"[\s.):,!\u2013\u2014]*(?:- )?(.*)",
    re.IGNORECASE,
)
# An answer such as "Paris (B)".
_TEXT_THEN_LETTER = re.compile(r"(.+) \((?:option |choice )?([A-Z])\)\.?", re.IGNORECASE)
# A capital letter that stands alone. "A" and "I" are also words, and then do not count.
_LONE_LETTER = re.compile(r"(?<![\w'.-])(?![AI] (?!or\b|and\b|is\b)[a-z])([A-Z])(?![\w'+#-]|\.\w)")
# Words after a choice that offer another, or take it back.
_ALTERNATIVE = re.compile(
    rf"\A\W*(?:{SECOND_THOUGHT}|and\b|is (?:not|wrong|incorrect)\b(?! in\b))", re.IGNORECASE
)
# Words with which an explanation may name other choices in order to reject them.
_RULES_OUT = re.compile(
    r"\b(?:not(?! sure| certain)|wrong|incorrect|false|because|since|whereas|unlike)\b|n't\b"
)


def lettered_choices(prompt: Messages) -> dict[str, str]:
    """Returns the last list of lines such as "A. Rome" that the prompt has, by letter."""
    choices: dict[str, str] = {}
    for message in prompt:
        for letter, text in _LISTED_CHOICE.findall(message_text(message)):
            if letter == "A":
                choices = {}
            if ord(letter) - ord("A") == len(choices):
                choices[letter] = text.strip()
    return choices if len(choices) > 1 else {}


def picked_letter(answer: str, choices: Mapping[str, str]) -> str | None:
    """Returns the letter that an answer such as "(B) Paris" picks, or None if none or several."""
    first_line, _, later_lines = _strip_decoration(answer).partition("\n")
    first_line = first_line.strip()
    leading = _LEADING_LETTER.fullmatch(first_line)
    if leading:
        letter = (leading[1] or leading[2]).upper()
        rest = f"{leading[3]}\n{later_lines}".strip()
        return None if _is_hedged(letter, rest, choices) else letter
    if later_lines:
        return None
    letter, _, text = first_line.partition(" ")
    if letter in choices and _normalize(text) == _normalize(choices[letter]):
        return letter
    trailing = _TEXT_THEN_LETTER.fullmatch(first_line)
    if trailing:
        letter = trailing[2].upper()
        if _normalize(trailing[1]) == _normalize(choices.get(letter, "")):
            return letter
    return None


def continues_a_list(answer: str, reply: str, choices: Mapping[str, str]) -> bool:
    """Returns whether the line after the answer is only another choice.

    That happens when a reply repeats all the choices.
    """
    after_answer = reply.rpartition(answer)[2]
    later_lines = after_answer.partition("\n")[2].strip()
    next_line = _strip_decoration(later_lines.partition("\n")[0])
    leading = _LEADING_LETTER.fullmatch(re.sub(r"(?i)\A(?:or|and) ", "", next_line))
    if not leading:
        return False
    letter = (leading[1] or leading[2]).upper()
    is_only_a_choice = _normalize(leading[3]) in ("", _normalize(choices.get(letter, "")))
    return is_only_a_choice and letter != picked_letter(answer, choices)


def _is_hedged(letter: str, rest: str, choices: Mapping[str, str]) -> bool:
    """Returns whether `rest`, the text after the picked letter, points to another choice too."""
    others = {other: _normalize(text) for other, text in choices.items() if other != letter}
    own_text = _strip_decoration(choices.get(letter, "")).removesuffix(".")
    first_sentence = _normalize(re.split(r"\.\s|\n", rest, maxsplit=1)[0])
    if first_sentence != _normalize(own_text) and first_sentence in others.values():
        return True
    if own_text:  # The choice's own text may name letters, as "Both A and B" does.
        rest = re.sub(rf"\A\(?{re.escape(own_text)}(?!\w)", "", rest, flags=re.IGNORECASE)
    if _ALTERNATIVE.match(rest):
        return True
    # If the prompt lists no choices, any letter from A to J may be one.
    other_letters = set(others or string.ascii_uppercase[:10]) - {letter}
    # A reason does not excuse a list of letters, as in "B, C because ...".
    if re.match(r"[A-Z](?:,| because| since)", rest) and rest[0] in other_letters:
        return True
    names_another = not other_letters.isdisjoint(_LONE_LETTER.findall(rest))
    return names_another and not _RULES_OUT.search(rest)


def _strip_decoration(text: str) -> str:
    return _DECORATION.sub("", text).strip()


def _normalize(text: str) -> str:
    words = _strip_decoration(text).strip("().! ").casefold().split()
    return " ".join(words)
