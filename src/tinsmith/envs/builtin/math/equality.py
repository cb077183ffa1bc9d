"""Decides whether two mathematical answers are equal.

The module runs in a worker process, since SymPy can take any time. Throughout, `answer` is the
reply's text and `truth` the row's, and `actual` and `expected` are their SymPy formulas.
"""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

import math_verify  # type: ignore[import-untyped]
import sympy  # type: ignore[import-untyped]

from tinsmith.envs.builtin.math.notation import (
    as_latex,
    has_variables,
    with_last_variable_kept,
    with_numbers_kept,
    with_plain_symbols,
    with_products_marked,
)
from tinsmith.envs.builtin.math.quantities import (
    have_different_units,
    parse_time,
    parts_of_compound,
    times_within,
    without_bare_unit,
)
from tinsmith.envs.parsing.numerals import SCALES

# A word such as "million" after a number.
_SCALED = re.compile(
    rf"[\d}}$](?:\s|~|\\[ ,;]|\\(?:text|mathrm|mbox)\{{)*({SCALES})", re.IGNORECASE
)
_WORDS = re.compile(r"(?:\\text\{)?([a-zA-Z]+(?: [a-zA-Z]+)*)\}?")
# A number of things, such as "5 apples".
_COUNTED = re.compile(r"(-?\$?[\d,.]+)(?: [a-z]{3,})+")
# A labelled choice, such as `\textbf{(C) } 5`. The groups are its letter and its value.
_CHOICE = re.compile(
    r"\\(?:text(?:bf)?|math(?:rm|bf))\{ *\(([A-E])\) *\} *((?!,|.*(?:\([A-E]\)|\bor\b)).*)"
)
_PERCENT = re.compile(r" *\\?%\Z")
_INEQUALITY = re.compile(r"[<>]|\\(?:[lg][et]|neq?)(?![a-z])")
_OR = re.compile(r",? *(?:\\text\{ *or *\}|\bor\b|\\lor\b|\\vee\b|\\cup\b)")
_AND = re.compile(r",? *(?:\\text\{ *and *\}|\band\b|\\land\b|\\wedge\b)|,")
# A set such as {x | x > 1}. The group is its condition.
_SET_BUILDER = re.compile(
    r"(?:\\left)?\\?\{ *[a-z] *(?:\\in *\\mathbb\{R\} *)?(?:\||:|\\mid)(.+?)(?:\\right)?\\?\}"
)
_MIN_SIGNIFICANT_DIGITS = 4  # A decimal must be right to this many, however small it is.
_FLOAT_NOISE = 1e-12


def equals_any(
    answer: str, truths: Sequence[str], implied_bases: Collection[int], is_ratio: bool
) -> bool:
    """Returns whether the answer has the value of any of the `truths`.

    `implied_bases` are the number bases that the question names. `is_ratio` says that it asks for
    a ratio, so that 4:30 is no time of day.
    """
    return any(_equals(answer, truth, implied_bases, is_ratio) for truth in truths)


def _equals(answer: str, truth: str, implied_bases: Collection[int], is_ratio: bool) -> bool:
    """Compares words, times and quantities by their own rules, and all else as formulas."""
    # math-verify would drop a word such as "million" as a unit.
    if _SCALED.findall(answer.lower()) != _SCALED.findall(truth.lower()):
        return False
    answer, truth = _without_choice_labels(as_latex(answer), as_latex(truth))

    answer_words = _WORDS.fullmatch(answer)
    truth_words = _WORDS.fullmatch(truth)
    # Read as products of variables, anagrams would be equal.
    if answer_words and truth_words and _is_word(truth_words[1]):
        return answer_words[1].lower() == truth_words[1].lower()

    truth_time = None if is_ratio else parse_time(truth)
    if truth_time:
        answer_time = parse_time(f"{answer}:00" if answer.isdecimal() else answer)
        return answer_time is not None and truth_time.agrees_with(answer_time)
    if have_different_units(answer, truth):
        return False
    if not is_ratio and not times_within(truth) <= times_within(answer):
        return False
    truth_parts = parts_of_compound(truth)
    if truth_parts:
        return truth_parts == parts_of_compound(answer)

    answer, truth = _prepare_for_parser(answer, truth, implied_bases)
    num_percentages = _is_percentage(answer) + _is_percentage(truth)
    if num_percentages < 2 and _same_formula(answer, truth):
        return True
    # The percent sign is a unit, which may be left out.
    return num_percentages > 0 and _same_formula(_PERCENT.sub("", answer), _PERCENT.sub("", truth))


def _is_word(letters: str) -> bool:
    return len(letters) > 2 or letters.lower() == "no"


def _is_percentage(text: str) -> bool:
    return bool(_PERCENT.search(text)) and text.count("%") == 1


