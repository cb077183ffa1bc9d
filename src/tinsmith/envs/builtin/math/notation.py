"""Rewrites a mathematical answer as LaTeX that loses no meaning in math-verify's parser."""

import re
import unicodedata
from collections.abc import Collection

# The LaTeX command for each Unicode sign.
_COMMANDS = {
    "\u00d7": "times",
    "\u00b7": "cdot",
    "\u22c5": "cdot",
    "\u2219": "cdot",
    "÷": "div",
    "±": "pm",
    "∓": "mp",
    "≤": "le",
    "⩽": "le",
    "≦": "le",
    "≥": "ge",
    "⩾": "ge",
    "≧": "ge",
    "≠": "ne",
    "≈": "approx",
    "∞": "infty",
    "\u222a": "cup",
    "∩": "cap",
    "∈": "in",
    "∅": "emptyset",
    "\u2228": "lor",
    "∧": "land",
    "\u2216": "setminus",
    "⌊": "lfloor",
    "⌋": "rfloor",
    "⌈": "lceil",
    "⌉": "rceil",
    "⟨": "langle",
    "⟩": "rangle",
    "\u2223": "mid",
}
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in map(chr, range(0x3B1, 0x3CA))
}
_GREEK |= {letter.upper(): name.title() for letter, name in _GREEK.items()}
_SIGNS = str.maketrans(
    {
        **{sign: f"\\{name} " for sign, name in (_COMMANDS | _GREEK).items()},
        **dict.fromkeys("\u2212\u2013\u2014\u2010", "-"),
        "\u2044": "/",
        "\u2215": "/",
        "\u2236": ":",
        "\u2217": "*",
        "\u2032": "'",
        "°": "^{\\circ}",
    }
)
_SUPERSCRIPTS = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u207f\u2071\u02e3\u1d4f\u1d50]+")
_SUBSCRIPTS = re.compile("[\u2080-\u209c\u1d62\u2c7c]+")
_VULGAR_FRACTION = re.compile(
    "[\u00bc-\u00be\u2150-\u215e]|[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+[/\u2044][\u2080-\u2089]+"
)
_ROOTS = {"√": "\\sqrt", "∛": "\\sqrt[3]", "∜": "\\sqrt[4]"}
# The groups are the root's sign, and its radicand in brackets or else bare.
_ROOT = re.compile(
    r"([√∛∜]) *(?:\(((?:[^()]|\([^()]*\))*)\)|(\d+(?:\.\d+)?|\\pi|[a-zA-Z])|(?=[{\\]))"
)
# A number such as 1.5e-3, or the start of one such as "1.5 x 10^".
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)(?:[eE]\+?(-?)0*(\d+)(?![\w.])| *[xX] *10\^)")
# A repeating decimal. The groups are the whole part, the fixed digits and the period.
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")
_POWER_THEN_SUBSCRIPT = re.compile(r"(?<=[a-zA-Z])(\^(?:\w|\{[^{}]*\}))(_(?:\w|\{[^{}]*\}))")
# A literal such as 0xFF, 0b101 or 0o17.
_PREFIXED = re.compile(r"\A0(?:x([0-9A-Fa-f]+)|b([01]+)|o([0-7]+))\Z")
# A name such as pi or sin with no backslash. The first alternative skips a command's argument.
_BARE_NAME = re.compile(
    r"\\[a-z]+\{[a-zA-Z ]*\}|(?<![\\a-zA-Z])(pi|(?:sin|cos|tan|log|ln)(?=[_^( ]))(?![a-zA-Z])"
)
_TEXT = re.compile(r"\\(?:text(?:bf|rm|it)?|mbox|mathrm)\{([^{}]*)\}")
_UNIT_IN_A_LIST = re.compile(
    r"(?<=[\d}]) *\\(?:text|mbox|mathrm)\{[a-zA-Z /]+\}(?:\^\d)?(?= *(?:[-+,;)\]]"
    r"|(?:\\text\{ *)?(?:and|or)\b))"
)
# A number or a closing bracket that multiplies the bracket or binomial after it.
_BEFORE_A_FACTOR = re.compile(
    r"(?:(?<![\w^.])\d+|\))(?= *(?:(?:\\left)?\((?:\d|\\d?frac)|\\d?binom))"
)
_SPACING = re.compile(r"(?<!\\)\\(?:[,;: ]|q?quad\b)|~")

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_BASES = {**{word: value for value, word in enumerate(_NUMBER_WORDS.split())}, "sixteen": 16}
_BASES |= {"binary": 2, "octal": 8, "hexadecimal": 16}
# A base, as digits or as a word.
_BASE = rf"(?:\d+|{'|'.join(_BASES)})"
# A numeral such as 101_2, (1F)_{16} or "101 base 2". The digits are in group 1 or 2, and the base
# is in group 3, 4 or 5.
_IN_A_BASE = re.compile(
    r"(?<![\w.\\])(?:(?:\(|\\(?:text|mathrm)\{)([0-9A-F]+(?:\.[0-9A-F]+)?)[)}]"
    r"|((?=[A-F]*\d|[A-F]{2})[0-9A-F.]+))"
    rf"(?:_\{{ *(?:\\(?:text|mathrm)\{{ *)?\(?({_BASE})\)? *(?:\}}(?=\}}))?\}}|_({_BASE})"
    rf"| *(?:\\text\{{ *)?\(?(?:in )?base[- }}]*({_BASE})\)?(?:\}}\Z)?)"
)
# A numeral whose base is a variable, such as 101_b.
_IN_A_LETTERS_BASE = re.compile(r"\A(\d+)_\{?([a-z])\}?\Z")
# The digits and the base of a numeral, between NUL characters.
_MARKED_NUMERAL = re.compile("\0([^\0]*\0[^\0]*)\0")
# A variable with its primes and subscript, or else something to skip, such as a command.
_TOKEN = re.compile(
    r"\\\\|\\(?:text|mbox|mathrm|begin|end)\{[^{}]*\}|\\(?![Gg]amma)[a-zA-Z]+|log"
    r"|(?P<letter>\\[Gg]amma|[a-zA-Z])"
    r"(?P<primes>'*)"
    r"(?:_(?:\{(?P<long>(?:[^{}]|\{[^{}]*\})*)\}|(?P<short>\d+|[a-zA-Z]|\\[a-zA-Z]+)))?"
)
# The places where the parser would take the last letters for a unit.
_BEFORE_LAST_LETTERS = (
    r"(?:(?<=[\d}])|(?<=[-+=] )|(?<=\\sin )|(?<=\\cos )|(?<=\\tan )|(?<=\\ln )|(?<=\\pi ))"
)


