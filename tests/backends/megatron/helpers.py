"""Opens the Megatron backend on forked workers or on Ray, and compares what it computes with the
PyTorch backend.
"""

import contextlib

import numpy as np
import pytest
import torch

from tests import needs, tiny
from tests.backends.ray import forked
from tests.backends.torch import torch_helpers
from tinsmith.backends.megatron.factory import open_backend
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.core.options import ModelOptions
from tinsmith.core.training import AdamParams
from tinsmith.core.weights import ModelSpec, ModelState, Weights

TENSOR, PIPELINE, EXPERT = (
    {f"{kind}_parallel_size": 2} for kind in ("tensor", "pipeline", "expert")
)
ODD = {"vocab_size": tiny.VOCABULARY + 1}
# The first moment is then the gradient. A large eps keeps entries that are nearly zero from
# magnifying their rounding.
STEP = AdamParams(learning_rate=1e-2, beta1=0, eps=1.0, weight_decay=0.1, grad_clip_norm=5.0)


def save(folder, family, **overrides):
    tiny.model(family, **overrides).save_pretrained(folder, max_shard_size="100KB")
    return folder


@contextlib.contextmanager
def opened(folder, device="cpu", dtype="float32", *, on_ray=False, **config):
    needs.modules("megatron", *["ray"] * on_ray)
    if device == "cuda" and torch.cuda.device_count() < (
        workers := MegatronSettings.from_mapping(config).world_size
    ):
        pytest.skip(f"needs {workers} CUDA devices")
    options = ModelOptions(str(folder), device, dtype, config, backend="megatron")
    with (
        contextlib.nullcontext() if on_ray else forked.instead_of_ray(),
        open_backend(options) as found,
    ):
        yield found.backend


def random_state(single, **spec):
    """Unlike the base model everywhere, so that every tensor matters and gets a gradient."""
    single.create("", ModelSpec(**spec))
    fresh, rng = single.export("", optimizer=False).weights, np.random.default_rng(0)
    noisy = {
        name: each + rng.normal(0, 0.01, each.shape).astype(np.float32)
        for name, each in fresh.tensors.items()
    }
    return ModelState(Weights(fresh.spec, noisy))


def batch(count=12, seed=0):
    rng = np.random.default_rng(seed)
    return tiny.supervised(rng, tiny.forest(rng, count))


def train(backend, state, data, loss=torch_helpers.CROSS_ENTROPY):
    backend.restore("", state)
    result = torch_helpers.finish(backend.forward_backward("", data, loss, backward=True))
    return result, backend.step("", STEP), backend.export("", optimizer=True)


def assert_same_results(actual, expected, tolerance=1e-5):
    for ours, theirs in ((actual.logprobs, expected.logprobs), (actual.values, expected.values)):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert [each.shape for each in ours] == [each.shape for each in theirs]
            flat = (
                {"": np.concatenate([array.ravel() for array in each])} for each in (ours, theirs)
            )
            torch_helpers.assert_same_tensors(*flat, tolerance)
    assert actual.metrics == pytest.approx(expected.metrics, rel=tolerance, abs=100 * tolerance)


def assert_trains_alike(backend, single, state, data, loss=torch_helpers.CROSS_ENTROPY):
    """Returns the state after the step, from each."""
    (result, step, after), (expected, own_step, own) = (
        train(each, state, data, loss) for each in (backend, single)
    )
    assert_same_results(result, expected)
    assert step.grad_norm == pytest.approx(own_step.grad_norm, rel=1e-5)
    assert after.optimizer.steps == own.optimizer.steps
    torch_helpers.assert_same_tensors(after.optimizer.exp_avg, own.optimizer.exp_avg)
    # of squares
    torch_helpers.assert_same_tensors(after.optimizer.exp_avg_sq, own.optimizer.exp_avg_sq, 2e-5)
    torch_helpers.assert_same_tensors(after.weights.tensors, own.weights.tensors)
    return after, own
