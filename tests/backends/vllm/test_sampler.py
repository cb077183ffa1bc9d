"""What the sampler refuses, and how it routes and retries, on fake vLLM servers."""

import asyncio
import dataclasses
import logging
from unittest.mock import Mock

import numpy as np
import pytest

from tests import needs

needs.modules("httpx", "ml_dtypes")

from tests.backends.vllm.fake_server import eventually
from tests.backends.vllm.helpers import assert_sampled_from, run_now, start_sampling
from tests.conformance.sampler import request
from tinsmith.backends.vllm.factory import open_sampler
from tinsmith.backends.vllm.replica import Timeouts
from tinsmith.core.errors import HttpError, UserError
from tinsmith.core.images import Image
from tinsmith.core.options import ModelOptions
from tinsmith.core.sampling import PromptScoring


def other_prompt(token, **more):
    return request(np.array([1, 2, 3, token]), **more)


@pytest.mark.parametrize(
    ("misconfigure", "message"),
    [
        (
            lambda s: setattr(s, "model", "another/model"),
            "serves another/model, but the base model is",
        ),
        (lambda s: s.overrides.update({"/v1/models": (200, {})}), "is not a vLLM server"),
        (lambda s: s.overrides.update({"/v1/models": (401, {})}), "give its key by api_key_env"),
        (
            lambda s: s.overrides.update({"/server_info?config_format=json": (404, {})}),
            "VLLM_SERVER_DEV_MODE=1",
        ),
        (lambda s: s.overrides.update({"/inference/v1/generate": (403, {})}), "--enable-scale-out"),
        (
            lambda s: s.overrides.update({"/v1/load_lora_adapter": (404, {})}),
            "cannot read .* Set lora_base",
        ),
        (
            lambda s: s.details["vllm_env"].update(VLLM_ALLOW_RUNTIME_LORA_UPDATING=False),
            "LORA_UPDATING=1",
        ),
        (
            lambda s: s.config["model_config"].update(logprobs_mode="processed_logprobs"),
            "--logprobs-mode raw_",
        ),
        (lambda s: setattr(s, "second_logprob", -9999.0), "from after top-k"),
        (
            lambda s: s.config["lora_config"].update(max_lora_rank=8),
            "--max-lora-rank (8|32), but .* (8|32)",
        ),
    ],
)
def test_an_unsuitable_server_is_refused_at_the_start(
    servers, connect, tmp_path, misconfigure, message
):
    misconfigure(servers[1])
    with pytest.raises(UserError, match=message):
        connect(*servers)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("sample_request", "message"),
    [
        (request(temperature=2.5), "temperature: vLLM takes 0, or from 0.01 to 2"),
        (request(temperature=0.005), "temperature"),
        (request(np.ones(512, np.int64), max_tokens=1), "max_model_len, 512"),
        (
            dataclasses.replace(request(), top_logprobs=20),
            "topk_sample_logprobs of 20 .* --max-logprobs of 21",
        ),
        (
            dataclasses.replace(request(), scoring=PromptScoring(top_k=25)),
            "topk_prompt_logprobs of 25",
        ),
        (dataclasses.replace(request(), images=[Image(0, b"")]), "images are not offered"),
    ],
)
def test_what_vllm_cannot_do_is_refused_by_name(server, connect, sample_request, message):
    with pytest.raises(UserError, match=message):
        asyncio.run(connect(server).sample(None, sample_request))


def test_a_size_of_the_built_in_sampler_is_said_to_have_no_effect(server, models, tmp_path, caplog):
    options = ModelOptions(
        str(models.folder),
        backend_config={"kv_cache_tokens": 64, "micro_batch_tokens": 64},
        inference_config={"urls": [server.url], "lora_base": str(tmp_path)},
    )
    with open_sampler(options, Mock(backend=models.single), None):
        assert "kv_cache_tokens sizes the built-in sampler" in caplog.text
        assert "micro_batch_tokens" not in caplog.text


