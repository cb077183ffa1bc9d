"""Each loss and its gradient against a calculation by hand."""

import math

import pytest
import torch

from tinsmith.core.errors import UserError
from tinsmith.core.training import LossSpec
from tinsmith.losses import resolve_loss
from tinsmith.losses.formulas import Ops

OPS = Ops(torch.exp, torch.where, torch.clamp, torch.detach)
LN2 = math.log(2)
# The ratios are 2, 2, 1/2 and 1/2.
P = [-1.0, -1.0, -2.0, -2.0]
RL = {"logprobs": [-1 - LN2, -1 - LN2, -2 + LN2, -2 + LN2], "advantages": [1.0, -1.0, 3.0, -3.0]}
POLICY_LOSSES = ["importance_sampling", "ppo", "cispo", "gspo", "stable_reinforce"]


def evaluate(name, inputs, config=None, p=P):
    p = torch.tensor(p, requires_grad=True)
    loss = resolve_loss(LossSpec(name, config or {}))(OPS, p, {key: torch.tensor(v) for key, v in inputs.items()})
    loss.backward()
    return loss.item(), p.grad.tolist()


@pytest.mark.parametrize(
    ("name", "config", "inputs", "loss", "gradient"),
    [
        ("cross_entropy", {}, {"weights": [0.0, 2.0, -1.0, 0.5]}, 1.0, [0, -2, 1, -0.5]),
        ("importance_sampling", {}, RL | {"advantages": [1.0, 0.0, 3.0, -1.0]}, -3.0, [-2, 0, -1.5, 0.5]),
        ("importance_sampling", {}, RL | {"weights": [2.0, 0.0, 1.0, 0.0]}, -5.5, [-4, 0, -1.5, 0]),
        ("ppo", {}, RL, -1.2 + 2 - 1.5 + 2.4, [0, 2, -1.5, 0]),
        ("ppo", {"clip_low_threshold": 0.0, "clip_high_threshold": 1.5}, RL, 0.5, [0, 2, -1.5, 1.5]),
        ("cispo", {}, RL, 0.0, [-2, 2, -1.5, 1.5]),
        ("cispo", {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}, RL, 0.0, [-1.2, 1.2, -2.4, 2.4]),
        ("dro", {"beta": 2.0}, RL, 4 * LN2**2, [-1 + 2 * LN2, 1 + 2 * LN2, -3 - 2 * LN2, 3 - 2 * LN2]),
        ("gspo", {}, RL, 0.0, [-1, 1, -3, 3]),
        ("gspo", {}, RL | {"sequence_ratio_mask": [1.0, 1.0, 0.0, 0.0]}, 4 * (2 - 1.0004), [0, 2, 0, 6]),
        ("stable_reinforce", {"clip_high_threshold": 1.5}, RL, 0.0, [-1.5, 1.5, -1.5, 1.5]),
        ("stable_reinforce", {"kl_coeff": 1.0}, RL, 2 * LN2**2, [-2 + LN2, 2 + LN2, -1.5 - LN2, 1.5 - LN2]),
    ],
)
def test_value_and_gradient(name, config, inputs, loss, gradient):
    assert evaluate(name, inputs, config) == (pytest.approx(loss, abs=1e-5), pytest.approx(gradient, abs=1e-5))


@pytest.mark.parametrize("name", POLICY_LOSSES)
def test_on_policy_the_gradient_is_minus_the_advantage(name):
    assert evaluate(name, RL | {"logprobs": P})[1] == pytest.approx([-1, 1, -3, 3])


@pytest.mark.parametrize("name", POLICY_LOSSES)
@pytest.mark.parametrize("mask", [{"advantages": [0.0, 1.0]}, {"advantages": [-1.0, 1.0], "weights": [0.0, 1.0]}])
def test_a_masked_position_adds_nothing_even_where_its_ratio_overflows(name, mask):
    loss, gradient = evaluate(name, {"logprobs": [-1e4, -1.0], **mask}, p=[-1.0, -1.0])
    assert math.isfinite(loss)
    assert gradient == [0, -1]


def test_an_unbounded_ratio_adds_nothing_where_the_advantage_is_zero():
    inputs = {"logprobs": [-200.0], "advantages": [0.0]}
    assert evaluate("cispo", inputs, {"clip_high_threshold": math.inf}, p=[-2.0]) == (0, [0])


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("pppo", {}, "Did you mean 'ppo'"),
        ("cross_entropy", {"beta": 1.0}, "unknown cross_entropy loss_fn_config key 'beta'"),
        ("dro", {"beta": math.nan}, "beta must be a number"),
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
