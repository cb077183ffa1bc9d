import numpy as np
import pytest

from tinsmith.core.sampling import Sample
from tinsmith.trainer import parcels
from tinsmith.trainer.grpo import Problem, group_advantages, to_datum


def test_advantages_are_standard_deviations_from_the_groups_mean():
    assert group_advantages([1, 2, 3]) == pytest.approx([-1, 0, 1], abs=1e-5)


@pytest.mark.parametrize("rewards", [[0.1] * 3, [0.35] * 8, [5]])
def test_equal_rewards_give_exactly_zero(rewards):
    assert group_advantages(rewards).tolist() == [0] * len(rewards)


def test_only_sampled_tokens_get_the_advantage():
    datum = to_datum(np.array([1, 2, 3]), Sample(np.array([8, 9]), np.array([-0.5, -0.25]), "stop", np.zeros(2)), 2.0)
    assert datum.tokens.tolist() == [1, 2, 3, 8]
    assert {name: array.tolist() for name, array in datum.inputs.items()} == {
        "target_tokens": [2, 3, 8, 9],
        "logprobs": [0, 0, -0.5, -0.25],
        "advantages": [0, 0, 2, 2],
    }


@pytest.mark.parametrize(("reply", "reward"), [(" Oslo\n", 1), ("to Oslo.", 0.5), ("Lima", 0), ("", 0)])
def test_only_the_bare_answer_is_correct(reply, reward):
    problem = Problem("", "Oslo")
    assert (parcels.reward(problem, reply), parcels.is_correct(problem, reply)) == (reward, reward == 1)


def test_training_never_sees_a_held_out_question():
    seen, held_out = (parcels.make_problems(2000, np.random.default_rng(0), held_out=each) for each in (False, True))
    assert all(problem.answer in problem.question for problem in seen + held_out)
    assert all(word.endswith("day") for word in {each.answer for each in seen} & {each.answer for each in held_out})
