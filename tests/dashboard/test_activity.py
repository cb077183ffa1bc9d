"""The bounds on what a server keeps for its curves."""

import math

import numpy as np

from tinsmith.engine.activity import MODELS, POINTS, Curve, Records


def test_a_long_curve_keeps_its_whole_span_in_means():
    curve, steps = Curve(), 2 * POINTS + 2
    for step in range(1, steps + 1):
        curve.add([step, math.inf if step == 1 else 1, math.nan, 0, 0, 0])
    columns = curve.columns()
    assert columns["step"] == [*range(4, steps, 4), steps]
    assert columns["loss"] == [step - 1.5 for step in range(4, steps, 4)] + [steps - 0.5]
    assert (set(columns["grad_norm"]), np.isnan(columns["tokens_per_second"]).all()) == ({1}, True)


def test_a_user_with_many_models_loses_only_their_own_idlest():
    records = Records()
    records.curve("other", "theirs")
    for model in [*range(MODELS), 0, MODELS]:
        records.curve("busy", model)
    assert (set(records.curves["busy"]), set(records.curves["other"])) == ({0, *range(2, MODELS + 1)}, {"theirs"})