def _without_choice_labels(answer: str, truth: str) -> tuple[str, str]:
    """Reduces a choice such as `\\textbf{(C) } 5` to its letter or its value.

    The part that is kept is the one that the other text can be compared with.
    """
    answer_choice = _CHOICE.fullmatch(answer)
    truth_choice = _CHOICE.fullmatch(truth)
    if answer_choice and truth_choice:
        answer_letter, answer_value = answer_choice.groups()
        truth_letter, truth_value = truth_choice.groups()
        if answer_letter == truth_letter and answer_value and truth_value:
            return answer_value, truth_value
        return answer_letter, truth_letter
    if answer_choice:
        return _comparable_part(answer_choice, truth), truth
    if truth_choice:
        return answer, _comparable_part(truth_choice, answer)
    return answer, truth


def _comparable_part(choice: re.Match[str], other: str) -> str:
    is_other_a_letter = re.fullmatch(r"(?:\\text(?:bf)?\{)?[A-E]\}?", other)
    if is_other_a_letter:
        return choice[1]
    return choice[2] or choice[0]


def _prepare_for_parser(answer: str, truth: str, implied_bases: Collection[int]) -> tuple[str, str]:
    """Rewrites whatever math-verify's parser would misread in the two texts."""
    if not has_variables(truth):
        answer = without_bare_unit(answer)
    answer = _as_one_formula(answer)
    truth = _as_one_formula(truth)
    answer, truth = with_plain_symbols(answer, truth, implied_bases)
    answer, truth = with_last_variable_kept(with_numbers_kept(answer), with_numbers_kept(truth))
    return with_products_marked(answer), with_products_marked(truth)


def _as_one_formula(text: str) -> str:
    """Removes the noun of "5 apples", and writes the ratio a:b:c as (b/a, c/a).

    The parser would read that ratio as a/b/c.
    """
    counted = _COUNTED.fullmatch(text)
    if counted:
        return counted[1]
    first, *others = text.split(":")
    if len(others) < 2 or "," in text:
        return text
    return "(" + ", ".join(f"\\frac{{{term}}}{{{first}}}" for term in others) + ")"


def _same_formula(answer: str, truth: str) -> bool:
    """Returns whether math-verify finds the texts equal, and a closer look confirms it."""
    parsed_truth = _parse(truth)
    parsed_answer = _parse(answer)
    if not (parsed_truth and parsed_answer):
        return False
    if _INEQUALITY.search(answer) or _INEQUALITY.search(truth):
        expected_set = _solution_set(truth, parsed_truth[0])
        actual_set = _solution_set(answer, parsed_answer[0])
        variables = _variable_names(parsed_truth[0]) | _variable_names(parsed_answer[0])
        if expected_set is not None and actual_set is not None and len(variables) <= 1:
            parsed_truth = [expected_set]
            parsed_answer = [actual_set]
    expected = parsed_truth[0]
    actual = parsed_answer[0]
    if math_verify.verify(parsed_truth, parsed_answer, timeout_seconds=None):
        return not _differ(expected, actual)
    # Binary floats make 6.02 * 10^23 differ from 602 * 10^21, so decimals get an exact comparison.
    if not (_is_scalar(expected) and _is_scalar(actual)):
        return False
    if not (expected.has(sympy.Float) or actual.has(sympy.Float)):
        return False
    return bool(math_verify.verify(_as_exact(expected), _as_exact(actual), timeout_seconds=None))


def _parse(text: str) -> list[Any]:
    """Returns math-verify's readings of the text: the formula, if there is one, and the string.

    The text goes in a box, because math-verify would otherwise settle for a part of it.
    """
    boxes = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    parsed: list[Any] = math_verify.parse(
        f"\\boxed{{{text}}}", boxes, extraction_mode="first_match", parsing_timeout=None
    )
    return parsed


def _solution_set(text: str, parsed: Any) -> Any:
    """Returns the real numbers that an interval or solved inequalities describe, or else None.

    An inequality that is still to be solved gives None, since a reply could copy the question's.
    """
    if not _INEQUALITY.search(text):
        members = _right_side(parsed)  # x \in [0, 1] is parsed as an equation.
        is_set = isinstance(members, sympy.Interval | sympy.Union | sympy.Complement)
        return members if is_set else None
    text = re.sub(r", *[a-z] *\\in *\\mathbb\{R\}\Z", "", text)
    builder = _SET_BUILDER.fullmatch(text)
    alternatives = []
    variables: set[str] = set()
    for alternative in _OR.split(builder[1] if builder else text):
        conditions = []
        for condition in _AND.split(alternative):
            formula = next(iter(_parse(condition)), None)
            bounds = formula.args if isinstance(formula, sympy.And) else [formula]
            if not all(map(_is_bound, bounds)):
                return None
            variables.update(*map(_variable_names, bounds))
            conditions.append(sympy.Intersection(*map(_bound_as_set, bounds)))
        common = sympy.Intersection(*conditions)
        # In "x < -1, x > 1", the comma means "or".
        is_list = common.is_empty and "," in alternative and "and" not in alternative
        alternatives += conditions if is_list else [common]
    return sympy.Union(*alternatives) if len(variables) == 1 else None


