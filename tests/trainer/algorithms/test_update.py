"""Whole updates on a tiny model, against the textbook's loss under PEFT's autograd."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from tests import reference, tiny
from tests.backends.torch import torch_helpers
from tests.trainer.algorithms.updating import episode, group, take_step
from tinsmith.core.errors import UserError
from tinsmith.core.training import AdamParams, LossSpec
from tinsmith.core.weights import Weights
from tinsmith.rollout.trajectory import Trajectory

# Rewards of 1, 0 and 0.5, then a pair that teaches nothing. The second trajectory is two segments.
FIRST = [
    episode([0, 1], [2, 3], seed=1),
    episode([0, 0], [4, 2], seed=2, rewrites=True),
    episode(0.5, 4, seed=3),
]
SECOND = [episode(1, 2, seed=4), episode(1, 3, seed=5)]
GROUPS = [group(*FIRST), group(), group(*SECOND)]
ALL = FIRST + SECOND
LENGTHS = [5, 6, 4, 2, 3]
ADVANTAGES = torch.tensor([1.0, -1, 0, 0, 0]).repeat_interleave(torch.tensor(LENGTHS))
SAMPLER = torch.tensor(np.concatenate([each.logprobs for each in ALL]))


@pytest.fixture(scope="module")
def model():
    return torch_helpers.base()


@pytest.fixture(scope="module")
def weights(model):
    return torch_helpers.random_weights(model)


def peft_model(weights):
    return reference.with_adapter(tiny.model(), weights)


def outputs(oracle, trajectories=ALL):
    """Returns each sampled token's log-probability, and the entropy at that position."""
    logprobs = []
    entropies = []
    for turn in (turn for each in trajectories for turn in each.turns):
        rows = reference.distribution(oracle, [*turn.context, *turn.tokens[:-1]])[
            len(turn.context) - 1 :
        ]
        logprobs.append(rows[range(len(rows)), turn.tokens])
        entropies.append(torch.distributions.Categorical(logits=rows).entropy())
    return torch.cat(logprobs), torch.cat(entropies)


def assert_gradient(gradient, oracle, loss):
    parameters = reference.lora_parameters(oracle)
    expected = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    torch_helpers.assert_same_tensors(
        gradient, {n: each.numpy() for n, each in zip(parameters, expected, strict=True)}, 1e-4
    )


def per_trajectory(tensor, reduce):
    return torch.cat([reduce(part).expand(len(part)) for part in tensor.split(LENGTHS)])


def clipped(ratio, advantages=ADVANTAGES, low=0.8, high=1.2):
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def summarise_calls(training_client):
    return [(len(data), loss.name, backward) for data, loss, backward in training_client.calls]


# These sizes hold one sequence, about two, and all of them.
@pytest.mark.parametrize("micro_batch_tokens", [1, 20, 1000])
@pytest.mark.parametrize(
    ("table", "each_token"),
    [
        ({}, [1 / 20, 1 / 20]),
        ({"loss_reduction": "sequence_mean"}, [1 / (5 * 5), 1 / (5 * 6)]),
        ({"loss_reduction": "prompt_mean"}, [1 / (2 * 15)] * 2),
        ({"loss_reduction": "seq_mean_token_sum_norm"}, [1 / (5 * 10)] * 2),
    ],
)
def test_the_gradient_is_the_reductions_at_any_micro_batch(
    model, weights, table, each_token, micro_batch_tokens
):
    step = take_step(model, weights, GROUPS, table, micro_batch_tokens=micro_batch_tokens)
    expected = peft_model(weights)
    logprobs = outputs(expected, FIRST[:2])[0]
    assert_gradient(
        step.policy.gradients[0],
        expected,
        -each_token[0] * logprobs[:5].sum() + each_token[1] * logprobs[5:].sum(),
    )


