"""Sampling on the real vLLM, against `transformers`, PEFT and our own trainer."""

import asyncio
import contextlib
import dataclasses

import httpx
import numpy as np
import pytest

from tests import needs, reference, serving, tiny

needs.modules("tinker", "httpx", "psutil")

import tinsmith
from tests.backends.vllm import real_server
from tests.backends.vllm.fake_server import eventually
from tests.conformance.models import Models
from tests.conformance.sampler import PROMPT, SamplerSuite, request, tokens_of
from tests.server import sdk
from tinsmith.backends.vllm.weight_sync import WeightSync
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.sampling import PromptScoring
from tinsmith.launch.engines import open_engine

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """A server of a Llama whose head is tied to its embeddings."""
    with real_server.running(
        real_server.save_model(tmp_path_factory.mktemp("llama")), *real_server.LORA
    ) as server:
        yield server


@pytest.fixture(scope="module")
def models(vllm):
    return Models(vllm.model)


@contextlib.contextmanager
def engine_on(*servers, key=real_server.KEY):
    config = {"urls": [server.url for server in servers]}
    options = ModelOptions(
        str(servers[0].model), "cpu", inference_config=config, inference_api_key=key
    )
    with open_engine(options) as (engine, _):
        yield engine


async def assert_right(engine, models, weights, sample_request=None, on_token=None):
    """Checks the sampled log-probabilities, and the prompt's if the request asks for those."""
    sample_request = sample_request or request(count=2)
    result = await engine.sample(weights, sample_request, on_token)
    plain = models.plain(weights)
    SamplerSuite().assert_own_logprobs(plain, sample_request, result)
    if sample_request.scoring.logprobs:
        expected = reference.continuation_logprobs(
            plain, sample_request.prompt[:1], sample_request.prompt[1:]
        )
        np.testing.assert_allclose(result.prompt.logprobs[1:], expected, rtol=0, atol=1e-4)
    return result


def scoring(**scored):
    return dataclasses.replace(request(PROMPT[:10]), scoring=PromptScoring(logprobs=True, **scored))


class TestConformance(SamplerSuite):
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(vllm):
        with engine_on(vllm) as engine:
            yield engine


def test_a_wrong_key_is_refused_at_the_start(vllm):
    with (
        pytest.raises(UserError, match="--external-inference-api-key"),
        engine_on(vllm, key="another"),
    ):
        pass


def test_the_base_model_is_itself_beside_more_adapters_than_vllm_has_slots_for(vllm, models):
    async def check(engine):
        versions = [None, *(models.weights(seed) for seed in range(4))]
        await asyncio.gather(
            *(assert_right(engine, models, weights, scoring()) for weights in versions)
        )
        for name in vllm.adapters():
            # The sampler may be unloading its start-up check's adapter at the same moment.
            with contextlib.suppress(httpx.HTTPStatusError):
                vllm.ask("POST", "/v1/unload_lora_adapter", lora_name=name)
        assert vllm.adapters() == []
        await asyncio.gather(*(assert_right(engine, models, weights) for weights in versions))

    with engine_on(vllm) as engine:
        asyncio.run(check(engine))
    assert vllm.adapters() == []


def test_weights_that_overflow_fail_alone_and_leave_nothing_behind(vllm, models):
    huge = models.weights()
    for array in huge.tensors.values():
        array *= 1e30

    async def check(engine):
        with pytest.raises(UserError, match="diverged"):
            await engine.sample(huge, request(count=4))
        await assert_right(engine, models, None, request(PROMPT[::-1], 16))

    with engine_on(vllm) as engine:
        asyncio.run(check(engine))


def test_cancelling_stops_the_work_and_a_users_own_prefix_is_cached(vllm):
    async def check(engine):
        before = vllm.count("generation_tokens_total")
        sample = engine.sample(
            None, request(count=4, max_tokens=450), lambda sampled: sample.cancel()
        )
        with pytest.raises(asyncio.CancelledError):
            await sample
        long = request(tiny.tokens(np.random.default_rng(0), 300), max_tokens=1)
        assert [(await engine.sample(None, long)).cached_tokens > 0 for _ in range(2)] == [
            False,
            True,
        ]
        await eventually(lambda: vllm.count("num_requests_running") == 0)
        assert vllm.count("generation_tokens_total") - before < 450

    with engine_on(vllm) as engine:
        asyncio.run(check(engine))


