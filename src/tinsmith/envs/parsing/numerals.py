"""Reads numbers as people write them, with signs, currencies and separators of thousands."""

import re
from decimal import Decimal

SCALES = r"(?:hundred|thousand|[bm]illion|trillion|squared|cubed|factorial)\b"  # words that change a number's value
_THOUSANDS = r"(?:[, \u00a0\u2009\u202f]|\{,\}|,?\\[,!])"
_NUMBER = rf"([-\u2212]?)\\?[$€£]?(-?)((?>(?:\d{{1,3}}(?:{_THOUSANDS}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|\.\d+))"
# A number that goes on, as in 1/2, 1,23, 2 million, 18 + 2 or "18 or 19", is not taken for its beginning.
_GOES_ON = (
    rf"[.:e]\d|k\b|\ufe0f|\**+ *+(?:{SCALES}|(?:[a-z]+ )?or\b"
    r"|(?:[-+*/^=,x\u00d7\u00f7]|\{,\}|\\times|\\cdot|to|and)? *[-$]?\d)"
)
LONE_NUMBER = rf"{_NUMBER}(?!{_GOES_ON})"  # a pattern whose matches `value_of` reads
_PLAIN = re.compile(
    r"([-+]?)\\?([$€£]?)((?:0|[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*)(?:\.[0-9]+)?|\.[0-9]+)(e[-+]?[0-9]{1,3})?"
)


def value_of(match: re.Match[str]) -> Decimal:
    sign = "-" if match[1] or match[2] else ""
    return Decimal(sign + re.sub(_THOUSANDS, "", match[3]))


def whole_number(text: str) -> Decimal | None:
    """Returns the value of a text that is one number and nothing else."""
    match = re.fullmatch(_NUMBER, text)
    return value_of(match) if match else None


def leading_number(text: str) -> Decimal | None:
    """Returns the value of the number that begins a text, such as "18 dollars"."""
    match = re.match(LONE_NUMBER, text)
    return value_of(match) if match else None


def same_plain_number(first: str, second: str) -> bool:
    """Says whether two texts are numbers of one value. Digits with a leading zero, as in a postcode, are no number."""
    values = set()
    currencies = set()
    for text in (first, second):
        match = _PLAIN.fullmatch(text.replace("{,}", ","))
        if match is None:
            return False
        sign, currency, digits, exponent = match.groups("")
        values.add(Decimal(sign + digits.replace(",", "") + exponent))
        currencies.add(currency)
    return len(values) == 1 and len(currencies - {""}) <= 1
