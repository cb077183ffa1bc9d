"""Each loss and its gradient against a calculation by hand."""

import math

import pytest
import torch

from tinsmith.core.errors import UserError
from tinsmith.core.training import LossSpec
from tinsmith.losses.formulas import Ops
from tinsmith.losses.registry import resolve_loss

OPS = Ops(torch.exp, torch.where, torch.clamp, torch.detach)
LN2 = math.log(2)
# The ratios are 2, 2, 1/2 and 1/2.
P = [-1.0, -1.0, -2.0, -2.0]
RL = {"logprobs": [-1 - LN2, -1 - LN2, -2 + LN2, -2 + LN2], "advantages": [1.0, -1.0, 3.0, -3.0]}
TAUS = {"tau_pos": math.log(9), "tau_neg": math.log(16)}
POLICY_LOSSES = [
    "importance_sampling",
    "ppo",
    "cispo",
    "gspo",
    "stable_reinforce",
    "dual_clip",
    "sapo",
    "dppo",
]


def evaluate(name, inputs, config=None, p=P):
    p = torch.tensor(p, requires_grad=True)
    loss = resolve_loss(LossSpec(name, config or {}))(
        OPS, p, {key: torch.tensor(v) for key, v in inputs.items()}
    )
    loss.backward()
    return loss.item(), p.grad.tolist()


@pytest.mark.parametrize(
    ("name", "config", "inputs", "loss", "gradient"),
    [
        ("cross_entropy", {}, {"weights": [0.0, 2.0, -1.0, 0.5]}, 1.0, [0, -2, 1, -0.5]),
        (
            "importance_sampling",
            {},
            RL | {"advantages": [1.0, 0.0, 3.0, -1.0]},
            -3.0,
            [-2, 0, -1.5, 0.5],
        ),
        ("importance_sampling", {}, RL | {"weights": [2.0, 0.0, 1.0, 0.0]}, -5.5, [-4, 0, -1.5, 0]),
        ("ppo", {}, RL, -1.2 + 2 - 1.5 + 2.4, [0, 2, -1.5, 0]),
        (
            "ppo",
            {"clip_low_threshold": 0.0, "clip_high_threshold": 1.5},
            RL,
            0.5,
            [0, 2, -1.5, 1.5],
        ),
        ("reinforce", {}, {"advantages": [1.0, 0.0, 3.0, -1.0]}, 5.0, [-1, 0, -3, 1]),
        ("dual_clip", {}, RL, -1.2 + 2 - 1.5 + 2.4, [0, 2, -1.5, 0]),
        (
            "dual_clip",
            {"clip_ratio_c": 1.5, "clip_high_threshold": 3.0},
            RL,
            -2 + 1.5 - 1.5 + 2.4,
            [-2, 0, -1.5, 0],
        ),
        # The gates' sigmoids are 9/10, 16/17, 1/4 and 1/5, and a gate's
        # derivative is 4 s (1 - s) r.
        (
            "sapo",
            TAUS,
            RL,
            -6.6 / math.log(9) + (64 / 17 + 2.4) / math.log(16),
            [-0.72, 128 / 289, -1.125, 0.96],
        ),
        # The probabilities have moved by 0.184, 0.184, -0.135 and -0.135.
        ("dppo", {}, RL, 0.0, [-2, 2, -1.5, 1.5]),
        ("dppo", {"delta_high": 0.15, "delta_low": 0.15}, RL, 2.0, [0, 2, -1.5, 1.5]),
        ("dppo", {"delta_low": 0.1}, RL, -1.5, [-2, 2, -1.5, 0]),
        ("cispo", {}, RL, 0.0, [-2, 2, -1.5, 1.5]),
        (
            "cispo",
            {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2},
            RL,
            0.0,
            [-1.2, 1.2, -2.4, 2.4],
        ),
        (
            "dro",
            {"beta": 2.0},
            RL,
            4 * LN2**2,
            [-1 + 2 * LN2, 1 + 2 * LN2, -3 - 2 * LN2, 3 - 2 * LN2],
        ),
        ("gspo", {}, RL, 0.0, [-1, 1, -3, 3]),
        (
            "gspo",
            {},
            RL | {"sequence_ratio_mask": [1.0, 1.0, 0.0, 0.0]},
            4 * (2 - 1.0004),
            [0, 2, 0, 6],
        ),
        ("stable_reinforce", {"clip_high_threshold": 1.5}, RL, 0.0, [-1.5, 1.5, -1.5, 1.5]),
        (
            "stable_reinforce",
            {"kl_coeff": 1.0},
            RL,
            2 * LN2**2,
            [-2 + LN2, 2 + LN2, -1.5 - LN2, 1.5 - LN2],
        ),
    ],
)
def test_value_and_gradient(name, config, inputs, loss, gradient):
    assert evaluate(name, inputs, config) == (
        pytest.approx(loss, abs=1e-5),
        pytest.approx(gradient, abs=1e-5),
    )