def test_the_sdk_samples_what_it_trained_and_a_killed_server_misleads_nobody(
    vllm, models, tmp_path
):
    flags = (
        "--external-inference-url",
        f"{vllm.url}/v1",
        "--external-inference-api-key",
        real_server.KEY,
    )
    storage = tmp_path / "storage"
    with (
        serving.serve(
            vllm.model, tmp_path / "data", *flags, "--external-inference-lora-base", storage
        ) as server,
        server.connect() as service,
    ):
        for rank in (32, 0):
            trainer = service.create_lora_training_client(server.model, rank=rank).result()
            before = sdk.trainer_logprobs(trainer)
            sdk.train(trainer, 2, learning_rate=3e-3)
            sampler = trainer.save_weights_and_get_sampling_client().result()
            trained = sdk.trainer_logprobs(trainer)
            assert np.abs(trained - before).max() > 0.5
            np.testing.assert_allclose(sdk.sampler_logprobs(sampler), trained, rtol=0, atol=1e-3)
            (sampled,) = sdk.sample(sampler, max_tokens=32, seed=0, stop=[]).result().sequences
            expected = sdk.trainer_logprobs(trainer, sdk.EXAMPLE_TOKENS + sampled.tokens)[
                len(sdk.EXAMPLE_TOKENS) - 1 :
            ]
            np.testing.assert_allclose(sampled.logprobs, expected, rtol=0, atol=1e-3)
            print(
                f"rank {rank}: largest difference {np.abs(sampled.logprobs - expected).max():.1e}"
            )
        assert real_server.KEY not in server.log.read_text()
        assert "Traceback" not in server.log.read_text()
    assert not any(
        real_server.KEY.encode() in file.read_bytes()
        for file in server.data.rglob("*")
        if file.is_file()
    )
    assert vllm.ask("GET", "/weight_info").json()["weight_version"] != "default"
    assert vllm.adapters()

    async def check(engine):
        await assert_right(engine, models, None)

    config = {"urls": [vllm.url], "lora_base": str(storage)}
    options = ModelOptions(
        str(vllm.model), "cpu", inference_config=config, inference_api_key=real_server.KEY
    )
    with open_engine(options) as (engine, _):
        asyncio.run(check(engine))
    assert (vllm.adapters(), list(storage.iterdir())) == ([], [])


def test_a_run_learns(vllm, tmp_path, monkeypatch):
    from tests.trainer import user_code

    monkeypatch.setenv("THE_KEY", real_server.KEY)
    config = {
        "model": str(vllm.model),
        "device": "cpu",
        "run_dir": str(tmp_path),
        "inference_config": {"urls": [vllm.url], "api_key_env": "THE_KEY"},
        "steps": 14,
        "batch_size": 4,
        "lora": {"rank": 4, "train_unembed": True},
        "data": {"train": user_code.ROWS},
        "environment": {"reward": "tests.trainer.user_code:letters"},
        "rollout": {"n_samples_per_prompt": 4, "max_tokens": 6},
        "optimizer": {"learning_rate": 0.02},
    }
    rewards = [step["reward/mean"] for step in tinsmith.train(config, progress=False).metrics]
    print("rewards", np.round(rewards, 2))
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3


