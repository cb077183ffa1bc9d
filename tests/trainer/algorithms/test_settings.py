"""The `[algorithm]` and `[optimizer]` tables: their errors, dynamic sampling and schedules."""

import math

import pytest

from tests.trainer.algorithms.updating import episode, group
from tinsmith.core.errors import UserError
from tinsmith.core.training import AdamParams
from tinsmith.trainer.algorithms.settings import AlgorithmSettings
from tinsmith.trainer.config.optimizer import OptimizerSettings


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            {"advantage_estimator": "gpro"},
            "unknown advantage_estimator 'gpro'. Did you mean 'grpo'",
        ),
        ({"policy_loss_type": "ppo"}, 'The nearest is "regular"'),
        (
            {"policy_loss_type": "clip_cov"},
            "algorithm.policy_loss_type: 'clip_cov' is not offered. The nearest is",
        ),
        ({"policy_loss_type": "kl_cov"}, "use_kl_loss"),
        ({"policy_loss_type": "rollout_is"}, "off_policy_correction"),
        ({"policy_loss_type": "cross_entropy"}, 'method = "sft"'),
        ({"loss_reduction": "token_mean_legacy"}, 'The nearest is "token_mean"'),
        ({"dynamic_sampling": {"type": "replace"}}, 'The nearest is "filter"'),
        (
            {"gamma": 0.9},
            r'gamma has no effect unless advantage_estimator is "reinforce\+\+" or "gae"',
        ),
        ({"advantage_estimator": "reinforce++", "lambd": 0.9}, "lambd has no effect"),
        (
            {"advantage_estimator": "rloo", "grpo_norm_by_std": False},
            "grpo_norm_by_std has no effect",
        ),
        (
            {"advantage_estimator": "gae", "advantage_batch_normalize": True},
            "advantage_batch_normalize has no effect",
        ),
        (
            {"advantage_estimator": "none", "use_kl_in_reward": True},
            "use_kl_in_reward has no effect",
        ),
        ({"advantage_estimator": "mine:f", "value_clip": 1.0}, "value_clip has no effect"),
        ({"policy_loss_type": "cispo", "eps_clip_high": 0.3}, "eps_clip_high has no effect"),
        (
            {"clip_ratio_c": 5.0},
            'clip_ratio_c has no effect unless policy_loss_type is "dual_clip"',
        ),
        ({"sapo": {"tau_pos": 2.0}}, "sapo has no effect"),
        ({"kl_loss_coef": 0.1}, "kl_loss_coef has no effect"),
        ({"entropy_loss_coef": 0.1}, "entropy_loss_coef has no effect"),
        ({"max_seq_len": 9}, "max_seq_len has no effect"),
        ({"overlong_buffer_penalty_factor": 2.0}, "overlong_buffer_penalty_factor has no effect"),
        ({"dynamic_sampling": {"max_sample_batches": 3}}, "max_sample_batches has no effect"),
        (
            {"off_policy_correction": {"token_tis_ratio_clip_high": 3.0}},
            "token_tis_ratio_clip_high has no effect",
        ),
        ({"off_policy_correction": {"geo_mask_low": 0.9}}, "geo_mask_low has no effect"),
        (
            {"off_policy_correction": {"token_mask_is_threshold_high": 0.2}},
            "must have 1 between them",
        ),
        ({"use_kl_loss": True, "use_kl_in_reward": True}, "choose one"),
        ({"update_epochs_per_batch": 0}, "update_epochs_per_batch: should be greater than 0"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(table, message):
    with pytest.raises(UserError, match=message):
        AlgorithmSettings.parse(table, "algorithm")


def test_a_resolved_table_reads_back():
    settings = AlgorithmSettings.parse(
        {"advantage_estimator": "gae", "policy_loss_type": "mine:f", "use_kl_loss": True}
    )
    assert AlgorithmSettings.parse(settings.model_dump(mode="json")) == settings
    assert (settings.needs_critic, settings.needs_reference, settings.needs_teacher) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("trajectories", "kept"),
    [
        ([episode(1), episode(0)], True),
        ([episode(0.3), episode([0.1, 0.2])], False),
        ([episode(1, 10), episode(1)], False),
        ([episode(1, stop="length"), episode(1)], True),
        ([episode(1)], False),
        ([], False),
    ],
)
def test_dynamic_sampling_keeps_a_group_whose_rewards_differ(trajectories, kept):
    table = {
        "dynamic_sampling": {"type": "filter"},
        "zero_reward_on_non_stop": True,
        "overlong_buffer_len": 4,
    }
    assert AlgorithmSettings.parse(table).keeps_group(group(*trajectories)) == kept
    assert AlgorithmSettings().keeps_group(group(*trajectories))


@pytest.mark.parametrize(
    ("table", "rates"),
    [
        ({}, [8] * 4),
        ({"num_warmup_steps": 4}, [2, 4, 6, 8, 8]),
        ({"schedule": "linear"}, [8, 6, 4, 2]),
        ({"schedule": "linear", "num_warmup_steps": 2, "min_learning_rate": 2}, [4, 8, 8, 6, 4]),
        ({"schedule": "cosine"}, [8, 6, 2]),
        (
            {"schedule": "cosine", "min_learning_rate": 4},
            [8, 6 + math.sqrt(2), 6, 6 - math.sqrt(2)],
        ),
        ({"schedule": "cosine", "num_warmup_steps": 8}, [1, 2]),
    ],
)
def test_the_learning_rate_at_each_step(table, rates):
    settings = OptimizerSettings.parse({"learning_rate": 8} | table)
    assert [
        settings.adam(step, len(rates)).learning_rate for step in range(len(rates))
    ] == pytest.approx(rates)
    assert settings.depends_on_steps == ("schedule" in table)


def test_each_key_reaches_adam():
    table = {
        "learning_rate": 0.1,
        "betas": [0.5, 0.6],
        "eps": 0.2,
        "weight_decay": 0.3,
        "max_grad_norm": 4,
    }
    assert OptimizerSettings.parse(table).adam(0, 1) == AdamParams(0.1, 0.5, 0.6, 0.2, 0.3, 4)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"min_learning_rate": 1e-6}, "min_learning_rate has no effect"),
        ({"schedule": "cosine", "min_learning_rate": 1}, "is above learning_rate"),
        ({"betas": [0.9]}, "optimizer.betas: List should have at least 2 items"),
        ({"betas": [0.9, 1]}, "optimizer.betas.1: should be less than 1"),
    ],
)
def test_an_optimizer_that_cannot_be_is_refused(table, message):
    with pytest.raises(UserError, match=message):
        OptimizerSettings.parse(table, "optimizer")
