"""Rewards, advantages and their weights, against calculations by hand."""

import asyncio
import math

import numpy as np
import pytest

from tests.trainer.algorithms.updating import episode
from tinsmith.core.errors import UserError
from tinsmith.trainer.algorithms import advantages, estimators, model_calls
from tinsmith.trainer.algorithms.corrections import CorrectionSettings
from tinsmith.trainer.algorithms.objective import reduction_weights
from tinsmith.trainer.algorithms.settings import AlgorithmSettings

GROUP_ESTIMATORS = [
    {},
    {"grpo_norm_by_std": False},
    {"advantage_estimator": "rloo"},
    {"advantage_estimator": "maxrl"},
]


def estimate(table, *groups, values=None):
    """Returns a list of token advantages for each trajectory, and the returns."""
    settings = AlgorithmSettings.parse(table)
    flat = [each for group in groups for each in group]
    rewards = {each: advantages.token_rewards(settings, each, 10) for each in flat}
    result, returns = asyncio.run(advantages.estimate(settings, groups, rewards, values))
    return [result[each].tolist() for each in flat], returns


def advantages_of(table, *reward_groups):
    """Returns the advantage of a one-token trajectory for each of these rewards."""
    groups = []
    for rewards in reward_groups:
        groups.append([episode(reward, 1) for reward in rewards])
    token_advantages, _ = estimate(table, *groups)
    return [advantage for (advantage,) in token_advantages]


@pytest.mark.parametrize(
    ("table", "rewards", "expected"),
    [
        ({}, [1, 0, 0, 0], [1.5, -0.5, -0.5, -0.5]),
        ({"grpo_norm_by_std": False}, [1, 0, 0, 0], [0.75, -0.25, -0.25, -0.25]),
        ({"advantage_estimator": "rloo"}, [1, 2, 6], [1 - 4, 2 - 3.5, 6 - 1.5]),
        ({"advantage_estimator": "rloo"}, [0.35] * 7 + [0], [0.05] * 7 + [-0.35]),
        ({"advantage_estimator": "maxrl"}, [1, 0, 0, 0], [3, -1, -1, -1]),
        ({"advantage_estimator": "maxrl"}, [1, -1], [1, -1]),
        ({"advantage_estimator": "maxrl"}, [-1, -3], [0.5, -0.5]),
        (
            {"advantage_estimator": "rloo", "advantage_batch_normalize": True},
            [10, 20, 30],
            [-1, 0, 1],
        ),
        ({"advantage_estimator": "none"}, [1, 0], [0, 0]),
    ],
)
def test_the_estimators_of_a_group(table, rewards, expected):
    assert advantages_of(table, rewards) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("table", GROUP_ESTIMATORS)
def test_uneven_groups_in_any_order_are_each_their_own_baseline(table):
    result = advantages_of(table, [1, 0, 0, 0], [5, 5, 5], [0, 2, 4, 6], [7])
    assert result == [
        *advantages_of(table, [1, 0, 0, 0]),
        0,
        0,
        0,
        *advantages_of(table, [0, 2, 4, 6]),
        0,
    ]
    assert advantages_of(table, [7], [6, 4, 2, 0], [5, 5, 5], [0, 0, 0, 1]) == result[::-1]


@pytest.mark.parametrize("table", [*GROUP_ESTIMATORS, {"advantage_estimator": "reinforce++"}])
@pytest.mark.parametrize("rewards", [[0.1] * 3, [0.35] * 8, [0.3, [0.1, 0.2]], [0, 0], [5]])
def test_equal_rewards_give_exactly_zero(table, rewards):
    group = [episode(each, 1) for each in rewards]
    if table.get("advantage_estimator") == "reinforce++":
        # Its returns fall after each turn's reward, so the rewards are put in a single turn.
        group = [episode(each.reward, 1) for each in group]
    assert not np.concatenate(estimate(table, group)[0]).any()


def test_every_token_of_every_turn_gets_its_trajectorys_advantage():
    group = [episode([0.5, 0, 1.5], [2, 5, 3]), episode(0, 1)]
    assert estimate({"grpo_norm_by_std": False}, group)[0] == [[1] * 10, [-1]]


