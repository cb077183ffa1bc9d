"""An evaluation's generated problems are not those of training."""

import pytest

from tests.data.sample_rows import load_rows
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.data.held_out import check_held_out
from tinsmith.trainer.config.loading import as_table
from tinsmith.trainer.config.schema import Config


def config(trained, evaluated):
    train, held_out = (
        {"source": "reasoning-gym:countdown", "options": each} for each in (trained, evaluated)
    )
    return Config.parse({"model": "org/name", "data": {"train": train}, "eval": {"data": held_out}})


def check(trained, evaluated):
    parsed = config(trained, evaluated)
    problems = ErrorCollector()
    check_held_out(parsed.data.train, parsed.eval.data, problems)
    problems.raise_if_any()
    return parsed


def test_without_seeds_an_evaluation_has_other_problems():
    parsed = check({"size": 3}, {"size": 3})
    answers = {
        row.answer
        for source in (*parsed.data.train, *parsed.eval.data)
        for row in load_rows(source)
    }
    assert len(answers) == 6
    assert Config.parse(as_table(parsed)).eval.data == parsed.eval.data


def test_seeds_that_differ_but_share_problems_are_refused():
    with pytest.raises(
        UserError,
        match=r"eval\.data: 499 of the 500 problems of reasoning-gym:countdown are in data",
    ):
        check({}, {"seed": 1})


@pytest.mark.parametrize("evaluated", [{"seed": 500}, {"seed": 0}, {"seed": 1, "max_value": 9}])
def test_a_seed_that_is_given_is_kept(evaluated):
    assert check({}, evaluated).eval.data[0].options == evaluated
