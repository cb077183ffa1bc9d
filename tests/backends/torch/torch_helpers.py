"""Helpers that run a PyTorch backend and sampler on tiny models, without the engine."""

import numpy as np

from tests import tiny
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.training import AdamParams, LossSpec
from tinsmith.core.weights import ModelSpec, ModelState, Weights

CROSS_ENTROPY = LossSpec("cross_entropy")


def base(family="llama", device="cpu"):
    return wrap_model(tiny.model(family).to(device), family)


def backend(model, **settings):
    return TorchBackend(model, TorchSettings(**settings))


def sampler(model, **settings):
    return TorchSampler(model, TorchSettings(**{"kv_cache_tokens": 4096} | settings), None)


def random_weights(model, seed=0, rank=4, **targets):
    """Returns an adapter whose B is not zero, so that it matters and A gets a gradient."""
    scratch = backend(model)
    rng = np.random.default_rng(seed)
    scratch.create("", ModelSpec(rank, seed, **targets))
    fresh = scratch.export("", optimizer=False).weights
    noise = {
        name: rng.normal(0, 0.01, array.shape).astype(np.float32)
        for name, array in fresh.tensors.items()
    }
    return Weights(fresh.spec, {name: array + noise[name] for name, array in fresh.tensors.items()})


def finish(generator):
    """Runs a generator to its end, and returns its result."""
    try:
        while True:
            next(generator)
    except StopIteration as stop:
        return stop.value


def pass_and_gradient(model, weights, *batches, loss=CROSS_ENTROPY, **settings):
    """Runs each batch, and returns the last one's result and the gradient of them all.

    It reads the gradient from Adam's first moment, which equals it when beta1 is zero.
    """
    trainer = backend(model, **settings)
    trainer.restore("", ModelState(weights))
    results = [finish(trainer.forward_backward("", data, loss, backward=True)) for data in batches]
    trainer.step("", AdamParams(learning_rate=0, beta1=0))
    return results[-1], trainer.export("", optimizer=True).optimizer.exp_avg


def assert_same_tensors(actual, expected, tolerance=1e-5):
    """Compares two dicts of arrays. `tolerance` is relative to each one's largest entry."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(
            actual[name], array, rtol=0, atol=tolerance * np.abs(array).max(), err_msg=name
        )


def sample_all(torch_sampler, *requests):
    """Takes (weights, request) pairs, and returns their outcomes in order."""
    for request_id, (weights, request) in enumerate(requests):
        torch_sampler.add(request_id, weights, request)
    outcomes = {}
    while len(outcomes) < len(requests):
        outcomes |= torch_sampler.step()
    return [outcomes[request_id] for request_id in range(len(requests))]
