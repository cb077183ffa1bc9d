"""What a server keeps for its curves and rates, and the bounds on it."""

import math

import numpy as np
import pytest

from tinsmith.core.training import (
    AdamParams,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.engine.activity import MAX_CURVE_POINTS, MAX_MODELS_PER_USER, Activity, Curve


def forward_backward(activity, weights, *, backward=True):
    """Records a request with one token for each weight, whose loss sums to 12."""
    data = [Datum(np.arange(len(weights)), {"weights": np.array(weights, np.float32)})]
    activity.record_forward_backward(
        "ada",
        "model",
        data,
        LossSpec("cross_entropy"),
        ForwardBackwardResult([], {"loss:sum": 12.0}),
        backward,
    )


def step(activity, user="ada", model="model"):
    activity.record_optim_step(user, model, AdamParams(), OptimStepResult(1.0, had_gradient=True))


def test_a_long_curve_keeps_its_whole_span_in_means():
    curve = Curve()
    steps = 2 * MAX_CURVE_POINTS + 2
    for step in range(1, steps + 1):
        curve.add([step, math.inf if step == 1 else 1, math.nan, 0, 0, 0])
    columns = curve.columns()
    assert columns["step"] == [*range(4, steps, 4), steps]
    assert columns["loss"] == [step - 1.5 for step in range(4, steps, 4)] + [steps - 0.5]
    assert set(columns["grad_norm"]) == {1}
    assert np.isnan(columns["tokens_per_second"]).all()


def test_a_user_with_many_models_loses_only_their_own_idlest():
    activity = Activity()
    step(activity, "other", "theirs")
    for model in [*range(MAX_MODELS_PER_USER), 0, MAX_MODELS_PER_USER]:
        step(activity, "busy", model)
    assert set(activity.curves["busy"]) == {0, *range(2, MAX_MODELS_PER_USER + 1)}
    assert set(activity.curves["other"]) == {"theirs"}


def test_a_steps_loss_is_of_its_backward_passes_and_a_mean_unless_weights_are_negative():
    activity = Activity()
    for passes in ([[1, 0], [2, 3]], [[3, -1]], []):
        forward_backward(activity, [5], backward=False)
        for weights in passes:
            forward_backward(activity, weights)
        step(activity)
    columns = activity.curves["ada"]["model"].columns()
    assert columns["loss"] == pytest.approx([4, 12, math.nan], nan_ok=True)
    assert columns["tokens"] == [4, 2, 0]


def test_steady_work_reads_as_its_rate_at_any_moment_and_is_then_forgotten():
    now = 0
    activity = Activity(lambda: now)
    for now in range(1000):
        if now > 30:
            assert activity.rates("trained")[-1] == pytest.approx(3)
        forward_backward(activity, [1, 1, 1])
    assert not activity.rates("sampled").any()
    now += 15 * 60 + 5
    assert not activity.rates("trained").any()
