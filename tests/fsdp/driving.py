"""Opens the fsdp backend on plain processes, and compares it with the single-process one."""

import contextlib

import numpy as np

from tests import tiny
from tests.backends import driving
from tests.backends.driving import CROSS_ENTROPY, assert_same_tensors, finish
from tests.cluster import forked
from tinsmith.backends.fsdp.opening import open_backend
from tinsmith.backends.torch import load_model
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import ModelState


@contextlib.contextmanager
def sharded(folder, device="cpu", dtype="float32", **config):
    options = ModelOptions(str(folder), device, dtype, config, backend="fsdp")
    with forked.instead_of_ray(), open_backend(options) as opened:
        yield opened.backend


def saved(folder, family="llama", **overrides):
    tiny.model(family, **overrides).save_pretrained(folder)
    return folder


def whole(folder, device="cpu", dtype="float32"):
    return load_model(str(folder), device, dtype, language_model_only=True)


def forest(count, seed=0, longest=20):
    rng = np.random.default_rng(seed)
    return tiny.supervised(rng, tiny.forest(rng, count, longest))


def outcome(backend, weights, data, loss=CROSS_ENTROPY):
    backend.restore("compared", ModelState(weights))
    result = finish(backend.run_pass("compared", data, loss, backward=True))
    gradient = backend.capture("compared", copy=True).gradient
    backend.remove("compared")
    return result, gradient


def assert_same_results(actual, expected):
    for ours, theirs in zip(actual.logprobs, expected.logprobs, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    for ours, theirs in zip(actual.values or (), expected.values or (), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert actual.metrics.keys() == expected.metrics.keys()
    np.testing.assert_allclose(
        [actual.metrics[name] for name in expected.metrics], list(expected.metrics.values()), rtol=1e-5, atol=1e-3
    )


def assert_as_one_process(backend, model, weights, data, loss=CROSS_ENTROPY):
    result, gradient = outcome(backend, weights, data, loss)
    expected_result, expected = outcome(driving.backend(model), weights, data, loss)
    assert_same_results(result, expected_result)
    assert_same_tensors(gradient, expected)
