import pytest

from tinsmith.core.error_collector import ErrorCollector, check_each
from tinsmith.core.errors import NotFoundError, UserError, error_prefix


def even(number):
    if number % 2:
        raise UserError(f"line {number}: it is odd")
    return number


def test_a_lone_problem_is_raised_as_it_was_found():
    problems = ErrorCollector()
    problems.raise_if_any()
    with problems.collect():
        raise NotFoundError("no such model")
    with pytest.raises(NotFoundError, match=r"^no such model$"):
        problems.raise_if_any()


def test_the_good_items_are_kept_and_one_cause_takes_one_line():
    problems = ErrorCollector()
    assert problems.map(range(2000), even) == list(range(0, 2000, 2))
    with pytest.raises(
        UserError,
        match=r"^line 1: it is odd \(likewise line 3; line 5; .* line 21; and 989 more\)$",
    ):
        problems.raise_if_any()


def test_nested_problems_make_one_list_and_each_has_its_place():
    def refuse(name):
        raise UserError(f"no {name}")

    problems = ErrorCollector()
    with problems.collect(), error_prefix("a.csv"):
        check_each(["prompt", "answer"], refuse)
    problems.map(["model", "model"], refuse)
    with pytest.raises(UserError) as raised:
        problems.raise_if_any()
    assert (
        str(raised.value)
        == "there are 3 problems:\n  - a.csv: no prompt\n  - a.csv: no answer\n  - no model"
    )


def test_causes_past_the_limit_are_counted():
    def refuse(number):
        raise UserError(f"line {number}: {number} is wrong")

    with pytest.raises(UserError, match=r"49 is wrong\n  - 950 more problems are not listed$"):
        check_each(range(1000), refuse)
