"""Samples from a `FakeVllm`, and checks that each token came from the right weights."""

import asyncio

from tests.conformance.sampler import request


def run_now(coroutine_function):
    """Runs the decorated coroutine function at once, so that a test can have an async part."""
    asyncio.run(coroutine_function())


async def assert_sampled_from(sampler, weights, sample_request=None, on_token=None):
    sample_request = sample_request or request()
    result = await sampler.sample(weights, sample_request, on_token)
    start = len(sample_request.prompt)
    positions = list(range(start, start + sample_request.params.max_tokens))
    for sample in result.samples:
        assert sample.tokens.tolist() == positions
        assert set(sample.logprobs) == {-weights.version if weights else 0}


def start_sampling(sampler, weights=None, sample_request=None, on_token=None):
    return asyncio.create_task(assert_sampled_from(sampler, weights, sample_request, on_token))
