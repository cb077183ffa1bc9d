"""Runs a test's harness, with the real OpenAI client, as one attempt behind the proxy."""

import asyncio
import contextlib
import ssl

import openai

from tests.rollout.scripted import (
    CHATML,
    ScriptedSampler,
    make_runner,
    row,
    segment_texts,
    tokenizer_with,
)
from tinsmith.rollout.proxy.server import RecordingProxy
from tinsmith.rollout.trajectory import Trajectory

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
# Loading certificates would take longer than most of these tests.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def client_of(base_url, **options):
    http = openai.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES, trust_env=False)
    return openai.AsyncOpenAI(base_url=base_url, api_key="any", http_client=http, **options)


async def ask(client, messages, **options):
    """Returns the reply as a harness would put it in its history."""
    answer = await client.chat.completions.create(model="any", messages=messages, **options)
    return answer.choices[0].message.model_dump()


@contextlib.asynccontextmanager
async def open_proxy():
    proxy = RecordingProxy()
    try:
        yield proxy
    finally:
        await proxy.close()


def rollout_of(proxy, harness):
    async def rollout(row, policy):
        async with proxy.episode(policy) as endpoint, client_of(endpoint.base_url) as client:
            await harness(client)
        return Trajectory(policy.turns, endpoint.messages, {}, endpoint.out_of_context)

    return rollout


def scripted_sampler(*replies, template=CHATML):
    return ScriptedSampler(tokenizer_with(template), *replies)


def run_harness(harness, sampler, **settings):
    """Runs the harness as one attempt, and returns its trajectory or else its failure."""

    async def run():
        async with open_proxy() as proxy:
            group = await make_runner(
                rollout_of(proxy, harness), sampler.tokenizer, **settings
            ).group(row(), sampler, [0])
        return [*group.trajectories, *group.failures][0]

    return asyncio.run(run())


def trained_texts(harness, sampler, **settings):
    """Runs the harness, and returns the text of each training sequence, as `segment_texts` does."""
    trajectory = run_harness(harness, sampler, **settings)
    assert isinstance(trajectory, Trajectory), trajectory
    return segment_texts(sampler.tokenizer, trajectory.segments)