def _is_bound(formula: Any) -> bool:
    """Returns whether the formula compares a variable with a real number."""
    if not isinstance(formula, sympy.Rel):
        return False
    sides = (formula.args, formula.args[::-1])
    return any(one.is_Symbol and other.is_number and other.is_extended_real for one, other in sides)


def _bound_as_set(bound: Any) -> Any:
    """Returns the real numbers that satisfy a bound such as x < 3."""
    bound = bound if bound.lhs.is_Symbol else bound.reversed
    limit = bound.rhs.doit()
    below = sympy.Interval(-sympy.oo, limit, right_open=bound.rel_op != "<=")
    above = sympy.Interval(limit, sympy.oo, left_open=bound.rel_op != ">=")
    sets = {
        "<": below,
        "<=": below,
        ">": above,
        ">=": above,
        "!=": below | above,
        "==": sympy.FiniteSet(limit),
    }
    return sets[bound.rel_op]


def _variable_names(formula: Any) -> set[str]:
    if not isinstance(formula, sympy.Basic):
        return set()
    return {symbol.name for symbol in formula.atoms(sympy.Symbol)}


def _right_side(formula: Any) -> Any:
    """Returns the right side of an equation, and any other formula whole."""
    return formula.rhs if isinstance(formula, sympy.Eq) else formula


def _differ(expected: Any, actual: Any) -> bool:
    """Looks for a difference between formulas that math-verify finds equal.

    It finds any two tiny numbers equal, for example.
    """
    if isinstance(expected, sympy.Rel) and isinstance(actual, sympy.Rel):
        return bool(expected.lhs == actual.lhs) and _differ(expected.rhs, actual.rhs)
    if isinstance(expected, sympy.Eq) or isinstance(actual, sympy.Eq):
        return _differ(_right_side(expected), _right_side(actual))
    if _is_scalar(expected) and _is_scalar(actual):
        return _values_differ(expected, actual)
    expected_items = _items(expected)
    actual_items = _items(actual)
    if len(expected_items) != len(actual_items):
        return False
    unordered = sympy.FiniteSet | sympy.Union
    if isinstance(expected, unordered) or isinstance(actual, unordered):
        return any(_differs_from_all(item, actual_items) for item in expected_items)
    return any(map(_differ, expected_items, actual_items))


def _differs_from_all(expected: Any, candidates: Sequence[Any]) -> bool:
    return all(_differ(expected, candidate) for candidate in candidates)


def _is_scalar(formula: Any) -> bool:
    return isinstance(formula, sympy.Expr) and not formula.is_Matrix


def _items(formula: Any) -> list[Any]:
    """Returns the entries of a matrix, the ends of an interval or the members of a collection."""
    if isinstance(formula, sympy.MatrixBase):
        return list(formula)
    if isinstance(formula, sympy.Interval):
        return [formula.start, formula.end]
    if isinstance(formula, sympy.Tuple | sympy.FiniteSet | sympy.Union):
        return list(formula.args)
    return []


def _values_differ(expected: Any, actual: Any) -> bool:
    """Compares two expressions at one point.

    Only a decimal may be off, and by less than one in its last digit.
    """
    if expected == actual:
        return False
    if any(side.is_Symbol or side.has(sympy.UnevaluatedExpr) for side in (expected, actual)):
        return False  # math-verify has rules of its own for a word or a percentage.
    names = sorted(_variable_names(expected) | _variable_names(actual))
    point = {
        symbol: sympy.Rational(names.index(symbol.name) + 11, 7)
        for symbol in expected.free_symbols | actual.free_symbols
        if symbol.name in names
    }
    expected_value = _as_exact(expected).doit().subs(point)
    actual_value = _as_exact(actual).doit().subs(point)
    difference = expected_value - actual_value
    gap = abs(difference.evalf(20))
    finer_gap = abs(difference.evalf(40))
    if not (gap.is_Float and finer_gap.is_Float) or abs(gap - finer_gap) > finer_gap / 1000:
        return False  # The gap is zero, rounding error around zero, or no number.
    decimals = expected.atoms(sympy.Float) | actual.atoms(sympy.Float)
    tolerance = max(map(_relative_tolerance, decimals), default=0)
    magnitude = min(abs(expected_value.evalf()), abs(actual_value.evalf()))
    return bool(gap > tolerance * magnitude)


def _relative_tolerance(decimal: Any) -> float:
    """Returns just under one unit in the decimal's last digit, as a share of its value."""
    all_digits = Decimal(str(decimal)).as_tuple().digits
    digits = "".join(map(str, all_digits)).strip("0")
    if not digits:
        return 0.0
    significand = int(digits[:20].ljust(_MIN_SIGNIFICANT_DIGITS, "0"))
    return max(_FLOAT_NOISE, 0.99 / significand)


def _as_exact(formula: Any) -> Any:
    """Replaces each decimal in the formula by the fraction that it spells."""
    fractions = {decimal: sympy.Rational(str(decimal)) for decimal in formula.atoms(sympy.Float)}
    return formula.xreplace(fractions)