def test_dro_trains_no_padded_prompt_position_but_holds_a_sampled_token_without_advantage():
    padded = {"logprobs": [0.0, 0.0, -2.0, 0.0], "advantages": [0.0, 0.0, 0.0, 1.0]}
    assert evaluate("dro", padded, {"beta": 2.0}, p=[-9.0, -5.0, -3.0, -0.5]) == (
        1 + 0.5 + 0.25,
        [0, 0, -2, -2],
    )


@pytest.mark.parametrize("name", POLICY_LOSSES)
def test_on_policy_the_gradient_is_minus_the_advantage(name):
    assert evaluate(name, RL | {"logprobs": P})[1] == pytest.approx([-1, 1, -3, 3])


@pytest.mark.parametrize("name", POLICY_LOSSES)
@pytest.mark.parametrize(
    "mask", [{"advantages": [0.0, 1.0]}, {"advantages": [-1.0, 1.0], "weights": [0.0, 1.0]}]
)
def test_a_masked_position_adds_nothing_even_where_its_ratio_overflows(name, mask):
    loss, gradient = evaluate(name, {"logprobs": [-1e4, -1.0], **mask}, p=[-1.0, -1.0])
    assert math.isfinite(loss)
    assert gradient == [0, -1]


@pytest.mark.parametrize(
    ("estimator", "terms", "gradients"),
    [
        ("k1", [LN2, -LN2, -200], [1, 1, 1]),
        ("abs", [LN2, LN2, 200], [1, -1, -1]),
        ("k2", [LN2**2 / 2, LN2**2 / 2, 20000], [LN2, -LN2, -200]),
        ("k3", [LN2 - 0.5, 1 - LN2, 10], [0.5, -1, 0]),
    ],
)
def test_the_kl_term_where_the_policy_is_twice_half_and_far_less_as_likely(
    estimator, terms, gradients
):
    config = {"kl_loss_coef": 0.25, "kl_estimator_type": estimator}
    for p, other, term, derivative in zip(
        [-1.0, -2.0, -201.0], [-1 - LN2, -2 + LN2, -1.0], terms, gradients, strict=True
    ):
        inputs = {
            "advantages": [0.0, 1.0],
            "weights": [4.0, 0.0],
            "reference_logprobs": [other, 0.0],
        }
        loss, gradient = evaluate("reinforce", inputs, config, p=[p, -300.0])
        assert (loss, gradient) == (
            pytest.approx(term, rel=1e-5),
            pytest.approx([derivative, 0], rel=1e-5),
        )


@pytest.mark.parametrize(
    ("name", "config", "more_inputs", "only_logprobs"),
    [
        ("ppo", {"kl_loss_coef": 0.0, "entropy_loss_coef": 0.0}, (), True),
        ("ppo", {"kl_loss_coef": 0.1}, ("weights", "reference_logprobs"), True),
        ("ppo", {"entropy_loss_coef": 0.1}, ("weights",), False),
        ("ppo_critic", {}, (), False),
    ],
)
def test_a_loss_declares_what_it_needs(name, config, more_inputs, only_logprobs):
    loss = resolve_loss(LossSpec(name, config))
    assert (loss.required[3:], loss.reads_only_logprobs) == (more_inputs, only_logprobs)


def test_an_unbounded_ratio_adds_nothing_where_the_advantage_is_zero():
    inputs = {"logprobs": [-200.0], "advantages": [0.0]}
    assert evaluate("cispo", inputs, {"clip_high_threshold": math.inf}, p=[-2.0]) == (0, [0])


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("pppo", {}, "Did you mean 'ppo'"),
        ("cross_entropy", {"beta": 1.0}, "unknown cross_entropy loss_fn_config key 'beta'"),
        ("dro", {"beta": math.nan}, "beta must be a number"),
        ("sapo", {"tau_neg": 0.0}, "tau_neg must be positive"),
        ("ppo", {"kl_estimator_type": "k4"}, "unknown kl_estimator_type 'k4'"),
        ("cross_entropy", {"entropy_loss_coef": 0.1}, "unknown cross_entropy loss_fn_config key"),
        ("tests.tiny:model", {}, "unknown loss_fn"),
        ("dro", {"beta": "high"}, "beta must be a number"),
        ("ppo", {"clip_high_threshold": 0.2}, "bounds on the ratio itself"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, config, message):
    with pytest.raises(UserError, match=message):
        resolve_loss(LossSpec(name, config))


def test_the_value_loss_takes_the_worse_of_the_plain_and_the_clipped_error():
    """The old values are 0, so the new ones are clipped to 0.2, 0.2, 0.1 and -0.2."""
    inputs = {"values": [0.0] * 4, "returns": [1.0, 0.0, 1.0, 5.0], "weights": [1.0, 2.0, 1.0, 0.0]}
    loss, gradient = evaluate("ppo_critic", inputs, p=[0.5, 0.5, 0.1, -1.0])
    assert loss == pytest.approx(0.5 * (0.8**2 + 2 * 0.5**2 + 0.9**2))
    assert gradient == pytest.approx([0, 1.0, -0.9, 0])
