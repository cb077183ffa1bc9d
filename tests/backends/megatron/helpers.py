"""Opens the Megatron backend on forked workers, and compares it with the PyTorch backend."""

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

TENSOR = {"tensor_parallel_size": 2}
PIPELINE = {"pipeline_parallel_size": 2}
EXPERT = {"expert_parallel_size": 2}
ODD_VOCABULARY = {"vocab_size": tiny.VOCABULARY + 1}
# With beta1 at 0, the first moment is the gradient. A large eps keeps entries that are nearly zero
# from magnifying their rounding.
STEP = AdamParams(learning_rate=1e-2, beta1=0, eps=1.0, weight_decay=0.1, grad_clip_norm=5.0)


def save_tiny_model(folder, family, **overrides):
    tiny.model(family, **overrides).save_pretrained(folder, max_shard_size="100KB")
    return folder


@contextlib.contextmanager
def open_megatron(folder, device="cpu", dtype="float32", **config):
    needs.modules("megatron")
    world_size = MegatronSettings.from_mapping(config).world_size
    if device == "cuda" and torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} CUDA devices")
    options = ModelOptions(str(folder), device, dtype, config, backend="megatron")
    with (
        forked.instead_of_ray(),
        open_backend(options) as loaded,
    ):
        yield loaded.backend


def random_state(single, **spec):
    """Returns a state with noise everywhere, so that every tensor matters and gets a gradient."""
    single.create("", ModelSpec(**spec))
    fresh = single.export("", optimizer=False).weights
    rng = np.random.default_rng(0)
    noisy = {
        name: array + rng.normal(0, 0.01, array.shape).astype(np.float32)
        for name, array in fresh.tensors.items()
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
    for field in ("logprobs", "values"):
        actual_arrays = getattr(actual, field)
        expected_arrays = getattr(expected, field)
        assert (actual_arrays is None) == (expected_arrays is None)
        if expected_arrays is not None:
            assert list(map(np.shape, actual_arrays)) == list(map(np.shape, expected_arrays))
            torch_helpers.assert_same_tensors(
                {field: np.concatenate(actual_arrays, axis=None)},
                {field: np.concatenate(expected_arrays, axis=None)},
                tolerance,
            )
    assert actual.metrics == pytest.approx(expected.metrics, rel=tolerance, abs=100 * tolerance)


def assert_trains_alike(backend, single, state, data, loss=torch_helpers.CROSS_ENTROPY):
    """Takes a step on both backends and compares them. Returns both states after the step."""
    result, step, after = train(backend, state, data, loss)
    expected, expected_step, expected_after = train(single, state, data, loss)
    assert_same_results(result, expected)
    assert step.grad_norm == pytest.approx(expected_step.grad_norm, rel=1e-5)
    assert after.optimizer.steps == expected_after.optimizer.steps
    torch_helpers.assert_same_tensors(after.optimizer.exp_avg, expected_after.optimizer.exp_avg)
    # These are squares, so their relative error is twice as large.
    torch_helpers.assert_same_tensors(
        after.optimizer.exp_avg_sq, expected_after.optimizer.exp_avg_sq, 2e-5
    )
    torch_helpers.assert_same_tensors(after.weights.tensors, expected_after.weights.tensors)
    return after, expected_after
