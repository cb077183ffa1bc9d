"""How adapters and full models reach fake vLLM servers."""

import asyncio
import contextlib
import dataclasses
import gc
import json

import numpy as np
import peft
import pytest

from tests import needs, tiny

needs.modules("httpx", "ml_dtypes")

from tests.backends.vllm.fake_server import FakeVllm, eventually
from tests.backends.vllm.helpers import assert_sampled_from, run_now, start_sampling
from tests.conformance.models import Models
from tests.conformance.sampler import request
from tests.store.lora_reference import logprobs
from tinsmith.backends.common.tokenizer import load_tokenizer
from tinsmith.backends.vllm.sampler import VllmSampler
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import PromptScoring
from tinsmith.core.weights import InFlightWeights


def test_an_adapter_that_vllm_cannot_apply_whole_is_merged_or_refused(
    server, connect, models, caplog
):
    server.ignored_layer = "up_proj"
    sampler = connect(server)

    @run_now
    async def _():
        await assert_sampled_from(sampler, models.weights(train_mlp=False))
        assert server.reloads == []
        merged = models.weights(train_unembed=False)
        await assert_sampled_from(sampler, merged)
        assert server.reloads == [0, merged.version]
        assert "it ignores adapters on model.layers.*.mlp.up_proj" in caplog.text
        with pytest.raises(UserError, match=r"up_proj.*ties to its embeddings.*train_unembed"):
            await sampler.sample(models.weights(), request())
        with pytest.raises(
            UserError, match="rank is 33, but vLLM was started with --max-lora-rank 32"
        ):
            await sampler.sample(models.weights(rank=33), request())


@pytest.mark.parametrize(
    ("precision", "named"),
    [
        ({"dtype": "torch.bfloat16"}, "bfloat16"),
        ({"dtype": "torch.float16"}, "float16"),
        ({"quantization": "fp8"}, "fp8"),
    ],
)
def test_an_adapter_is_never_merged_into_weights_that_would_round_it_away(
    server, connect, models, precision, named
):
    server.config["model_config"] |= precision
    server.ignored_layer = "up_proj"
    sampler = connect(server)

    @run_now
    async def _():
        with pytest.raises(
            UserError, match=rf"up_proj.* in {named} would round .*train_mlp set to false.*built-in"
        ):
            await sampler.sample(models.weights(train_unembed=False), request())
        await assert_sampled_from(sampler, models.weights(train_mlp=False))
        assert server.reloads == []
        await assert_sampled_from(sampler, models.weights(rank=0))


def test_a_bfloat16_server_without_lora_is_told_its_flag(server, connect, models):
    server.config["model_config"]["dtype"] = "torch.bfloat16"
    server.config["lora_config"] = None
    with pytest.raises(UserError, match="Either start vLLM with --enable-lora, or"):
        asyncio.run(connect(server).sample(models.weights(train_unembed=False), request()))
    assert server.reloads == []


def test_one_error_gives_the_remedy_for_each_group_of_layers(server, connect, models):
    server.config["model_config"]["dtype"] = "torch.bfloat16"
    server.ignored_layer = "_proj"
    with pytest.raises(
        UserError, match="train_attn set to false and train with train_mlp set to false, or"
    ):
        asyncio.run(connect(server).sample(models.weights(), request()))


def test_an_adapter_lasts_as_long_as_its_weights_and_comes_back_if_it_is_evicted(
    server, connect, models, tmp_path
):
    sampler = connect(server)
    neighbour = connect(server)
    live_weights = [models.weights()]

    def trained_adapters():
        return [name for name in list(server.adapters) if "-v" in name]

    @run_now
    async def _():
        await assert_sampled_from(sampler, live_weights[0])
        server.adapters.clear()
        await assert_sampled_from(sampler, live_weights[0], request(count=8))
        await assert_sampled_from(neighbour, live_weights[0])
        assert len(trained_adapters()) == len(list(tmp_path.glob("*/*-v*"))) == 2
        live_weights.clear()
        gc.collect()
        await eventually(lambda: not trained_adapters() and not list(tmp_path.glob("*/*-v*")))

    sampler.close()
    neighbour.close()
    assert (server.adapters, list(tmp_path.iterdir())) == ({}, [])


def test_full_models_are_served_one_at_a_time_and_the_base_model_is_put_back(
    server, connect, models
):
    sampler = connect(server)
    one = models.weights(1, rank=0)
    two = models.weights(2, rank=0)

    @run_now
    async def _():
        await assert_sampled_from(sampler, two)
        server.streaming.clear()
        work = [start_sampling(sampler, one)]
        await eventually(lambda: server.running)
        work += [start_sampling(sampler, weights) for weights in (two, None, one, two, None, one)]
        await asyncio.sleep(0.1)
        assert len(server.running) == 1
        server.streaming.set()
        await asyncio.gather(*work)

    sampler.close()
    assert server.reloads[:3] == [0, two.version, one.version]
    assert sorted(server.reloads[3:6]) == [0, one.version, two.version]
    assert (server.label, server.weights) == ("default", server.model)