def test_reinforce_discounts_each_turns_reward_and_whitens_over_the_batch():
    """The returns are 1, 2 and 2, then 3: their mean is 2 and their variance 2/3."""
    table = {"advantage_estimator": "reinforce++", "gamma": 0.5}
    result, _ = estimate(table, [episode([1, 2], [2, 1])], [episode(3, 1)])
    assert np.concatenate(result) == pytest.approx(np.array([-1, 0, 0, 1]) * math.sqrt(1.5))


def test_gae_bootstraps_from_the_next_sampled_token():
    """The errors are 0 + 1 - 1, 1 + 2 - 2 and 2 - 4, so the advantages are 1/8, 1/2 and -2 before
    whitening.
    """
    trajectory = episode([1, 2], [2, 1])
    raw = np.array([0.125, 0.5, -2])
    table = {"advantage_estimator": "gae", "gamma": 0.5, "lambd": 0.5}
    (result,), returns = estimate(table, [trajectory], values={trajectory: np.array([1.0, 2, 4])})
    assert returns[trajectory].tolist() == [1.125, 2.5, 2]
    assert result == pytest.approx((raw - raw.mean()) / raw.std(ddof=1))


@pytest.mark.parametrize(
    "trajectory", [episode(1, 2), episode([0, 1], 1), episode([0, 1], 1, rewrites=True)]
)
def test_gae_never_sees_the_value_of_a_token_that_was_not_sampled(trajectory):
    """The critic says 100 wherever the next token is a prompt's or an observation's."""
    values = model_calls.select_sampled(
        trajectory, (100.0 * ~each.sampled[1:] for each in trajectory.segments)
    )
    rewards = advantages.token_rewards(AlgorithmSettings(), trajectory, 10)
    assert estimators.gae(rewards, values, 1.0, 0.95).tolist() == [0.95, 1]


