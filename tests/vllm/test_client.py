"""Routing, changes of weights and failures, on servers that stand in for vLLM."""

import asyncio
import contextlib
import dataclasses
import gc
import logging

import numpy as np
import pytest

from tests import needs

needs.modules("httpx", "ml_dtypes")

from tests.conformance.models import Models
from tests.conformance.sampler import request
from tests.vllm.fake import Fake, eventually
from tinsmith.backends.tokenizer import load_tokenizer
from tinsmith.backends.vllm.replica import Patience
from tinsmith.backends.vllm.sampler import VllmSampler
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.core.errors import Refusal, UserError
from tinsmith.core.images import Image
from tinsmith.core.sampling import PromptScoring
from tinsmith.core.weights import InFlight

QUICK = Patience(poll=0.02)


@pytest.fixture(scope="module")
def models(model_folder):
    return Models(model_folder)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def servers(model_folder, stack):
    return [stack.enter_context(contextlib.closing(Fake(model_folder))) for _ in range(2)]


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture
def connect(models, stack, tmp_path):
    tokenizer = load_tokenizer(models.folder, None)

    def connect(*servers, patience=QUICK, **settings):
        settings = InferenceSettings([each.url for each in servers], lora_base=str(tmp_path), **settings)
        sampler = VllmSampler(settings, models.single.info, models.single.anatomy, tokenizer, patience=patience)
        return stack.enter_context(contextlib.closing(sampler))

    return connect


def in_loop(work):
    asyncio.run(work())


async def assert_from(sampler, weights, asked=None, watch=None):
    asked = asked or request()
    result = await sampler.sample(weights, asked, watch)
    for sample in result.samples:
        assert sample.tokens.tolist() == [len(asked.prompt) + index for index in range(asked.params.max_tokens)]
        assert set(sample.logprobs) == {-weights.version if weights else 0}


def begin(sampler, weights=None, asked=None, watch=None):
    return asyncio.create_task(assert_from(sampler, weights, asked, watch))


def other_prompt(token, **more):
    return request(np.array([1, 2, 3, token]), **more)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: setattr(s, "model", "another/model"), "serves another/model, but the base model is"),
        (lambda s: s.overrides.update({"/v1/models": (200, {})}), "is not a vLLM server"),
        (lambda s: s.overrides.update({"/v1/models": (401, {})}), "give its key by api_key_env"),
        (lambda s: s.overrides.update({"/server_info?config_format=json": (404, {})}), "VLLM_SERVER_DEV_MODE=1"),
        (lambda s: s.overrides.update({"/inference/v1/generate": (403, {})}), "--enable-scale-out"),
        (lambda s: s.overrides.update({"/v1/load_lora_adapter": (404, {})}), "cannot read .* Set lora_base"),
        (lambda s: s.details["vllm_env"].update(VLLM_ALLOW_RUNTIME_LORA_UPDATING=False), "LORA_UPDATING=1"),
        (lambda s: s.config["model_config"].update(logprobs_mode="processed_logprobs"), "--logprobs-mode raw_"),
        (lambda s: setattr(s, "second_logprob", -9999.0), "from after top-k"),
        (lambda s: s.config["lora_config"].update(max_lora_rank=8), "--max-lora-rank (8|32), but .* (8|32)"),
    ],
)
def test_an_unfit_server_is_refused_at_the_start(servers, connect, tmp_path, spoil, message):
    spoil(servers[1])
    with pytest.raises(UserError, match=message):
        connect(*servers)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (request(temperature=2.5), "temperature: vLLM takes 0, or from 0.01 to 2"),
        (request(temperature=0.005), "temperature"),
        (request(np.ones(512, np.int64), max_tokens=1), "max_model_len, 512"),
        (dataclasses.replace(request(), top_logprobs=20), "topk_sample_logprobs of 20 .* --max-logprobs of 21"),
        (dataclasses.replace(request(), scoring=PromptScoring(top_k=25)), "topk_prompt_logprobs of 25"),
        (dataclasses.replace(request(), images=[Image(0, b"")]), "images are not offered"),
    ],
)
def test_what_vllm_cannot_do_is_refused_by_name(server, connect, asked, message):
    with pytest.raises(UserError, match=message):
        asyncio.run(connect(server).sample(None, asked))