def test_work_moves_off_a_killed_replica_which_is_used_again_when_it_is_back(vllm, models):
    lora = models.weights(1)
    full = models.weights(2, rank=0)

    async def check(engine, other):
        requests = [request(PROMPT + shift, 2, 100) for shift in range(2)]
        expected = await asyncio.gather(
            *(assert_right(engine, models, lora, each) for each in requests)
        )
        await asyncio.gather(*(assert_right(engine, models, full, each) for each in requests))
        assert other.ask("GET", "/weight_info").json()["weight_version"] != "default"

        seen = []
        watched = [assert_right(engine, models, lora, each, seen.append) for each in requests]
        work = asyncio.gather(*(engine.sample(lora, each) for each in requests), *watched)
        await eventually(lambda: len(seen) > 20 and other.count("num_requests_running") > 0)
        other.kill()
        assert list(map(tokens_of, (await work)[:2])) == list(map(tokens_of, expected))
        assert len(seen) == 400

        await asyncio.to_thread(other.start)
        vllm.kill()
        for weights in (full, lora, None):
            await assert_right(engine, models, weights)

    with (
        real_server.running(vllm.model, *real_server.LORA) as other,
        engine_on(vllm, other) as engine,
    ):
        asyncio.run(check(engine, other))


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_that_vllm_would_apply_in_part_is_merged_or_refused(tmp_path, caplog, tied):
    """vLLM takes no adapter on Qwen2's head. With this flag, it silently skips the MLP's."""
    folder = real_server.save_model(tmp_path, "qwen2", hidden_size=128, tie_word_embeddings=tied)
    models = Models(folder)

    async def check(engine):
        await assert_right(engine, models, models.weights(train_mlp=False, train_unembed=False))
        assert "merged" not in caplog.text
        if tied:
            with pytest.raises(UserError, match=r"no adapter on lm_head.*train_unembed"):
                await engine.sample(models.weights(), request())
        else:
            await assert_right(engine, models, models.weights())
            assert "ignores adapters on model.layers.*.mlp.gate_proj" in caplog.text
        await assert_right(engine, models, None)

    flags = () if tied else ("--lora-target-modules", "qkv_proj", "o_proj")
    with (
        real_server.running(folder, *real_server.LORA, *flags) as server,
        engine_on(server) as engine,
    ):
        asyncio.run(check(engine))


def test_experts_are_sampled_and_scored_but_never_reloaded_on_a_cpu(tmp_path, monkeypatch):
    folder = real_server.save_model(tmp_path, "qwen3_moe", moe_intermediate_size=32)
    models = Models(folder)

    async def check(engine):
        for weights in (models.weights(), models.weights(rank=0)):
            with pytest.raises(UserError, match="cannot reload experts on a CPU"):
                await engine.sample(weights, request())
        await asyncio.gather(
            *(assert_right(engine, models, None, scoring(top_k=3)) for _ in range(3))
        )

        # Without the check for this known fault, the reload check must catch it.
        monkeypatch.setattr(WeightSync, "_check_can_reload", lambda *_: None)
        for weights in (models.weights(rank=0), None):
            with pytest.raises(UserError, match="other answers after it reloaded"):
                await engine.sample(weights, request())

    with (
        real_server.running(
            folder, "--no-enable-lora", "--max-lora-rank=32", "--max-loras=4"
        ) as server,
        engine_on(server) as engine,
    ):
        asyncio.run(check(engine))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "shape"), [("llama", {}), ("qwen3_moe", {"moe_intermediate_size": 64})]
)
def test_on_a_gpu_each_kind_of_weights_is_sampled_and_scored_beside_the_others(
    tmp_path, caplog, family, shape
):
    """In bf16, an answer need only be much nearer to its own weights than to any others."""
    folder = real_server.save_model(tmp_path, family, hidden_size=128, **shape)
    models = Models(folder)
    sample_request = scoring()
    versions = [
        None,
        models.weights(1),
        models.weights(2, train_unembed=False),
        models.weights(3, rank=0),
    ]
    plain = list(map(models.plain, versions))

    async def check(engine):
        return await asyncio.gather(
            *(engine.sample(weights, sample_request) for weights in versions)
        )

    flags = *real_server.LORA, "--enable-mixed-moe-lora-format"
    with real_server.running(folder, *flags, gpu=True) as server, engine_on(server) as engine:
        results = asyncio.run(check(engine))
    assert "merged" not in caplog.text
    for own, result in enumerate(results):
        tokens = [*sample_request.prompt[1:], *result.samples[0].tokens]
        found = np.concatenate([result.prompt.logprobs[1:], result.samples[0].logprobs])
        gaps = [
            np.abs(
                found - reference.continuation_logprobs(each, sample_request.prompt[:1], tokens)
            ).mean()
            for each in plain
        ]
        assert 3 * gaps.pop(own) < min(gaps)