def as_latex(text: str) -> str:
    """Removes the prose around a formula, and writes its signs and exponents as LaTeX does."""
    text = text.strip().removesuffix(".")
    span = re.fullmatch(r"[a-zA-Z ]*(?:\$+([^$]+)\$+|\\\(((?:(?!\\\().)+)\\\))[a-zA-Z .,]*", text)
    if span:
        text = span[1] or span[2]
    if not text.isascii():
        text = _without_unicode(text)
    text = _POWER_THEN_SUBSCRIPT.sub(r"\2\1", text)
    text = _PREFIXED.sub(_with_base, text)
    text = _SCIENTIFIC.sub(_as_power_of_ten, text)
    text = _REPEATING.sub(_as_fraction, text)
    text = re.sub(r"\A(?:=|\\approx|\\boxed )", "", text)
    text = re.sub(r"\^([-+]\d+)", r"^{\1}", text)
    text = re.sub(r"(?<=\d)\\,(?=\d{3}(?!\d))", "", text)
    text = text.replace(">=", "\\ge ").replace("<=", "\\le ").replace("\\varnothing", "\\emptyset")
    text = re.sub(r"\\var(?=phi|epsilon|theta)", r"\\", text)
    text = _BARE_NAME.sub(lambda match: f"\\{match[1]}" if match[1] else match[0], text)
    text = _SPACING.sub(" ", text)
    text = re.sub(r"\\([lg]e)q(?:slant)?(?![a-z])", r"\\\1", text).strip()
    return _without_spaced_numbers(text)