def test_a_server_that_a_reload_corrupts_answers_nobody_until_it_restarts(server, connect, models):
    server.reload_error = 0.5
    sampler = connect(server)
    neighbour = connect(server)
    full = models.weights(rank=0)

    async def assert_refused(client, weights):
        with pytest.raises(UserError, match=r"other answers after it reloaded .* Restart it"):
            await client.sample(weights, request())

    @run_now
    async def _():
        await assert_sampled_from(neighbour, None)
        for client, weights in [(sampler, full), (sampler, None), (neighbour, None)]:
            await assert_refused(client, weights)
        server.reset()
        await assert_refused(sampler, full)
        await assert_sampled_from(sampler, None)

    assert server.reloads == [0]


def test_an_adapter_is_unloaded_though_its_sample_was_cancelled_while_it_loaded(
    server, connect, models
):
    sampler = connect(server)
    live_weights = [models.weights(0), models.weights(1)]

    @run_now
    async def _():
        await assert_sampled_from(sampler, live_weights[0])
        server.loading.clear()
        work = start_sampling(sampler, live_weights[1])
        await eventually(
            lambda: any(
                name.endswith(f"-v{live_weights[1].version}") for name in list(server.adapters)
            )
        )
        work.cancel()
        await asyncio.sleep(0.1)
        server.loading.set()
        await sampler.wait_until_idle()

    sampler.close()
    assert server.adapters == {}


@pytest.mark.parametrize("with_callback", [False, True])
def test_no_token_comes_from_the_wrong_weights(server, connect, models, with_callback):
    server.label = "left-by-a-crash"
    server.weights = "left-v77"
    sampler = connect(server)
    full = models.weights(rank=0)
    seen = []

    @run_now
    async def _():
        await assert_sampled_from(sampler, None)
        await assert_sampled_from(sampler, full)
        server.reset()
        await assert_sampled_from(sampler, full, on_token=seen.append if with_callback else None)
        server.reset()
        stop = load_tokenizer(models.folder, None).token_bytes(42).decode()
        (stopped,) = (await sampler.sample(full, request(stop_strings=(stop,)))).samples
        assert (stopped.stop_reason, stopped.logprobs.tolist()) == ("stop", [-full.version] * 3)

    assert [sampled.logprob for sampled in seen] == [-full.version] * 8 * with_callback
    salts = [body["cache_salt"] for body in server.samples]
    assert salts[0] != salts[1] == salts[2] != salts[3] == salts[4] != salts[5]


@pytest.mark.parametrize("rank", [4, 0])
def test_an_in_flight_sample_moves_on_at_its_next_token(server, connect, models, rank):
    old = models.weights(1, rank)
    new = models.weights(2, rank)
    policy = InFlightWeights(old)

    def on_token(sampled):
        if sampled.token == 41:
            policy.latest = new

    (sample,) = asyncio.run(connect(server).sample(policy, request(), on_token)).samples
    assert (
        sample.versions.tolist()
        == (-sample.logprobs).tolist()
        == [old.version] * 2 + [new.version] * 6
    )
    assert sample.tokens.tolist() == list(range(40, 48))


def test_a_prompt_is_scored_in_one_request_only_while_no_adapted_head_runs(server, connect, models):
    sampler = connect(server)
    lora = models.weights()
    sample_request = dataclasses.replace(
        request(max_tokens=1), scoring=PromptScoring(logprobs=True)
    )

    @run_now
    async def _():
        assert set((await sampler.sample(lora, sample_request)).prompt.logprobs[1:]) == {
            -lora.version
        }
        assert server.scored == []
        server.streaming.clear()
        sampling = start_sampling(sampler, lora)
        await eventually(lambda: server.running)
        scoring = asyncio.create_task(sampler.sample(None, sample_request))
        await asyncio.sleep(0.1)
        server.streaming.set()
        await sampling
        assert set((await scoring).prompt.logprobs[1:]) == {0}
        assert server.scored == [set()]


def test_vllm_gets_the_scale_as_a_plain_alpha_and_both_of_a_layers_stacks_of_experts(tmp_path):
    tiny.model("qwen3_moe").save_pretrained(tmp_path / "moe")
    models = Models(tmp_path / "moe")
    weights = models.weights(rank=4, alpha=3, use_rslora=True, target_modules=("down_proj",))
    with contextlib.closing(FakeVllm(tmp_path / "moe")) as server:
        settings = InferenceSettings(urls=[server.url], lora_base=str(tmp_path))
        sampler = VllmSampler(settings, models.single.info, models.single.metadata, None)
        with contextlib.closing(sampler):
            asyncio.run(assert_sampled_from(sampler, weights))
            (folder,) = tmp_path.glob(f"tinsmith-*/*-v{weights.version}")
            config = json.loads((folder / "adapter_config.json").read_text())
            written = peft.PeftModel.from_pretrained(models.plain(), folder)
    assert (config["r"], config["lora_alpha"], config["use_rslora"]) == (4, 6, False)
    parameters = {name.rpartition(".")[2] for name in config["target_parameters"]}
    assert parameters == {"gate_up_proj", "down_proj"}
    np.testing.assert_allclose(logprobs(written), logprobs(models.plain(weights)), atol=1e-5)
