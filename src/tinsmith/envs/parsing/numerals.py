"""Reads numbers as people write them, with signs, currencies and separators of thousands."""

import re
from decimal import Decimal

# These words change the value of the number before them.
SCALES = r"(?:hundred|thousand|[bm]illion|trillion|squared|cubed|factorial)\b"
_THOUSANDS = r"(?:[, \u00a0\u2009\u202f]|\{,\}|,?\\[,!])"
# The groups are a sign before the currency, a sign after it, and the digits.
_NUMBER = (
    r"([-\u2212]?)\\?[$€£]?(-?)"
    rf"((?>(?:\d{{1,3}}(?:{_THOUSANDS}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|\.\d+))"
)
# What continues a number, as in 1/2, 1,23, 2 million, 18 + 2 or "18 or 19".
_CONTINUATION = (
    rf"[.:e]\d|k\b|\ufe0f|\**+ *+(?:{SCALES}|(?:[a-z]+ )?or\b"
    r"|(?:[-+*/^=,x\u00d7\u00f7]|\{,\}|\\times|\\cdot|to|and)? *[-$]?\d)"
)
# A number that nothing continues. `matched_number` gives the value of a match.
LONE_NUMBER = rf"{_NUMBER}(?!{_CONTINUATION})"
# The groups are the sign, the currency, the digits and the exponent.
_PLAIN_NUMBER = re.compile(
    r"([-+]?)\\?([$€£]?)"
    r"((?:0|[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*)(?:\.[0-9]+)?|\.[0-9]+)"
    r"(e[-+]?[0-9]{1,3})?"
)


def matched_number(match: re.Match[str]) -> Decimal:
    """Returns the value of a match of `LONE_NUMBER`."""
    sign = "-" if match[1] or match[2] else ""
    return Decimal(sign + re.sub(_THOUSANDS, "", match[3]))


def parse_number(text: str) -> Decimal | None:
    """Returns the value of a text that is one number and nothing else."""
    match = re.fullmatch(_NUMBER, text)
    return matched_number(match) if match else None


def leading_number(text: str) -> Decimal | None:
    """Returns the value of the number that begins a text, such as "18 dollars"."""
    match = re.match(LONE_NUMBER, text)
    return matched_number(match) if match else None


def same_plain_number(first: str, second: str) -> bool:
    """Returns whether two texts are numbers of one value, and name no two currencies.

    Digits with a leading zero, as in a postcode, are no number.
    """
    values = set()
    currencies = set()
    for text in (first, second):
        match = _PLAIN_NUMBER.fullmatch(text.replace("{,}", ","))
        if match is None:
            return False
        sign, currency, digits, exponent = match.groups("")
        values.add(Decimal(sign + digits.replace(",", "") + exponent))
        currencies.add(currency)
    return len(values) == 1 and len(currencies - {""}) <= 1