def with_numbers_kept(text: str) -> str:
    """Unwraps text that holds a number, such as the 6 of `5 \\text{ or 6}`.

    The parser would drop all from the first `\\text` to the last, as one unit.
    """
    text = _UNIT_IN_A_LIST.sub("", text)
    first = _TEXT.search(text)
    if first is None:
        return text
    without_asides = re.sub(r"\^\{?-?\d|\((?! *or\b)[^()]*\)", "", text[first.start() :])
    return _TEXT.sub(r" \1 ", text).strip() if re.search(r"\d", without_asides) else text


def with_products_marked(text: str) -> str:
    """Puts a sign into `4(3)`, which the parser would read as a mixed number, and so as 7."""
    return _BEFORE_A_FACTOR.sub(r"\g<0>\\cdot ", text)


def bases_named_in(question: str) -> list[int]:
    """Returns the number bases that a question names, as in "base 7" or "binary"."""
    pattern = rf"\bbase[-\s$]*({_BASE})\b|\b(binary|octal|hexadecimal)\b"
    return [_base_value(number or word) for number, word in re.findall(pattern, question.lower())]


def with_plain_symbols(answer: str, truth: str, implied_bases: Collection[int]) -> tuple[str, str]:
    """Replaces what the parser would confuse by symbols such as `z_{1}`, alike in both texts.

    The parser drops the base of `101_2`, the subscript of `E_1` and the prime of `y'`, and reads
    `R` as `r`. `implied_bases` are those that the question names.
    """
    # A reply may leave out a base, since its question states it. The row may leave it out only if
    # the question does name it.
    dropped_from_truth = [10] if _IN_A_BASE.search(answer) else None
    dropped_from_answer = [10] if _IN_A_BASE.search(truth) else [10, *implied_bases]
    answer = _mark_numerals(answer, dropped_from_answer)
    truth = _mark_numerals(truth, dropped_from_truth)
    ambiguous_capitals = _letters_in_both_cases(answer) | _letters_in_both_cases(truth)
    symbols: dict[tuple[str, ...], str] = {}

    def symbol_for(*key: str) -> str:
        return symbols.setdefault(key, f" z_{{{len(symbols)}}} ")

    def replace_variable(match: re.Match[str]) -> str:
        letter = match["letter"]
        subscript = re.sub(r"\\(?:text|mathrm)|[{}\s]", "", match["long"] or match["short"] or "")
        if letter and (subscript or match["primes"] or letter in ambiguous_capitals):
            return symbol_for(letter, match["primes"], subscript)
        return match[0]

    def rewrite(text: str) -> str:
        parts = _MARKED_NUMERAL.split(text)  # Those at odd indices are the numerals.
        return "".join(
            symbol_for(part) if index % 2 else _TOKEN.sub(replace_variable, part)
            for index, part in enumerate(parts)
        )

    return rewrite(answer), rewrite(truth)


def _mark_numerals(text: str, dropped_bases: Collection[int] | None) -> str:
    """Writes each numeral that has a base as `_MARKED_NUMERAL` matches it.

    One in any of the `dropped_bases` becomes its bare digits. None stands for every base.
    """

    def replace(match: re.Match[str]) -> str:
        digits = match[1] or match[2]
        base = _base_value(match[3] or match[4] or match[5])
        if base <= 10 and re.search("[A-F]", digits):  # It is a product, such as 3E_2.
            return match[0]
        if dropped_bases is None or base in dropped_bases:
            return digits
        return f"\0{digits.lstrip('0')}\0{base}\0"

    text = _IN_A_BASE.sub(replace, text)
    return _IN_A_LETTERS_BASE.sub("\0\\1\0\\2\0", text)


