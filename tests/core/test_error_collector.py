"""The errors of several checks are raised together, grouped by their cause."""

import pytest

from tinsmith.core.error_collector import ErrorCollector, check_each
from tinsmith.core.errors import NotFoundError, UserError, error_prefix


def even(number):
    if number % 2:
        raise UserError(f"line {number}: it is odd")
    return number


def test_a_single_error_is_raised_unchanged():
    errors = ErrorCollector()
    errors.raise_if_any()
    with errors.collect():
        raise NotFoundError("no such model")
    with pytest.raises(NotFoundError, match=r"^no such model$"):
        errors.raise_if_any()


def test_the_good_items_are_kept_and_one_cause_takes_one_line():
    errors = ErrorCollector()
    assert errors.map(range(2000), even) == list(range(0, 2000, 2))
    with pytest.raises(
        UserError,
        match=r"^line 1: it is odd \(likewise line 3; line 5; .* line 21; and 989 more\)$",
    ):
        errors.raise_if_any()


def test_nested_errors_make_one_list_and_each_has_its_location():
    def refuse(name):
        raise UserError(f"no {name}")

    errors = ErrorCollector()
    with errors.collect(), error_prefix("a.csv"):
        check_each(["prompt", "answer"], refuse)
    errors.map(["model", "model"], refuse)
    with pytest.raises(UserError) as raised:
        errors.raise_if_any()
    assert (
        str(raised.value)
        == "there are 3 problems:\n  - a.csv: no prompt\n  - a.csv: no answer\n  - no model"
    )


def test_causes_past_the_limit_are_counted():
    def refuse(number):
        raise UserError(f"line {number}: {number} is wrong")

    with pytest.raises(UserError, match=r"49 is wrong\n  - 950 more problems are not listed$"):
        check_each(range(1000), refuse)
