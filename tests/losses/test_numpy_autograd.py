"""Losses that are differentiated in NumPy, against PyTorch's autograd."""

import numpy as np
import pytest
import torch

from tests.losses.test_losses import OPS, POLICY_LOSSES
from tinsmith.core.errors import UserError
from tinsmith.core.training import Datum, LossSpec
from tinsmith.losses.formulas import KL_ESTIMATORS
from tinsmith.losses.numpy_autograd import loss_and_grads
from tinsmith.losses.registry import resolve_loss


def many_operations(ops, p, inputs, config):
    total = p * 1
    total += 2**p / (3 - p).sum() + abs(p - p.mean()) ** 1.5
    is_chosen = (p < -1) & ~(inputs["advantages"] > 1)
    return ops.where(is_chosen, total, ops.clip(p, -0.7, None)) * (p > -2)


def scalar_branch(ops, p, inputs, config):
    return ops.where(inputs["advantages"] > 0, p.mean(), p)


@pytest.mark.parametrize(
    "spec",
    [
        *map(LossSpec, ["cross_entropy", "reinforce", "dro", "ppo_critic", *POLICY_LOSSES]),
        *(
            LossSpec("ppo", {"kl_loss_coef": 0.3, "kl_estimator_type": name})
            for name in KL_ESTIMATORS
        ),
        LossSpec(
            "ppo", {"entropy_loss_coef": 0.2, "clip_low_threshold": 1.0, "clip_high_threshold": 1.0}
        ),
        LossSpec("many_operations", formula=many_operations),
        LossSpec("scalar_branch", formula=scalar_branch),
        LossSpec("constant", formula=lambda ops, p, inputs, config: inputs["advantages"]),
    ],
    ids=lambda spec: spec.name,
)
@pytest.mark.filterwarnings("ignore:Output seems independent of input")
def test_a_loss_and_its_gradients_are_those_of_pytorch(spec):
    rng = np.random.default_rng(0)
    loss = resolve_loss(spec)
    names = ["logprobs", "advantages", "weights", "reference_logprobs", "values", "returns"]
    inputs = dict(zip(names, rng.normal(0, 0.7, (6, 200)).astype("f"), strict=True))
    outputs = dict(
        zip([loss.reads, "entropy"], rng.normal(-1, 0.7, (2, 200)).astype("f"), strict=True)
    )
    # On policy, on the bounds, and an overflow that must count for nothing.
    inputs["logprobs"][:20] = inputs["reference_logprobs"][:20] = outputs[loss.reads][:20]
    inputs["advantages"][-9:] = inputs["weights"][-9:] = 0
    inputs["logprobs"][-9:] = -500
    inputs["advantages"][30:40] = inputs["weights"][35:45] = 0

    total, grads = loss_and_grads(loss, outputs, inputs)
    leaves = [torch.tensor(array, requires_grad=True) for array in outputs.values()]
    expected = loss(
        OPS, leaves[0], {name: torch.tensor(array) for name, array in inputs.items()}, leaves[1]
    )
    assert total == pytest.approx(expected.item(), rel=1e-5)
    gradients = torch.autograd.grad(expected + 0 * sum(leaves).sum(), leaves)
    for name, gradient in zip(outputs, gradients, strict=True):
        np.testing.assert_allclose(grads[name], gradient.numpy(), rtol=1e-4, atol=1e-6, strict=True)

    datum_inputs = {name: inputs.get(name, np.zeros(200)) for name in (*loss.required, "weights")}
    mask = loss.gradient_mask([Datum(np.zeros(200), datum_inputs)])
    assert (mask is None) == (spec.formula is not None)
    if mask is not None:
        assert not mask.all()
        assert not any(gradient[~mask].any() for gradient in gradients)


def test_a_formula_that_uses_a_method_of_pytorch_is_named():
    loss = resolve_loss(LossSpec("mine", formula=lambda ops, p, inputs, config: p.sigmoid()))
    with pytest.raises(UserError, match=r"the loss mine raised.*sigmoid"):
        loss_and_grads(loss, {"logprobs": np.zeros(2, "f")}, {"advantages": np.ones(2, "f")})