def test_an_adapter_that_vllm_cannot_apply_whole_is_merged_or_refused(server, connect, models, caplog):
    server.ignored = "up_proj"
    sampler = connect(server)

    @in_loop
    async def _():
        await assert_from(sampler, models.weights(train_mlp=False))
        assert server.reloads == []
        await assert_from(sampler, merged := models.weights(train_unembed=False))
        assert server.reloads == [merged.version]
        assert "it ignores adapters on model.layers.*.mlp.up_proj" in caplog.text
        with pytest.raises(UserError, match=r"up_proj.*ties to its embeddings.*train_unembed"):
            await sampler.sample(models.weights(), request())
        with pytest.raises(UserError, match="rank is 33, but vLLM was started with --max-lora-rank 32"):
            await sampler.sample(models.weights(rank=33), request())


def test_an_adapter_lasts_as_long_as_its_weights_and_comes_back_if_it_is_evicted(server, connect, models, tmp_path):
    sampler, neighbour, kept = connect(server), connect(server), [models.weights()]

    def ours():
        return [name for name in list(server.adapters) if "-v" in name]

    @in_loop
    async def _():
        await assert_from(sampler, kept[0])
        server.adapters.clear()
        await assert_from(sampler, kept[0], request(count=8))
        await assert_from(neighbour, kept[0])
        assert len(ours()) == len(list(tmp_path.glob("*/*-v*"))) == 2
        kept.clear()
        gc.collect()
        await eventually(lambda: not ours() and not list(tmp_path.glob("*/*-v*")))

    sampler.close()
    neighbour.close()
    assert (server.adapters, list(tmp_path.iterdir())) == ({}, [])


def test_whole_weights_take_turns_and_the_base_model_is_put_back(server, connect, models):
    sampler, one, two = connect(server), models.weights(1, rank=0), models.weights(2, rank=0)

    @in_loop
    async def _():
        await assert_from(sampler, two)
        server.flowing.clear()
        work = [begin(sampler, one)]
        await eventually(lambda: server.running)
        work += [begin(sampler, weights) for weights in (two, None, one, two, None, one)]
        await asyncio.sleep(0.1)
        assert len(server.running) == 1
        server.flowing.set()
        await asyncio.gather(*work)

    sampler.close()
    assert server.reloads[:2] == [two.version, one.version]
    assert sorted(server.reloads[2:5]) == [0, one.version, two.version]
    assert (server.label, server.weights) == ("default", server.model)


@pytest.mark.parametrize("watched", [False, True])
def test_no_token_comes_from_the_wrong_weights(server, connect, models, watched):
    server.label, server.weights = "left-by-a-crash", "left-v77"
    sampler, full, seen = connect(server), models.weights(rank=0), []

    @in_loop
    async def _():
        await assert_from(sampler, None)
        await assert_from(sampler, full)
        server.forget()
        await assert_from(sampler, full, watch=seen.append if watched else None)
        server.forget()
        stop = load_tokenizer(models.folder, None).token_bytes(42).decode()
        (stopped,) = (await sampler.sample(full, request(stop_strings=(stop,)))).samples
        assert (stopped.stop_reason, stopped.logprobs.tolist()) == ("stop", [-full.version] * 3)

    assert [drawn.logprob for drawn in seen] == [-full.version] * 8 * watched
    salts = [body["cache_salt"] for body in server.samples]
    assert salts[0] != salts[1] == salts[2] != salts[3] == salts[4] != salts[5]


@pytest.mark.parametrize("rank", [4, 0])
def test_an_in_flight_sample_moves_on_at_its_next_token(server, connect, models, rank):
    old, new = models.weights(1, rank), models.weights(2, rank)
    policy = InFlight(old)

    def watch(drawn):
        if drawn.token == 41:
            policy.latest = new

    (sample,) = asyncio.run(connect(server).sample(policy, request(), watch)).samples
    assert sample.versions.tolist() == (-sample.logprobs).tolist() == [old.version] * 2 + [new.version] * 6
    assert sample.tokens.tolist() == list(range(40, 48))