def test_on_policy_one_plain_call_runs_only_what_has_an_advantage(model, weights):
    step = take_step(model, weights, GROUPS)
    assert summarise_calls(step.policy) == [(3, "cross_entropy", True)]
    assert step.policy.prepared == [LossSpec("cross_entropy")]
    gaps = (outputs(peft_model(weights))[0] - SAMPLER)[:11].abs().detach()
    norm = math.sqrt(sum((each**2).sum() for each in step.policy.gradients[0].values()))
    expected = {
        "loss/policy": 1 / 20,
        "clip_fraction": 0,
        "grad_norm": norm,
        "entropy": -SAMPLER.mean().item(),
    }
    expected |= {
        "gap/mean": gaps.mean().item(),
        "gap/max": gaps.max().item(),
        "advantage/abs": 11 / 20,
    }
    assert step.metrics.keys() == {*expected, "time/score", "time/train"}
    assert {name: step.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def doubled(ops, logprobs, inputs, config):
    return -2 * ops.exp(logprobs - inputs["logprobs"]) * inputs["advantages"]


@pytest.mark.parametrize(
    "table",
    [
        {"policy_loss_type": "gspo", "eps_clip_low": 3e-4, "eps_clip_high": 4e-4},
        {"use_entropy_loss": True},
        {"policy_loss_type": doubled},
        {"update_epochs_per_batch": 2},
    ],
)
def test_on_policy_the_samplers_rounding_changes_no_bit(model, weights, table):
    def rounded(each):
        return Trajectory(
            [dataclasses.replace(turn, logprobs=turn.logprobs + 0.3) for turn in each.turns]
        )

    steps = [
        take_step(model, weights, [group(*each)], table) for each in (FIRST, map(rounded, FIRST))
    ]
    assert steps[0].metrics["grad_norm"] > 0
    torch_helpers.assert_same_tensors(
        steps[0].policy.gradients[-1], steps[1].policy.gradients[-1], 0
    )


def gspo(logprobs, ratio):
    return clipped(
        per_trajectory(ratio.log(), torch.mean).exp().detach()
        * (logprobs - logprobs.detach()).exp(),
        low=0.5,
        high=1.5,
    )


@pytest.mark.parametrize(
    ("table", "textbook"),
    [
        (
            {"eps_clip_low": 0.1, "eps_clip_high": 0.28},
            lambda logprobs, ratio: clipped(ratio, low=0.9, high=1.28),
        ),
        ({"policy_loss_type": "importance_sampling"}, lambda logprobs, ratio: -ratio * ADVANTAGES),
        (
            {"policy_loss_type": "dual_clip", "clip_ratio_c": 1.1},
            lambda logprobs, ratio: clipped(ratio).where(
                ADVANTAGES > 0, clipped(ratio).clamp(max=1.1) * -ADVANTAGES
            ),
        ),
        ({"policy_loss_type": "gspo", "eps_clip_low": 0.5, "eps_clip_high": 0.5}, gspo),
        (
            {
                "policy_loss_type": "cispo",
                "cispo": {"cispo_eps_clip_low": 0.3, "cispo_eps_clip_high": 0.5},
            },
            lambda logprobs, ratio: -ratio.detach().clamp(0.7, 1.5) * logprobs * ADVANTAGES,
        ),
        (
            {"policy_loss_type": "sapo", "sapo": {"tau_pos": 2.0, "tau_neg": 4.0}},
            lambda logprobs, ratio: (
                torch.sigmoid(4 * (ratio - 1)) * (ADVANTAGES < 0)
                - 2 * torch.sigmoid(2 * (ratio - 1)) * (ADVANTAGES > 0)
            ),
        ),
        (
            {"policy_loss_type": "dppo", "dppo": {"delta_low": 0.001, "delta_high": 0.001}},
            lambda logprobs, ratio: (
                -ratio * ADVANTAGES * ((logprobs.exp() - SAMPLER.exp()) * ADVANTAGES <= 0.001)
            ),
        ),
        (
            {"policy_loss_type": "tests.trainer.algorithms.test_update:doubled"},
            lambda logprobs, ratio: -2 * ratio * ADVANTAGES,
        ),
    ],
)
def test_off_policy_each_loss_takes_its_ratio_to_the_sampler(model, weights, table, textbook):
    step = take_step(model, weights, GROUPS, table, on_policy=False)
    expected = peft_model(weights)
    logprobs = outputs(expected)[0]
    loss = textbook(logprobs, (logprobs - SAMPLER).exp()).mean()
    assert step.metrics["loss/policy"] == pytest.approx(loss.item(), abs=1e-5)
    assert_gradient(step.policy.gradients[0], expected, loss)


def test_the_clipped_share_is_of_all_tokens_and_the_request_is_plain_ppo(model, weights):
    step = take_step(model, weights, GROUPS, on_policy=False)
    ratio = (outputs(peft_model(weights))[0] - SAMPLER).exp()
    count = (ratio[:5] > 1.2).sum().item() + (ratio[5:11] < 0.8).sum().item()
    assert 0 < count < 11
    assert step.metrics["clip_fraction"] == count / 20
    ((data, loss, _),) = step.policy.calls
    assert loss == LossSpec("ppo", {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2})
    assert data[0].inputs.keys() == {"target_tokens", "logprobs", "advantages"}


def test_a_second_epoch_takes_its_ratio_to_the_weights_before_the_first(model, weights):
    adam = AdamParams(1e-3, eps=1e-8)
    between = peft_model(take_step(model, weights, GROUPS, adam=adam).policy.weights)
    step = take_step(model, weights, GROUPS, {"update_epochs_per_batch": 2}, adam=adam)
    assert summarise_calls(step.policy) == [
        (3, "cross_entropy", False),
        (3, "cross_entropy", True),
        (3, "ppo", True),
    ]
    assert step.metrics["clip_fraction"] > 0
    ratio = (outputs(between)[0] - outputs(peft_model(weights))[0].detach()).exp()
    assert_gradient(step.policy.gradients[1], between, clipped(ratio).mean())


def test_each_epoch_uses_every_group_once_and_each_minibatch_is_its_own_mean(model, weights):
    groups = [group(episode(1, n, seed=n), episode(-1, n, seed=10 + n)) for n in range(1, 6)]
    table = {"policy_mini_batch_size": 2, "update_epochs_per_batch": 2, "grpo_norm_by_std": False}
    step = take_step(model, weights, groups, table, on_policy=False)
    minibatches = [[len(datum.tokens) - 2 for datum in data[::2]] for data, *_ in step.policy.calls]
    assert list(map(len, minibatches)) == [2, 2, 1] * 2
    assert (
        sorted(np.concatenate(minibatches[:3]))
        == sorted(np.concatenate(minibatches[3:]))
        == [1, 2, 3, 4, 5]
    )
    assert minibatches[:3] != minibatches[3:]
    for data, *_ in step.policy.calls:
        assert sum(np.abs(datum.inputs["advantages"]).sum() for datum in data) == pytest.approx(1)


@pytest.mark.parametrize(
    ("correction", "scale"),
    [
        ({"tis_ratio_type": "token"}, lambda ratio: ratio.clamp(max=2)),
        (
            {"tis_ratio_type": "sequence"},
            lambda ratio: per_trajectory(ratio, torch.prod).clamp(max=5),
        ),
        ({"token_mask_is_threshold_low": 0.7}, lambda ratio: ratio >= 0.7),
    ],
)
def test_a_correction_scales_the_gradient_and_leaves_the_divisor(model, weights, correction, scale):
    step = take_step(model, weights, GROUPS, {"off_policy_correction": correction}, on_policy=False)
    expected = peft_model(weights)
    logprobs = outputs(expected)[0]
    scales = scale((logprobs.detach() - SAMPLER).exp())
    assert_gradient(
        step.policy.gradients[0], expected, (-scales.float() * ADVANTAGES * logprobs).mean()
    )
    assert step.metrics["correction/masked"] == pytest.approx((scales[:11] == 0).sum().item() / 11)


@pytest.mark.parametrize("loss_type", ["regular", doubled])
def test_the_kl_and_entropy_terms_reach_tokens_with_no_advantage(model, weights, loss_type):
    table = {
        "use_kl_loss": True,
        "kl_loss_coef": 0.5,
        "use_entropy_loss": True,
        "entropy_loss_coef": 0.3,
    }
    step = take_step(model, weights, GROUPS, table | {"policy_loss_type": loss_type})
    expected = peft_model(weights)
    logprobs, entropy = outputs(expected)
    base = outputs(tiny.model())[0].detach()
    k3 = (base - logprobs).exp() - (base - logprobs) - 1
    factor = 1 if loss_type == "regular" else 2
    assert_gradient(
        step.policy.gradients[0],
        expected,
        (-factor * ADVANTAGES * logprobs + 0.5 * k3 - 0.3 * entropy).mean(),
    )
    assert step.metrics["entropy"] == pytest.approx(entropy.mean().item(), abs=1e-5)
    assert step.metrics["loss/policy"] == pytest.approx(factor / 20, abs=1e-5)


def test_kl_in_the_reward_is_charged_before_the_group_is_compared(model, weights):
    table = {
        "use_kl_in_reward": True,
        "kl_loss_coef": 0.1,
        "kl_estimator_type": "k1",
        "grpo_norm_by_std": False,
    }
    step = take_step(model, weights, [group(*SECOND)], table)
    k1 = SAMPLER[15:] - outputs(tiny.model(), SECOND)[0].detach()
    lead = -0.1 * (k1[:2].sum() - k1[2:].sum()) / 2
    expected = peft_model(weights)
    logprobs = outputs(expected, SECOND)[0]
    assert_gradient(
        step.policy.gradients[0], expected, -lead * (logprobs[:2].sum() - logprobs[2:].sum()) / 5
    )
    assert step.metrics["kl/reference"] == pytest.approx(k1.mean().item(), abs=1e-5)


@pytest.mark.parametrize(("estimator", "share"), [("none", 0), ("grpo", 1)])
def test_a_teacher_adds_its_lead_over_the_student_to_each_token(model, weights, estimator, share):
    teacher = torch_helpers.random_weights(model, seed=1)
    table = {"advantage_estimator": estimator, "distillation_coef": 0.5}
    step = take_step(model, weights, GROUPS, table, teacher=teacher)
    lead = outputs(peft_model(teacher))[0].detach() - SAMPLER
    expected = peft_model(weights)
    logprobs = outputs(expected)[0]
    assert_gradient(
        step.policy.gradients[0], expected, (-(share * ADVANTAGES + 0.5 * lead) * logprobs).mean()
    )
    assert step.metrics["kl/teacher"] == pytest.approx(-lead.mean().item(), abs=1e-5)


def test_gae_reads_each_value_before_its_token_and_trains_the_critic_on_the_returns(model, weights):
    critic = torch_helpers.random_weights(model, seed=2, value_head=True)
    trajectories = FIRST[:2]
    step = take_step(
        model, weights, [group(*trajectories)], {"advantage_estimator": "gae"}, critic=critic
    )
    body = peft_model(critic)
    head = [torch.tensor(critic.tensors[f"value_head.{name}"]) for name in ("weight", "bias")]
    hidden = [
        body(
            torch.tensor([[*turn.context, *turn.tokens[:-1]]]), output_hidden_states=True
        ).hidden_states[-1]
        for each in trajectories
        for turn in each.turns
    ]
    states = torch.cat(
        [each[0, -length:] for each, length in zip(hidden, [2, 3, 4, 2], strict=True)]
    )
    errors = torch.tensor([1.0] * 5 + [0.0] * 6) - torch.nn.functional.linear(states, *head)[:, 0]
    lora_gradient = {
        name: each for name, each in step.critic.gradients[0].items() if "lora" in name
    }
    loss = 0.5 * (errors**2).mean()
    assert_gradient(lora_gradient, body, loss)
    assert step.metrics["critic/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert step.metrics["critic/explained_variance"] == pytest.approx(
        1 - errors.var().item() / (3 / 11), abs=1e-4
    )
    advantages = (errors - errors.mean()) / errors.std()
    expected = peft_model(weights)
    logprobs = outputs(expected, trajectories)[0]
    assert_gradient(step.policy.gradients[0], expected, -(advantages.detach() * logprobs).mean())


def test_an_overlong_reply_is_in_the_baseline_but_not_in_the_loss(model, weights):
    whole = episode(1, 4)
    cut = episode(0, 10, seed=1, stop="length")
    step = take_step(
        model,
        weights,
        [group(whole, cut)],
        {"apply_overlong_filtering": True, "grpo_norm_by_std": False},
    )
    expected = peft_model(weights)
    assert_gradient(
        step.policy.gradients[0],
        expected,
        -0.5 * outputs(expected, [whole])[0].mean(),
    )


@pytest.mark.parametrize(
    ("groups", "table"),
    [
        ([group(*[episode(0.35)] * 8), group(episode(1))], {}),
        (
            [group(episode(0.1), episode(0.1, 5))],
            {"advantage_estimator": "reinforce++", "update_epochs_per_batch": 2},
        ),
        (
            [group(episode(0, stop="length"), episode(1, stop="length"))],
            {"apply_overlong_filtering": True},
        ),
        (GROUPS, {"off_policy_correction": {"outlier_token_is_threshold_high": 1.0}}),
        ([group(), group()], {}),
        ([], {"policy_mini_batch_size": 2}),
    ],
)
def test_a_batch_with_nothing_to_teach_takes_no_step_and_still_reports(
    model, weights, groups, table
):
    step = take_step(model, weights, groups, table)
    sampled = any(each.trajectories for each in groups)
    assert step.policy.gradients == []
    assert step.metrics["grad_norm"] == 0
    assert (step.metrics["entropy"] > 0) == (step.metrics["gap/mean"] > 0) == sampled


@pytest.mark.parametrize("table", [{}, {"update_epochs_per_batch": 2}])
def test_weights_that_are_not_finite_stop_the_run(model, weights, table):
    broken = Weights(weights.spec, {name: each * np.nan for name, each in weights.tensors.items()})
    with pytest.raises(UserError, match="training has diverged"):
        take_step(model, broken, GROUPS, table)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            {"policy_loss_type": lambda ops, logprobs, *_: (logprobs - logprobs.detach()).sqrt()},
            "gradient is not finite: training has diverged",
        ),
        (
            {"policy_loss_type": lambda ops, logprobs, *_: logprobs.sum()},
            "must return a tensor with an entry for each position",
        ),
        (
            {"policy_loss_type": lambda ops, logprobs, inputs, config: inputs["nope"]},
            "raised KeyError: 'nope'",
        ),
        ({"policy_loss_type": "tests.tiny:nope"}, "algorithm.policy_loss_type: cannot load"),
        ({"advantage_estimator": "tests.tiny:nope"}, "algorithm.advantage_estimator: cannot load"),
        ({"overlong_buffer_len": 11}, r"more than a turn's max_tokens \(10\)"),
    ],
)
def test_what_cannot_work_says_why(model, weights, table, message):
    with pytest.raises(UserError, match=message):
        take_step(model, weights, GROUPS, table)
