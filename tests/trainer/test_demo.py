import numpy as np
import pytest

from tinsmith import Row
from tinsmith.trainer import demo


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