def with_last_variable_kept(answer: str, truth: str) -> tuple[str, str]:
    """Brackets the last variable of `2t` or `x + m`, which the parser would drop as a unit."""
    ends_in_variable = re.search(rf"{_BEFORE_LAST_LETTERS}(ab|bc|[a-z])\Z", truth)
    is_sum_of_variables = len(_letters(truth)) > 1 and re.search(r"[-+]", truth)
    is_formula = ends_in_variable or is_sum_of_variables
    # Outside a formula, g, h, l, m and s are likely to be real units.
    letters = "cdotghlms" if is_formula and "\\text" not in answer else "cdot"
    last_variable = re.compile(rf"{_BEFORE_LAST_LETTERS}(ab|bc|[{letters}])\Z")
    return last_variable.sub(r"(\1)", answer), last_variable.sub(r"(\1)", truth)


def has_variables(text: str) -> bool:
    return bool(_letters(text))


def _without_unicode(text: str) -> str:
    """Writes Unicode fractions, superscripts, subscripts, roots and signs as LaTeX."""

    def plain(match: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", match[0])

    text = text.replace("\u211d", "\\mathbb{R}").replace("\u00ba", "°").replace("\u02da", "°")
    text = re.sub(r"(?<![\w)])³√", "∛", text).replace("\u2206", "Δ")
    text = _VULGAR_FRACTION.sub(
        lambda match: "\\frac{" + re.sub("[/\u2044]", "}{", plain(match)) + "}", text
    )
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{plain(match)}}}", text)
    text = _SUBSCRIPTS.sub(lambda match: f"_{{{plain(match)}}}", text)
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    for _ in range(3):  # Roots may be nested.
        text = _ROOT.sub(_as_root, text)
    return text


def _with_base(match: re.Match[str]) -> str:
    base = {"x": 16, "b": 2, "o": 8}[match[0][1]]
    return f"({match[0][2:].upper()})_{{{base}}}"


def _without_spaced_numbers(text: str) -> str:
    """Rewrites numbers with spaces between them as thousands, a list or a mixed number.

    The parser would add them, and read `1 2` as 3.
    """
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", text):
        return text.replace(" ", "")
    if re.fullmatch(r"-?[\d.]+(?: +[\d.]+)+", text):
        return ", ".join(text.split())
    return re.sub(r"\A(-?\d+) +(\d+)/(\d+)\Z", r"\1\\frac{\2}{\3}", text)


def _as_root(match: re.Match[str]) -> str:
    radicand = match[2] or match[3]
    return _ROOTS[match[1]] + (f"{{{radicand}}}" if radicand else "")


def _as_fraction(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or "0")
    return f"\\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _as_power_of_ten(match: re.Match[str]) -> str:
    if match[3] is None:
        return f"{match[1]} \\times 10^"
    before = match.string[: match.start()]
    after = match.string[match.end() :]
    is_whole_answer = not before.strip("-+ ") and not after.strip()
    has_plain_exponent = match[0].lower() == f"{match[1]}e{match[3]}"
    if "." in match[1] or is_whole_answer or has_plain_exponent:
        return f"{match[1]} \\times 10^{{{match[2]}{match[3]}}}"
    return match[0]  # In x + 2e-1, e is Euler's number.


def _base_value(name: str) -> int:
    return _BASES[name] if name in _BASES else int(name[:9])


def _letters(text: str) -> set[str]:
    """Returns the letters that the text uses as variables."""
    return {match["letter"] for match in _TOKEN.finditer(text) if match["letter"]}


def _letters_in_both_cases(text: str) -> set[str]:
    """Returns the capitals whose small letter the text has too."""
    letters = _letters(text)
    return {letter for letter in letters if letter.isupper() and letter.lower() in letters}
