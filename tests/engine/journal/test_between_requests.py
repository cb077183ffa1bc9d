"""The server is killed after every request that the SDK makes, so between every pair that one call
makes.
"""

import asyncio
import functools
import pickle
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tinker
from tinker._base_client import AsyncAPIClient

from tests.engine.journal.restarting import RestartableServer, until
from tests.server import sdk

pytestmark = pytest.mark.filterwarnings("ignore:.*is experimental")

ADAM = tinker.AdamParams(learning_rate=1e-2)
_UNCOUNTED = (
    "session_heartbeat",
    "telemetry",
    "dynamic_config",
    "auth/token",
)  # a token is fetched within a request


class Killer:
    """Holds each reply from the SDK until the server has restarted.

    Calls that run together share the restarts.
    """

    def __init__(self, server):
        self.routes = set()
        self.loses_replies = False  # in the kill, so that each request is sent again
        self._server = server
        self._request = AsyncAPIClient.request
        self._in_flight = 0
        self._restart = None
        self._is_down = False

    async def request(self, client, cast_to, options, **more):
        route = options.url.removeprefix("/api/v1/")
        options.idempotency_key = options.idempotency_key or client._idempotency_key()
        send = functools.partial(self._request, client, cast_to, options, **more)
        # A sample that a restart forgets is sent again, so a kill after each would never end.
        if route.endswith(_UNCOUNTED) or (route == "asample" and route in self.routes):
            return await send()
        reply = await self._when_up(send)
        self.routes.add(route)
        self._restart = self._restart or asyncio.create_task(self._restart_when_idle())
        await self._restart
        if not self.loses_replies or route in ("retrieve_future", "asample"):
            return reply
        options.headers = {**(options.headers or {}), "x-stainless-retry-count": "1"}
        return await self._when_up(send)

    async def _when_up(self, send):
        if self._is_down:
            await self._restart
        self._in_flight += 1
        try:
            return await send()
        finally:
            self._in_flight -= 1

    async def _restart_when_idle(self):
        await asyncio.sleep(0.05)
        while self._in_flight:
            await asyncio.sleep(0.02)
        self._is_down = True
        await asyncio.to_thread(self._server.restart)
        self._is_down = False
        self._restart = None


def is_sent(target, file):
    """The SDK does not repeat the sending of a file, so a script must."""
    try:
        target.upload(file)
    except httpx.TransportError:
        return False
    return True


def likelihood(_, logprobs):
    return -logprobs[0].sum(), {}


@pytest.mark.parametrize(
    "loses_replies", [False, True], ids=["after each reply", "before each reply"]
)
def test_every_call_carries_on(model_folder, tmp_path, monkeypatch, loses_replies):
    with RestartableServer(model_folder, tmp_path) as server, server.connect() as service:
        rest = tinker.RestClient(base_url=server.url, api_key=server.key)
        trainer, plain, custom = (
            service.create_lora_training_client(server.model, rank=2, seed=0).result()
            for _ in range(3)
        )
        sdk.train(trainer)
        expected = sdk.trainer_logprobs(trainer)
        state = trainer.save_state("start").result().path
        doomed = trainer.save_state("doomed").result().path
        links = (
            rest.get_external_weights_urls(trainer.save_weights_external("start").result().path)
            .result()
            .urls
        )
        sampler = trainer.save_weights_and_get_sampling_client().result()

        def upload():
            started = rest.external_weights_upload_start(
                server.model, tinker.LoraConfig(rank=2)
            ).result()
            for name, target in started.urls.items():
                until(functools.partial(is_sent, target, tmp_path / name))
            return rest.external_weights_upload_finish(started.upload_id).result().tinker_path

        def step(client, passed):
            client.optim_step(ADAM).result()
            passed.result()
            return client

        for name in ("adapter_config.json", "adapter_model.safetensors"):
            urllib.request.urlretrieve(links[name], tmp_path / name)
        # Each gives a client or a path that has the trainer's weights.
        calls = [
            lambda: service.create_sampling_client(model_path=state).result(),
            lambda: trainer.create_sampling_client(state).result(),
            lambda: trainer.save_weights_and_get_sampling_client().result(),
            lambda: pickle.loads(pickle.dumps(sampler)),
            lambda: service.create_training_client_from_state(state).result(),
            lambda: service.create_training_client_from_state_with_optimizer(state).result(),
            lambda: step(plain, plain.forward_backward([sdk.datum()], "cross_entropy")),
            lambda: step(custom, custom.forward_backward_custom([sdk.datum()], likelihood)),
            lambda: trainer.save_state("killed").result().path,
            lambda: trainer.save_weights_for_sampler("killed").result().path,
            lambda: trainer.save_weights_external("killed").result().path,
            lambda: rest.copy_weights(state, "project").result(),
            upload,
        ]
        killer = Killer(server)
        killer.loses_replies = loses_replies
        with monkeypatch.context() as patch, ThreadPoolExecutor(len(calls) + 2) as threads:
            patch.setattr(
                AsyncAPIClient,
                "request",
                lambda *arguments, **more: killer.request(*arguments, **more),
            )
            sampled = threads.submit(sdk.sampler_logprobs, sampler)
            newcomer = server.connect()
            created = threads.submit(
                lambda: newcomer.create_lora_training_client(server.model, rank=2).result()
            )
            deleted = rest.delete_checkpoint_from_tinker_path(doomed)
            results = list(threads.map(lambda call: call(), calls))
            sdk.assert_same(sampled.result(), expected)
            deleted.result()

        assert sdk.train(created.result())["unclipped_grad_l2:mean"] > 0
        newcomer.close("success").result()
        for result in results:
            client = (
                service.create_sampling_client(result).result()
                if isinstance(result, str)
                else result
            )
            is_sampler = isinstance(client, tinker.SamplingClient)
            sdk.assert_same(
                sdk.sampler_logprobs(client) if is_sampler else sdk.trainer_logprobs(client),
                expected,
            )
        assert {
            "create_session",
            "create_sampling_session",
            "load_weights",
            "get_info",
            "asample",
        } <= killer.routes
        assert server.starts > 5  # the longest call makes five requests
        assert "Traceback" not in server.log.read_text()