def test_a_prompt_is_scored_in_one_pass_only_while_no_adapted_head_runs(server, connect, models):
    sampler, lora = connect(server), models.weights()
    asked = dataclasses.replace(request(max_tokens=1), scoring=PromptScoring(logprobs=True))

    @in_loop
    async def _():
        assert set((await sampler.sample(lora, asked)).prompt.logprobs[1:]) == {-lora.version}
        assert server.scored == []
        server.flowing.clear()
        sampling = begin(sampler, lora)
        await eventually(lambda: server.running)
        scoring = asyncio.create_task(sampler.sample(None, asked))
        await asyncio.sleep(0.1)
        server.flowing.set()
        await sampling
        assert set((await scoring).prompt.logprobs[1:]) == {0}
        assert server.scored == [set()]


def test_a_group_and_an_episode_stay_together_and_new_work_goes_to_the_least_loaded(servers, connect):
    sampler = connect(*servers)

    @in_loop
    async def _():
        for each in servers:
            each.flowing.clear()
        group = [other_prompt(10, count=2), other_prompt(10), request(np.array([1, 2, 3, 10, 50, 51]))]
        work = []
        for asked, total in zip([*group, *map(other_prompt, (11, 12, 13))], range(2, 8), strict=True):
            work.append(begin(sampler, None, asked))
            await eventually(lambda total=total: sum(len(each.running) for each in servers) == total)
        for each in servers:
            each.flowing.set()
        await asyncio.gather(*work)

    assert [[body["token_ids"][3] for body in each.samples] for each in servers] == [[10] * 4, [11, 12, 13]]


def test_connections_are_limited_and_cancelling_frees_them(server, connect):
    sampler = connect(server, max_connections=3)

    @in_loop
    async def _():
        server.flowing.clear()
        work = begin(sampler, None, request(count=10))
        await eventually(lambda: len(server.running) == 3)
        await asyncio.sleep(0.1)
        work.cancel()
        await eventually(lambda: not server.running)
        assert len(server.samples) == 3
        server.flowing.set()
        await assert_from(sampler, None)


@pytest.mark.parametrize("death", ["closes", "hangs"])
def test_work_moves_off_a_replica_that_dies_which_is_used_again_later(servers, connect, models, caplog, death):
    caplog.set_level(logging.INFO, "tinsmith")
    first, second = servers
    sampler, lora, seen = connect(*servers, patience=Patience(poll=0.02, health=1)), models.weights(), []

    @in_loop
    async def _():
        await assert_from(sampler, lora)
        home, other = servers if first.samples else (second, first)
        home.flowing.clear()
        work = [begin(sampler, lora), begin(sampler, lora, watch=seen.append)]
        await eventually(lambda: len(seen) == 3 and len(home.running) == 2)
        home.close() if death == "closes" else home.healthy.clear()
        await asyncio.gather(*work)
        assert [drawn.token for drawn in seen] == list(range(40, 48))
        assert sorted(len(body["token_ids"]) for body in other.samples) == [40, 43]

        home.forget()
        home.flowing.set()
        home.start() if death == "closes" else home.healthy.set()
        await eventually(lambda: f"{home.url} is up" in caplog.text)
        home.samples.clear()
        for token in range(2):
            await assert_from(sampler, lora, other_prompt(token))
        assert len(home.samples) == 1


def test_each_way_of_ending_is_retried_or_refused(server, connect):
    sampler = connect(server)

    @in_loop
    async def _():
        server.endings = ["abort", "error"]
        await assert_from(sampler, None)
        server.endings = ["repetition"]
        with pytest.raises(UserError, match="for the reason 'repetition'"):
            await sampler.sample(None, request())
        server.endings = ["nan"]
        with pytest.raises(UserError, match="diverged"):
            await sampler.sample(None, request())
        server.endings = ["error"] * 9
        with pytest.raises(Refusal, match=r"failed 4 times.*the engine failed"):
            await sampler.sample(None, request())


def test_an_outage_is_waited_out_for_a_time(server, connect, caplog):
    patient, hasty = connect(server), connect(server, patience=Patience(poll=0.02, outage=0.2))
    server.close()

    @in_loop
    async def _():
        waiting = begin(patient)
        with pytest.raises(Refusal, match=f"no vLLM server has been usable for 0.2 s: {server.url}"):
            await hasty.sample(None, request())
        await eventually(lambda: "Waiting up to 600 s more" in caplog.text)
        server.config["model_config"]["logprobs_mode"] = "raw_logits"
        server.start()
        await eventually(lambda: "is back, but cannot be used" in caplog.text)
        assert not waiting.done()
        server.config["model_config"]["logprobs_mode"] = "raw_logprobs"
        await waiting
