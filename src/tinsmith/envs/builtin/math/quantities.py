"""Reads the times, dates and units that math-verify would take for arithmetic, or drop."""

import re
from dataclasses import dataclass

_TYPESETTING = re.compile(r"\\(?:text|textbf|textrm|mathrm|mbox|rm)\b|\\!|[{}$]")
# The groups are the hour, the minute, the second, and the "a" or "p" of a.m. or p.m.
_TIME = re.compile(r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d))?)?(?:([ap])\.?m\.?)?")
# Each entry holds the names of one unit. A plural's "s" is removed before a name is looked up.
_UNITS = (
    "mm millimeter millimetre",
    "cm centimeter centimetre",
    "m meter metre",
    "km kilometer kilometre",
    "in inch inche",
    "ft foot feet",
    "yd yard",
    "mi mile",
    "mg milligram",
    "g gram",
    "kg kilogram",
    "lb pound",
    "oz ounce",
    "ml milliliter millilitre",
    "l liter litre",
    "gal gallon",
    "ms millisecond",
    "s sec second",
    "min minute",
    "h hr hour",
    "day",
    "week",
    "month",
    "yr year",
    "cent",
    "dollar",
    "deg degree",
    "rad radian",
)
_UNIT_OF_NAME = {name: names for names in _UNITS for name in names.split()}
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}")
_MEASURE = rf"\d+(?:\.\d+)? *(?:(?:{'|'.join(_UNIT_OF_NAME)})s?(?![a-z])|\^\\circ|''?|\")"
# A quantity in several units, such as "2 hours 30 minutes".
_COMPOUND = re.compile(rf"{_MEASURE}(?:(?:,? and)?[., ]*{_MEASURE})+\.?")
_SYMBOLS = r"(?:[kMGcmn]|\\mu )?(?:[mgsLNJWVACKT]|Hz|Pa|eV|mol|\\Omega)|ft|in|yd|mi|lb|min|h|rad"
_UNIT = rf"(?:{_SYMBOLS})(?:\^\{{?-?\d\}}?)?"
# A unit that is not marked as text, after a number or, for a currency, before one.
_BARE_UNITS = re.compile(
    rf"(?<=[\d}}]) +{_UNIT}(?:(?: ?/ ?| |\\cdot ){_UNIT}){{0,3}}\Z|(?<=\\circ\}}) ?[CF]\Z|\A[€£]"
)
_RATES = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "mpg": "mi/gal"}
_RATE_NAME = re.compile(rf"(?<![a-z])(?:{'|'.join(_RATES)})\b")
_NAMED_UNIT = r"(?:square |cubic )?([a-z]+)\.?(?:\^\d| squared)?"
# The groups are the unit that ends a text and, in a rate, the unit that divides it.
_LAST_UNIT = re.compile(rf"\d *{_NAMED_UNIT}(?:(?: */ *| +(?:per|an?) +){_NAMED_UNIT})?\Z")


@dataclass(frozen=True)
class ClockTime:
    """A time of day, as an answer writes it."""

    hour: int
    minute: int
    second: int
    meridiem: str | None  # "a" or "p", if the text says

    def agrees_with(self, other: "ClockTime") -> bool:
        """Returns whether two times may be the same.

        4:30 p.m. is 16:30. It is also 4:30, just as a unit may be left out.
        """
        if (self.minute, self.second) != (other.minute, other.second):
            return False
        if self.meridiem and other.meridiem:
            return self._hour_of_day() == other._hour_of_day()
        return self.hour == other.hour or self._hour_of_day() == other._hour_of_day()

    def _hour_of_day(self) -> int:
        if not self.meridiem:
            return self.hour
        return self.hour % 12 + (12 if self.meridiem == "p" else 0)


def parse_time(latex: str) -> ClockTime | None:
    """Returns the time in a text such as 4:30, 4:30:15 or 4 p.m., and None for any other."""
    match = _TIME.fullmatch(_TYPESETTING.sub("", latex).replace(" ", "").lower())
    if match is None or not (match[2] or match[4]):
        return None
    hour, minute, second = (int(digits or 0) for digits in match.group(1, 2, 3))
    return ClockTime(hour, minute, second, meridiem=match[4])


def parts_of_compound(latex: str) -> list[float] | None:
    """Returns the numbers of a date, or of a quantity such as "2 hours 30 minutes"."""
    text = _TYPESETTING.sub("", latex).strip().lower()
    units = re.findall("[a-z]+", text)
    repeats_unit = len(set(units)) < len(units)  # A list such as "3 m, 4 m" is no compound.
    if _DATE.fullmatch(text) or (_COMPOUND.fullmatch(text) and not repeats_unit):
        return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", text)]
    return None


def times_within(latex: str) -> set[str]:
    """Returns every time such as 4:30 that the text has, without a leading zero."""
    return set(re.findall(r"(?<![\d.:])0?(\d\d?:[0-5]\d)(?![\d:])", _TYPESETTING.sub("", latex)))


def have_different_units(first: str, second: str) -> bool:
    """Returns whether both texts end in a known unit or rate, and not in the same one.

    Either may leave out the divisor of a rate.
    """
    pairs = zip(_last_unit(first), _last_unit(second), strict=True)
    return any(one and other and one != other for one, other in pairs)


def _last_unit(latex: str) -> tuple[str | None, str | None]:
    """Returns the known unit that ends the text, and its divisor, such as the hour of km/h."""
    text = _TYPESETTING.sub("", latex).strip().lower()
    last = _LAST_UNIT.search(_RATE_NAME.sub(lambda name: _RATES[name[0]], text))
    if last is None:
        return None, None
    return _unit_named(last[1]), _unit_named(last[2] or "")


def _unit_named(name: str) -> str | None:
    return _UNIT_OF_NAME.get(name) or _UNIT_OF_NAME.get(name.removesuffix("s"))


def without_bare_unit(latex: str) -> str:
    """Removes an unmarked unit, as in `12 cm^2`, which math-verify would read as variables."""
    return _BARE_UNITS.sub("", latex)
