"""Asks a sampler, and checks its answers against what `FakeVllm` gives for those weights."""

import asyncio

from tests.conformance.sampler import request


def in_loop(work):
    asyncio.run(work())


async def assert_from(sampler, weights, asked=None, on_token=None):
    asked = asked or request()
    result = await sampler.sample(weights, asked, on_token)
    for sample in result.samples:
        assert sample.tokens.tolist() == [
            len(asked.prompt) + index for index in range(asked.params.max_tokens)
        ]
        assert set(sample.logprobs) == {-weights.version if weights else 0}


def begin(sampler, weights=None, asked=None, on_token=None):
    return asyncio.create_task(assert_from(sampler, weights, asked, on_token))