@pytest.mark.parametrize(
    ("table", "trajectory", "expected"),
    [
        ({"overlong_buffer_len": 4}, episode(1, 6), 1),
        ({"overlong_buffer_len": 4}, episode(1, 7), 0.75),
        (
            {"overlong_buffer_len": 4, "overlong_buffer_penalty_factor": 2.0},
            episode([0, 1], [8, 7]),
            0,
        ),
        ({"zero_reward_on_non_stop": True}, episode(1, 10), 1),
        ({"zero_reward_on_non_stop": True}, episode([1, 1], 10, stop="length"), 0),
        (
            {"zero_reward_on_non_stop": True, "overlong_buffer_len": 4},
            episode(1, 10, stop="length"),
            -1,
        ),
    ],
)
def test_the_price_of_length_when_a_turn_may_have_ten_tokens(table, trajectory, expected):
    assert (
        advantages.token_rewards(AlgorithmSettings.parse(table), trajectory, 10).sum() == expected
    )


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({}, (50 + 270 + 100) / 1100),
        ({"apply_overlong_filtering": True}, 0.32),
        ({"loss_reduction": "sequence_mean"}, (0.5 + 0.3 + 1) / 3),
        ({"loss_reduction": "prompt_mean"}, (0.32 + 1) / 2),
        ({"loss_reduction": "seq_mean_token_sum_norm"}, 420 / 1000 / 3),
        ({"loss_reduction": "seq_mean_token_sum_norm", "max_seq_len": 2000}, 420 / 2000 / 3),
    ],
)
def test_the_reductions_of_100_tokens_at_a_half_900_at_three_tenths_and_100_cut_short_at_one(
    table, expected
):
    first = episode(0.5, 100)
    second = episode(0.3, 900)
    cut = episode(1, 100, stop="length")
    weights = reduction_weights(AlgorithmSettings.parse(table), [[first, second], [cut]], 1000)
    assert sum(
        weight * len(each) * each.reward for each, weight in weights.items()
    ) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"tis_ratio_type": "token"}, [2, 0.5, 2]),
        ({"tis_ratio_type": "token", "token_tis_ratio_clip_high": 3.0}, [3, 0.5, 3]),
        ({"tis_ratio_type": "sequence"}, [5] * 3),
        ({"tis_ratio_type": "sequence", "sequence_tis_ratio_clip_high": 9.0}, [8] * 3),
        ({"sequence_mask_metric": "geometric", "geo_mask_high": 1.9}, [0] * 3),
        ({"sequence_mask_metric": "geometric", "geo_mask_high": 2.1}, [1] * 3),
        ({"sequence_mask_metric": "product", "product_mask_high": 7.9}, [0] * 3),
        ({"sequence_mask_metric": "product", "product_mask_high": 8.1}, [1] * 3),
        ({"outlier_token_is_threshold_low": 0.6}, [0] * 3),
        ({"outlier_token_is_threshold_high": 3.0}, [0] * 3),
        ({"outlier_token_is_threshold_low": 0.4, "outlier_token_is_threshold_high": 5.0}, [1] * 3),
        ({"token_mask_is_threshold_high": 3.0}, [0, 1, 0]),
        ({"token_mask_is_threshold_low": 0.6, "tis_ratio_type": "token"}, [2, 0, 2]),
    ],
)
def test_the_corrections_of_ratios_whose_product_is_8_and_geometric_mean_2(table, expected):
    correction = CorrectionSettings.parse(table)
    log_ratio = np.log([4, 0.5, 4])
    assert correction.is_on
    assert correction.weights(log_ratio) * correction.mask(log_ratio) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("table", "log_ratio", "expected"),
    [
        ({"tis_ratio_type": "sequence"}, [0, 0, -3, 0], [1, 1, 0, 1]),
        ({"tis_ratio_type": "sequence"}, np.log([1.5, 9, 1.2]), [1.8, 0, 1.8]),
        ({"sequence_mask_metric": "product"}, [0, 0, -3, 0], [1, 1, 0, 1]),
        (
            {"sequence_mask_metric": "product"},
            np.log([1.9, 1.9, 0.3]),
            [0, 0, 0],
        ),  # all three would give 1.08
        ({"sequence_mask_metric": "geometric"}, [0, 0, -3, 0], [1, 1, 0, 1]),
        (
            {"sequence_mask_metric": "geometric"},
            [0.015, 3],
            [0, 0],
        ),  # the mean is over one token, not two
        ({"sequence_mask_metric": "geometric", "tis_ratio_type": "sequence"}, [3, -3], [0, 0]),
        ({"outlier_token_is_threshold_low": 0.1}, [0, 0, -3, 0], [0, 0, 0, 0]),
    ],
)
def test_a_sequences_ratio_leaves_out_its_masked_tokens(table, log_ratio, expected):
    token_mask = {"token_mask_is_threshold_low": 0.5, "token_mask_is_threshold_high": 2}
    correction = CorrectionSettings.parse(table | token_mask)
    log_ratio = np.array(log_ratio, float)
    assert correction.weights(log_ratio) * correction.mask(log_ratio) == pytest.approx(expected)


def test_a_users_estimator_sees_the_penalties_and_may_give_numbers_or_arrays():
    async def by_turn(group):
        return [np.repeat([turn.reward for turn in group[0].turns], [8, 1]), group[1].reward]

    group = [episode([1, 2], [8, 1]), episode(3, 2)]
    assert estimate({"advantage_estimator": by_turn, "overlong_buffer_len": 4}, group)[0] == [
        [0.5] * 8 + [2],
        [3, 3],
    ]


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (lambda group: None, "must return a number or an array for each trajectory, not None"),
        (lambda group: [1, "high"], "must return a number or an array"),
        (lambda group: [1], "returned 1 advantages for 2 trajectories"),
        (lambda group: [1, [1]], r"the shape \[1\] for 3 sampled tokens"),
        (lambda group: [1, math.nan], "not a finite number"),
        (lambda group: [1, None], "not a finite number"),
        (lambda group: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_what_a_users_estimator_returns_is_checked(estimator, message):
    with pytest.raises(UserError, match=message):
        estimate({"advantage_estimator": estimator}, [episode(0), episode(1)])
