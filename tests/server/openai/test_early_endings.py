"""Replies that end early, from a sampler that gives one token and then does as the test says."""

import asyncio
from types import SimpleNamespace

import openai
import pytest
import uvicorn

from tinsmith.backends.common.tokenizer import load_tokenizer
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampledToken
from tinsmith.core.weights import BaseModelInfo
from tinsmith.server import serve
from tinsmith.server.app import create_app
from tinsmith.server.auth.access import Access
from tinsmith.server.auth.signing import Signer
from tinsmith.server.backlog import Backlogs
from tinsmith.store.keys import KeyStore
from tinsmith.system.addresses import bind

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls `completions`


class StalledState:
    """Stands in for a server's state, its samplers and its engine, all in one."""

    store = None

    def __init__(self, model_folder, data_folder):
        self.access = Access(KeyStore(data_folder), Signer(b"secret"))
        self.backlogs = Backlogs.for_limits(self.access.limits)
        self.samplers = self
        self.tokenizer = load_tokenizer(str(model_folder))
        self.info = BaseModelInfo("tiny", "llama", 300, 512)
        self.outcomes = asyncio.Queue()  # A future for each sample in progress.

    async def open(self, base_model, path):
        return SimpleNamespace(engine=self)

    async def sample(self, sampler, request, on_token=None):
        if on_token:
            on_token(SampledToken(0, self.tokenizer.encode("x")[0], -1.0, None, None))
        outcome = asyncio.Future()
        self.outcomes.put_nowait(outcome)
        return await outcome


@pytest.fixture
def run(model_folder, tmp_path):
    async def serving(test):
        state = StalledState(model_folder, tmp_path)
        app = create_app(state)
        server = uvicorn.Server(
            uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=0)
        )
        with bind(serve.address_of("localhost", keyed=False), 0) as socket:
            socket.listen()
            url = f"http://127.0.0.1:{socket.getsockname()[1]}/v1"
            served = asyncio.create_task(server.serve([socket]))
            async with (
                openai.AsyncOpenAI(base_url=url, api_key="tml-test") as client,
                asyncio.timeout(60),
            ):
                await test(client.completions.create, state.outcomes, server)
            server.should_exit = True
            await served

    return lambda test: asyncio.run(serving(test))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_stops_the_sampling(run, stream):
    async def test(create, outcomes, server):
        asking = asyncio.create_task(create(model="tiny", prompt=["a", "b"], stream=stream))
        started = [await outcomes.get(), await outcomes.get()]
        if stream:
            async with await asking as chunks:
                assert (await anext(chunks)).choices[0].text == "x"
        asking.cancel()
        await asyncio.wait(started)
        assert all(outcome.cancelled() for outcome in started)

    run(test)


def test_a_fault_is_not_retried_gives_nothing_away_and_stops_the_other_prompts(run):
    async def test(create, outcomes, server):
        asking = asyncio.create_task(create(model="tiny", prompt=["a", "b"]))
        failing = await outcomes.get()
        other = await outcomes.get()
        failing.set_exception(RuntimeError("secret"))
        with pytest.raises(openai.APIStatusError, match="internal error") as raised:
            await asking
        assert "secret" not in str(raised.value)
        assert other.cancelled()
        assert outcomes.empty()

    run(test)


@pytest.mark.parametrize("complaint", ["training has diverged", "the server stopped"])
def test_a_failure_within_a_stream_reaches_the_client(run, complaint):
    async def test(create, outcomes, server):
        chunks = await create(model="tiny", prompt="a", stream=True)
        assert (await anext(chunks)).choices[0].text == "x"
        if complaint == "the server stopped":
            server.should_exit = True
        else:
            (await outcomes.get()).set_exception(UserError(complaint))
        with pytest.raises(openai.APIError, match=complaint):
            await anext(chunks)

    run(test)