def test_a_group_and_an_episode_stay_together_and_new_work_goes_to_the_least_loaded(
    servers, connect
):
    sampler = connect(*servers)

    @run_now
    async def _():
        for server in servers:
            server.streaming.clear()
        group = [
            other_prompt(10, count=2),
            other_prompt(10),
            request(np.array([1, 2, 3, 10, 50, 51])),
        ]
        work = []
        for sample_request, total in zip(
            [*group, *map(other_prompt, (11, 12, 13))], range(2, 8), strict=True
        ):
            work.append(start_sampling(sampler, None, sample_request))
            await eventually(
                lambda total=total: sum(len(server.running) for server in servers) == total
            )
        for server in servers:
            server.streaming.set()
        await asyncio.gather(*work)

    assert [[body["token_ids"][3] for body in server.samples] for server in servers] == [
        [10] * 4,
        [11, 12, 13],
    ]


def test_connections_are_limited_and_cancelling_frees_them(server, connect):
    sampler = connect(server, max_connections=3)

    @run_now
    async def _():
        server.streaming.clear()
        work = start_sampling(sampler, None, request(count=10))
        await eventually(lambda: len(server.running) == 3)
        await asyncio.sleep(0.1)
        work.cancel()
        await eventually(lambda: not server.running)
        assert len(server.samples) == 3
        server.streaming.set()
        await assert_sampled_from(sampler, None)


@pytest.mark.parametrize("death", ["closes", "hangs"])
def test_work_moves_off_a_replica_that_dies_which_is_used_again_later(
    servers, connect, models, caplog, death
):
    caplog.set_level(logging.INFO, "tinsmith")
    first, second = servers
    sampler = connect(*servers, timeouts=Timeouts(poll=0.02, health=1))
    lora = models.weights()
    seen = []

    @run_now
    async def _():
        await assert_sampled_from(sampler, lora)
        home, other = servers if first.samples else (second, first)
        home.streaming.clear()
        work = [start_sampling(sampler, lora), start_sampling(sampler, lora, on_token=seen.append)]
        await eventually(lambda: len(seen) == 3 and len(home.running) == 2)
        if death == "closes":
            home.close()
        else:
            home.healthy.clear()
        await asyncio.gather(*work)
        assert [sampled.token for sampled in seen] == list(range(40, 48))
        assert sorted(len(body["token_ids"]) for body in other.samples) == [40, 43]

        home.reset()
        home.streaming.set()
        if death == "closes":
            home.start()
        else:
            home.healthy.set()
        await eventually(lambda: f"{home.url} is up" in caplog.text)
        home.samples.clear()
        for token in range(2):
            await assert_sampled_from(sampler, lora, other_prompt(token))
        assert len(home.samples) == 1


def test_each_way_of_ending_is_retried_or_refused(server, connect):
    sampler = connect(server)

    @run_now
    async def _():
        server.finish_reasons = ["abort", "error"]
        await assert_sampled_from(sampler, None)
        server.finish_reasons = ["repetition"]
        with pytest.raises(UserError, match="for the reason 'repetition'"):
            await sampler.sample(None, request())
        server.finish_reasons = ["nan"]
        with pytest.raises(UserError, match="diverged"):
            await sampler.sample(None, request())
        server.finish_reasons = ["error"] * 9
        with pytest.raises(HttpError, match=r"failed 4 times.*the engine failed"):
            await sampler.sample(None, request())


def test_an_outage_is_waited_out_for_a_time(server, connect, caplog):
    patient = connect(server)
    hasty = connect(server, timeouts=Timeouts(poll=0.02, outage=0.2))
    server.close()

    @run_now
    async def _():
        waiting = start_sampling(patient)
        with pytest.raises(
            HttpError, match=f"no vLLM server has been usable for 0.2 s: {server.url}"
        ):
            await hasty.sample(None, request())
        await eventually(lambda: "Waiting up to 600 s more" in caplog.text)
        server.config["model_config"]["logprobs_mode"] = "raw_logits"
        server.start()
        await eventually(lambda: "is back, but cannot be used" in caplog.text)
        assert not waiting.done()
        server.config["model_config"]["logprobs_mode"] = "raw_logprobs"
        await waiting
