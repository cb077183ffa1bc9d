"""The demo's task and reward."""

import numpy as np
import pytest

from tinsmith import Row
from tinsmith.system import plugins
from tinsmith.trainer import demo
from tinsmith.trainer.config.loading import load_config


@pytest.mark.parametrize(
    ("reply", "reward"), [(" Oslo\n", 1), ("to Oslo.", 0.5), ("Lima", 0), ("", 0)]
)
def test_only_the_bare_answer_gets_full_marks(reply, reward):
    assert demo.reward(reply, Row([], {"reward_spec": {"ground_truth": "Oslo"}})) == reward


def test_training_never_sees_a_held_out_question():
    seen, held_out = (
        demo.make_rows(2000, np.random.default_rng(0), held_out=each) for each in (False, True)
    )
    assert all(row["answer"] in row["question"] for row in seen + held_out)
    assert all(
        word.endswith("day")
        for word in {row["answer"] for row in seen} & {row["answer"] for row in held_out}
    )


@pytest.mark.parametrize("module", ["demo", "parcels"])
def test_each_name_that_stored_configs_have_for_the_reward_loads(module):
    table = {"model": "m", "environment": {"reward": f"tinsmith.trainer.{module}:reward"}}
    assert plugins.load(load_config(table, {}).environment.reward, "reward") is demo.reward
