"""Decides whether two mathematical answers are equal. It runs in a worker, since SymPy can take any time."""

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
    parts_of_compound,
    read_time,
    times_within,
    without_bare_unit,
)
from tinsmith.envs.parsing.numerals import SCALES

_SCALED = re.compile(
    rf"[\d}}$](?:\s|~|\\[ ,;]|\\(?:text|mathrm|mbox)\{{)*({SCALES})", re.IGNORECASE
)
_WORDS = re.compile(r"(?:\\text\{)?([a-zA-Z]+(?: [a-zA-Z]+)*)\}?")
_COUNTED = re.compile(r"(-?\$?[\d,.]+)(?: [a-z]{3,})+")
_CHOICE = re.compile(
    r"\\(?:text(?:bf)?|math(?:rm|bf))\{ *\(([A-E])\) *\} *((?!,|.*(?:\([A-E]\)|\bor\b)).*)"
)
_PERCENT = re.compile(r" *\\?%\Z")
_INEQUALITY = re.compile(r"[<>]|\\(?:[lg][et]|neq?)(?![a-z])")
_OR = re.compile(r",? *(?:\\text\{ *or *\}|\bor\b|\\lor\b|\\vee\b|\\cup\b)")
_AND = re.compile(r",? *(?:\\text\{ *and *\}|\band\b|\\land\b|\\wedge\b)|,")
_SET_BUILDER = re.compile(
    r"(?:\\left)?\\?\{ *[a-z] *(?:\\in *\\mathbb\{R\} *)?(?:\||:|\\mid)(.+?)(?:\\right)?\\?\}"
)
_LEAST_DIGITS = 4  # to which a decimal must be right, however small it is
_FLOAT_NOISE = 1e-12


def equals_any(
    answer: str, truths: Sequence[str], implied_bases: Collection[int], is_ratio: bool
) -> bool:
    """`implied_bases` are the number bases that the question names, and `is_ratio` says that it asks for a ratio."""
    return any(_equals(answer, truth, implied_bases, is_ratio) for truth in truths)


def _equals(answer: str, truth: str, implied_bases: Collection[int], is_ratio: bool) -> bool:
    if _SCALED.findall(answer.lower()) != _SCALED.findall(
        truth.lower()
    ):  # math-verify drops them as units
        return False
    answer, truth = _without_labels(as_latex(answer), as_latex(truth))
    said = _WORDS.fullmatch(answer)
    meant = _WORDS.fullmatch(truth)
    if (
        said and meant and (len(meant[1]) > 2 or meant[1].lower() == "no")
    ):  # as products, anagrams would be equal
        return said[1].lower() == meant[1].lower()
    time = None if is_ratio else read_time(truth)
    if time:
        given = read_time(f"{answer}:00" if answer.isdecimal() else answer)
        return given is not None and time.agrees_with(given)
    if have_different_units(answer, truth) or not (
        is_ratio or times_within(truth) <= times_within(answer)
    ):
        return False
    parts = parts_of_compound(truth)
    if parts:
        return parts == parts_of_compound(answer)
    if not has_variables(truth):
        answer = without_bare_unit(answer)
    answer, truth = (_as_one_formula(text) for text in (answer, truth))
    answer, truth = with_plain_symbols(answer, truth, implied_bases)
    answer, truth = with_last_variable_kept(with_numbers_kept(answer), with_numbers_kept(truth))
    answer, truth = with_products_marked(answer), with_products_marked(truth)
    percentages = [
        text for text in (answer, truth) if _PERCENT.search(text) and text.count("%") == 1
    ]
    if len(percentages) < 2 and _same_formula(answer, truth):
        return True
    return bool(percentages) and _same_formula(_PERCENT.sub("", answer), _PERCENT.sub("", truth))


def _without_labels(answer: str, truth: str) -> tuple[str, str]:
    """Reads a choice such as `\\textbf{(C) } 5` by its letter if the other text has one, and else by its value."""
    said = _CHOICE.fullmatch(answer)
    meant = _CHOICE.fullmatch(truth)
    if said and meant:
        return (
            (said[2], meant[2])
            if said[1] == meant[1] and said[2] and meant[2]
            else (said[1], meant[1])
        )

    def part(choice: re.Match[str], other: str) -> str:
        return (
            choice[1]
            if re.fullmatch(r"(?:\\text(?:bf)?\{)?[A-E]\}?", other)
            else choice[2] or choice[0]
        )

    return part(said, truth) if said else answer, part(meant, answer) if meant else truth


def _as_one_formula(text: str) -> str:
    """Takes the noun off "5 apples", and writes a:b:c, which the parser would read as a/b/c, as (b/a, c/a)."""
    counted = _COUNTED.fullmatch(text)
    if counted:
        return counted[1]
    first, *others = text.split(":")
    if len(others) < 2 or "," in text:
        return text
    return "(" + ", ".join(f"\\frac{{{term}}}{{{first}}}" for term in others) + ")"


