import pytest

from tinsmith.core.errors import NotFoundError, UserError, prefixed
from tinsmith.core.problems import Problems, check_each


def even(number):
    if number % 2:
        raise UserError(f"line {number}: it is odd")
    return number


def test_a_lone_problem_is_raised_as_it_was_found():
    problems = Problems()
    problems.raise_any()
    with problems.caught():
        raise NotFoundError("no such model")
    with pytest.raises(NotFoundError, match=r"^no such model$"):
        problems.raise_any()


def test_the_good_items_are_kept_and_one_cause_takes_one_line():
    problems = Problems()
    assert problems.each(range(2000), even) == list(range(0, 2000, 2))
    with pytest.raises(
        UserError,
        match=r"^line 1: it is odd \(likewise line 3; line 5; .* line 21; and 989 more\)$",
    ):
        problems.raise_any()


def test_nested_problems_make_one_list_and_each_has_its_place():
    def refuse(name):
        raise UserError(f"no {name}")

    problems = Problems()
    with problems.caught(), prefixed("a.csv"):
        check_each(["prompt", "answer"], refuse)
    problems.each(["model", "model"], refuse)
    with pytest.raises(UserError) as raised:
        problems.raise_any()
    assert (
        str(raised.value)
        == "there are 3 problems:\n  - a.csv: no prompt\n  - a.csv: no answer\n  - no model"
    )


def test_causes_past_the_limit_are_counted():
    def refuse(number):
        raise UserError(f"line {number}: {number} is wrong")

    with pytest.raises(UserError, match=r"49 is wrong\n  - 950 more problems are not listed$"):
        check_each(range(1000), refuse)
