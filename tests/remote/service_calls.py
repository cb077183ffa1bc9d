"""Data for any loss, and short ways to drive a service."""

import asyncio
import functools

import numpy as np

from tests import tiny
from tinsmith.backends.common.tokenizer import load_tokenizer
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.core.weights import ModelSpec
from tinsmith.losses.registry import resolve_loss
from tinsmith.remote.service import connect

SPEC = ModelSpec(rank=4, seed=3, train_unembed=False)
CRITIC = ModelSpec(rank=4, seed=3, train_unembed=False, value_head=True)
TOKENS = tiny.tokens(np.random.default_rng(0), 12)
CROSS_ENTROPY = LossSpec("cross_entropy")
# With so large an eps, a step is all but the gradient itself, whose size an ordinary first step
# would hide.
PLAIN_STEP = AdamParams(learning_rate=1.0, eps=1000.0)

tokenizer_of = functools.cache(load_tokenizer)


def run_on_server(server, work):
    """Returns the result of `work(service)`, in a new session on the server."""

    async def run():
        async with connect(server.url, server.model, tokenizer_of) as service:
            return await work(service)

    return asyncio.run(run())


def data_for(spec):
    """Returns three data with the loss's inputs.

    The model's log-probabilities are near -6, so the ratios lie on both sides of each bound.
    """
    rng = np.random.default_rng(1)
    loss = resolve_loss(spec)
    data = []
    for length in (9, 14, 11):
        tokens = tiny.tokens(rng, length + 1)
        inputs = {
            "target_tokens": tokens[1:],
            "weights": (np.arange(length) >= 3) * rng.uniform(0.1, 1, length),
            **{name: rng.normal(size=length) for name in ("advantages", "values", "returns")},
            **{name: rng.normal(-6, 0.3, length) for name in ("logprobs", "reference_logprobs")},
        }
        data.append(
            Datum(tokens[:-1], {name: inputs[name] for name in (*loss.required, "weights")})
        )
    return data


async def train(training_client, loss=CROSS_ENTROPY, adam=PLAIN_STEP, data=None):
    result = await training_client.forward_backward(data or data_for(loss), loss, backward=True)
    return result, await training_client.optim_step(adam)


async def scores(sampling_client):
    return await sampling_client.score(TOKENS, len(TOKENS) - 1)


async def current_scores(training_client):
    return await scores(await training_client.publish(in_flight=False))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def differ(actual, other):
    return np.abs(actual - other).max() > 1e-3