def _same_formula(answer: str, truth: str) -> bool:
    known = _parse(truth)
    given = _parse(answer)
    if not (known and given):
        return False
    if _INEQUALITY.search(answer) or _INEQUALITY.search(truth):
        known_set = _solution_set(truth, known[0])
        given_set = _solution_set(answer, given[0])
        is_of_one_variable = len(_names(known[0]) | _names(given[0])) <= 1
        if known_set is not None and given_set is not None and is_of_one_variable:
            known = [known_set]
            given = [given_set]
    if math_verify.verify(known, given, timeout_seconds=None):
        return not _differ(known[0], given[0])
    # Binary floats make 6.02 * 10^23 differ from 602 * 10^21.
    formulas = (known[0], given[0])
    has_decimal = all(map(_is_scalar, formulas)) and any(
        formula.has(sympy.Float) for formula in formulas
    )
    return has_decimal and bool(
        math_verify.verify(_exact(known[0]), _exact(given[0]), timeout_seconds=None)
    )


def _parse(text: str) -> list[Any]:
    """Returns the formula, if there is one, and its text. Left to itself, math-verify would settle for a part."""
    boxes = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    parsed: list[Any] = math_verify.parse(
        f"\\boxed{{{text}}}", boxes, extraction_mode="first_match", parsing_timeout=None
    )
    return parsed


def _solution_set(text: str, parsed: Any) -> Any:
    """Returns the real numbers that an interval or solved inequalities describe, or else None.

    An inequality that is still to be solved gives None, since a reply could copy it from the question.
    """
    if not _INEQUALITY.search(text):
        members = (
            parsed.rhs if isinstance(parsed, sympy.Eq) else parsed
        )  # x \in [0, 1] is parsed as an equation
        return (
            members
            if isinstance(members, sympy.Interval | sympy.Union | sympy.Complement)
            else None
        )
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
            variables.update(*map(_names, bounds))
            conditions.append(sympy.Intersection(*map(_within, bounds)))
        common = sympy.Intersection(*conditions)
        is_list = (
            common.is_empty and "," in alternative and "and" not in alternative
        )  # as is "x < -1, x > 1"
        alternatives += conditions if is_list else [common]
    return sympy.Union(*alternatives) if len(variables) == 1 else None


def _is_bound(formula: Any) -> bool:
    """Says whether the formula compares a variable with a real number."""
    if not isinstance(formula, sympy.Rel):
        return False
    sides = (formula.args, formula.args[::-1])
    return any(one.is_Symbol and other.is_number and other.is_extended_real for one, other in sides)


def _within(bound: Any) -> Any:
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


def _names(formula: Any) -> set[str]:
    return (
        {symbol.name for symbol in formula.atoms(sympy.Symbol)}
        if isinstance(formula, sympy.Basic)
        else set()
    )


def _differ(known: Any, given: Any) -> bool:
    """Looks for a difference between formulas that math-verify finds equal, as it does any two tiny numbers."""
    if isinstance(known, sympy.Rel) and isinstance(given, sympy.Rel):
        return bool(known.lhs == given.lhs) and _differ(known.rhs, given.rhs)
    if isinstance(known, sympy.Eq) or isinstance(given, sympy.Eq):
        return _differ(
            *(each.rhs if isinstance(each, sympy.Eq) else each for each in (known, given))
        )
    if _is_scalar(known) and _is_scalar(given):
        return _values_differ(known, given)
    known_items = _items(known)
    given_items = _items(given)
    if len(known_items) != len(given_items):
        return False
    if isinstance(known, sympy.FiniteSet | sympy.Union) or isinstance(
        given, sympy.FiniteSet | sympy.Union
    ):
        return any(all(_differ(item, other) for other in given_items) for item in known_items)
    return any(map(_differ, known_items, given_items))


def _is_scalar(formula: Any) -> bool:
    return isinstance(formula, sympy.Expr) and not formula.is_Matrix


def _items(formula: Any) -> list[Any]:
    if isinstance(formula, sympy.MatrixBase):
        return list(formula)
    if isinstance(formula, sympy.Interval):
        return [formula.start, formula.end]
    return (
        list(formula.args)
        if isinstance(formula, sympy.Tuple | sympy.FiniteSet | sympy.Union)
        else []
    )


def _values_differ(known: Any, given: Any) -> bool:
    """Compares two expressions at one point. Only a decimal may be off, by less than one in its last digit."""
    if known == given or any(
        each.is_Symbol or each.has(sympy.UnevaluatedExpr) for each in (known, given)
    ):
        return False  # a word or a percentage, for which math-verify has rules of its own
    names = sorted(_names(known) | _names(given))
    symbols = known.free_symbols | given.free_symbols
    point = {
        symbol: sympy.Rational(names.index(symbol.name) + 11, 7)
        for symbol in symbols
        if symbol.name in names
    }
    first, second = (_exact(each).doit().subs(point) for each in (known, given))
    gap, finer_gap = (abs((first - second).evalf(digits)) for digits in (20, 40))
    if not (gap.is_Float and finer_gap.is_Float) or abs(gap - finer_gap) > finer_gap / 1000:
        return False  # it is zero, rounding error around zero, or no number
    decimals = known.atoms(sympy.Float) | given.atoms(sympy.Float)
    tolerance = max(map(_relative_tolerance, decimals), default=0)
    return bool(gap > tolerance * min(abs(first.evalf()), abs(second.evalf())))


def _relative_tolerance(decimal: Any) -> float:
    digits = "".join(map(str, Decimal(str(decimal)).as_tuple().digits)).strip("0")
    return max(_FLOAT_NOISE, 0.99 / int(digits[:20].ljust(_LEAST_DIGITS, "0"))) if digits else 0.0


def _exact(formula: Any) -> Any:
    return formula.xreplace(
        {decimal: sympy.Rational(str(decimal)) for decimal in formula.atoms(sympy.Float)}
    )
