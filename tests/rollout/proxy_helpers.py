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
_NO_CERTIFICATES = ssl.SSLContext(
    ssl.PROTOCOL_TLS_CLIENT
)  # loading them takes longer than most of these tests


def client_of(base_url, **options):
    http = openai.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES, trust_env=False)
    return openai.AsyncOpenAI(base_url=base_url, api_key="any", http_client=http, **options)


async def ask(client, messages, **options):
    """The reply as a harness would put it in its history."""
    answer = await client.chat.completions.create(model="any", messages=messages, **options)
    return answer.choices[0].message.model_dump()


@contextlib.asynccontextmanager
async def open_proxy():
    proxy = RecordingProxy()
    try:
        yield proxy
    finally:
        await proxy.close()


def advance_clock(seconds):
    """Moves the running loop's clock, so that a time-out comes exactly here."""
    loop = asyncio.get_running_loop()
    time = loop.time
    loop.time = lambda: time() + seconds


def rollout_of(proxy, harness):
    async def rollout(row, policy):
        async with proxy.episode(policy) as link, client_of(link.base_url) as client:
            await harness(client)
        return Trajectory(policy.turns, link.messages, {}, link.out_of_context)

    return rollout


def scripted_sampler(*replies, template=CHATML):
    return ScriptedSampler(tokenizer_with(template), *replies)


def run_harness(harness, source, **settings):
    """The trajectory, or the failure."""

    async def run():
        async with open_proxy() as proxy:
            group = await make_runner(
                rollout_of(proxy, harness), source.tokenizer, **settings
            ).group(row(), source, [0])
        return [*group.trajectories, *group.failures][0]

    return asyncio.run(run())


def trained_texts(harness, source, **settings):
    trajectory = run_harness(harness, source, **settings)
    assert isinstance(trajectory, Trajectory), trajectory
    return segment_texts(source.tokenizer, trajectory.segments)
