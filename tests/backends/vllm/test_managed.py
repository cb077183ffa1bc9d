"""The real vLLM, started by Tinsmith on real Ray."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pytest
import torch

from tests import needs, reference, serving, tiny
from tests.backends.ray import hosts, network
from tests.backends.torch.torch_helpers import CROSS_ENTROPY
from tests.backends.vllm import real_server
from tests.conformance.models import Models
from tests.conformance.sampler import SamplerSuite, request
from tinsmith.core.options import ModelOptions
from tinsmith.core.training import AdamParams
from tinsmith.core.weights import ModelSpec, Weights

pytestmark = pytest.mark.vllm

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
TRAINING_SCRIPT = """
import json, sys, threading, tinsmith
from tests.trainer import user_code

once = threading.Lock()

def reward(reply, row):
    if once.acquire(blocking=False):
        print("sampled", flush=True)
        input()
    return user_code.letters(reply, row)

run = tinsmith.train(json.loads(sys.argv[1]), progress=False, environment={"reward": reward})
print(json.dumps(run.metrics))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(real_server.save_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def config():
    needs.modules("ray", "tinker")
    program = real_server.program()

    def make(engine_args=(), **keys):
        small = {"enforce_eager": True, "max_num_seqs": 16, "max_num_batched_tokens": 512}
        return {
            "replicas": 1,
            "executable": program,
            "engine_args": small | dict(engine_args),
            **keys,
        }

    return make


def servers(processes):
    """Returns the `vllm serve` processes among these, by URL."""
    by_url = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if "--enable-scale-out" in words and os.getpgid(process.pid) == process.pid:
                host = words[-2].removeprefix("--host=")
                port = words[-1].removeprefix("--port=")
                by_url[f"http://{host}:{port}"] = process
    return by_url


def key_of(server):
    return {"Authorization": f"Bearer {server.environ()['VLLM_API_KEY']}"}


def get_json(url, server, path):
    return httpx.get(url + path, headers=key_of(server), trust_env=False).json()


def assert_only_the_key_opens(url, server):
    with httpx.Client(base_url=url, trust_env=False) as client:
        routes = client.get("/openapi.json", headers=key_of(server)).json()["paths"]
        assert "/collective_rpc" in routes
        for path in [*routes, "/metrics", "/docs", "/openapi.json"]:
            statuses = {
                client.request(method, path).status_code for method in ("GET", "POST", "OPTIONS")
            }
            assert statuses == {401}, path


@pytest.mark.parametrize(("dtype", "tied"), [("bfloat16", False), ("float32", True)])
def test_an_adapter_on_qwen2s_head_is_applied_as_an_adapter_and_every_route_needs_the_key(
    config, tmp_path, dtype, tied
):
    from tinsmith.launch.engines import open_engine

    folder = real_server.save_model(tmp_path, "qwen2", hidden_size=128, tie_word_embeddings=tied)
    models = Models(folder)
    sample_request = request(count=2)
    adapter = models.weights(rank=32)
    for name in (name for name in adapter.tensors if "lm_head" in name):
        adapter.tensors[name] *= 4  # so that what the head adds stands clear of bfloat16's rounding
    headless = {name: array * ("lm_head" not in name) for name, array in adapter.tensors.items()}
    options = ModelOptions(str(folder), "cpu", dtype, inference_config=config())

    def gap(result, weights):
        plain = models.plain(weights)
        expected = [
            reference.continuation_logprobs(plain, sample_request.prompt, each.tokens)
            for each in result.samples
        ]
        return np.abs(
            np.concatenate(expected) - np.concatenate([each.logprobs for each in result.samples])
        ).max()

    async def main():
        result = await engine.sample(adapter, sample_request)
        error = gap(result, adapter)
        error_without_head = gap(result, Weights(adapter.spec, headless))
        print(dtype, "gap", error, "without the head", error_without_head)
        assert error < (1e-4 if dtype == "float32" else error_without_head / 3)
        assert get_json(url, server, "/weight_info")["weight_version"] == "default"
        if dtype == "float32":
            for weights in (models.weights(rank=0), None, adapter):
                assert gap(await engine.sample(weights, sample_request), weights) < 1e-4

    with open_engine(options) as (engine, _):
        ((url, server),) = servers(psutil.Process().children(recursive=True)).items()
        assert_only_the_key_opens(url, server)
        asyncio.run(main())


def test_a_prompt_longer_than_vllms_default_step_is_sampled_on_a_cpu(config, tmp_path):
    from tinsmith.launch.engines import open_engine

    folder = real_server.save_model(tmp_path, max_position_embeddings=8192)
    sample_request = request(tiny.tokens(np.random.default_rng(0), 5000))
    inference = config() | {"engine_args": {"enforce_eager": True}}

    async def sample():
        return await asyncio.wait_for(engine.sample(None, sample_request), 120)

    with open_engine(ModelOptions(str(folder), "cpu", inference_config=inference)) as (engine, _):
        result = asyncio.run(sample())
    SamplerSuite().assert_own_logprobs(Models(folder).plain(), sample_request, result)


def test_a_server_samples_through_a_crash_stays_on_loopback_and_leaves_nothing_when_killed(
    model, config, tmp_path
):
    from tests.server.sdk import EXAMPLE_TOKENS

    log = tmp_path / "log"
    trace = tmp_path / "trace"
    flags = ["--base-model", model, "--data-dir", tmp_path / "data"]
    flags += ["--port", "0", "--device", "cpu"]
    flags += [
        "--inference-config",
        json.dumps(config({"max_model_len": 40}, lora_base=str(tmp_path / "weights"))),
    ]
    with hosts.host(tmp_path / "home", "strace", "ss") as host, open(log, "w") as errors:
        traced = host.start(
            *network.traced(trace),
            *serving.TINSMITH,
            "serve",
            *flags,
            stdout=subprocess.PIPE,
            stderr=errors,
        )
        host.environment |= serving.exported(traced.stdout, log)
        client = host.start(sys.executable, "-m", "tests.backends.vllm.sdk_program", model, **PIPES)

        def step():
            print(file=client.stdin, flush=True)
            trained, sampled, longest = json.loads(
                client.stdout.readline() or pytest.fail(log.read_text())
            )
            np.testing.assert_allclose(sampled, trained, rtol=0, atol=1e-4)
            assert longest == 40 - len(EXAMPLE_TOKENS)
            return trained

        before = step()
        network.assert_listens_only_on_loopback(host)
        (first,) = servers(host.processes()).values()
        children = first.children(recursive=True)
        next(each for each in children if "EngineCore" in each.name()).kill()
        assert np.abs(np.subtract(step(), before)).max() > 0.01
        assert not {first, *children} & set(host.processes())
        assert "vLLM replica 0 is back" in log.read_text()

        client.communicate()
        psutil.Process(traced.pid).children()[0].kill()
        hosts.until(lambda: not host.processes())
    network.assert_called_only_loopback(trace)


def test_a_run_learns_with_a_replica_on_each_of_two_hosts(model, config, tmp_path):
    from tests.trainer import user_code

    run = {
        "model": model,
        "run_dir": str(tmp_path / "run"),
        "steps": 12,
        "batch_size": 2,
        "lora": {"rank": 4},
        "data": {"train": user_code.ROWS},
        "rollout": {"n_samples_per_prompt": 8, "max_tokens": 6},
        "optimizer": {"learning_rate": 0.02},
        "ray_address": network.RAY_ADDRESS,
        "inference_config": config(replicas=2, lora_base=str(tmp_path / "weights")),
    }
    log = tmp_path / "log"
    with network.two_nodes(tmp_path) as (first, second), open(log, "w") as errors:
        trainer = first.start(
            sys.executable, "-c", TRAINING_SCRIPT, json.dumps(run), stderr=errors, **PIPES
        )
        assert trainer.stdout.readline() == "sampled\n", log.read_text()
        urls = [url for host in (first, second) for url in servers(host.processes())]
        assert [httpx.URL(url).host for url in urls] == [network.FIRST, network.SECOND]

        def get(url):
            return first.run(
                sys.executable,
                "-c",
                f"import httpx; print(httpx.get({url!r}, trust_env=False).text)",
            )

        assert "Unauthorized" in get(f"{urls[1]}/server_info")
        output = trainer.communicate("\n")[0]
        assert trainer.returncode == 0, log.read_text()
        assert not servers(first.processes() + second.processes())
    rewards = [row["reward/mean"] for row in json.loads(output)]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2


@pytest.mark.parametrize("backend", ["torch", "fsdp"])
def test_colocated_sampling_and_training_alternate_and_stay_exact(model, config, backend, device):
    from tinsmith.launch.engines import open_engine

    tolerance = 1e-4 if device == "cpu" else 0.15  # on a GPU vLLM runs in bfloat16
    models = Models(model)
    rng = np.random.default_rng(0)
    data = tiny.supervised(rng, tiny.forest(rng, 6))
    sample_request = request(np.arange(300) % 250 + 1)
    workers = {"workers": 2 if device == "cpu" else 1} if backend == "fsdp" else {}
    options = ModelOptions(
        model, device, "float32", workers, backend=backend, inference_config=config(colocate=True)
    )

    def is_asleep():
        return get_json(url, server, "/is_sleeping")["is_sleeping"]

    async def sample(weights):
        result = await engine.sample(weights, sample_request)
        expected = reference.continuation_logprobs(
            models.plain(weights), sample_request.prompt, result.samples[0].tokens
        )
        np.testing.assert_allclose(result.samples[0].logprobs, expected, rtol=0, atol=tolerance)
        return result

    async def train(name):
        await engine.forward_backward(name, data, CROSS_ENTROPY, backward=True)
        await engine.optim_step(name, AdamParams(learning_rate=3e-3))
        return await engine.publish(name)

    async def main():
        for name, rank in (("adapter", 32), ("whole", 0)):
            await engine.create_model(name, ModelSpec(rank))
            weights = await train(name)
            await sample(weights)
            assert (await sample(weights)).cached_tokens > 0
            assert not is_asleep()
            free = torch.cuda.mem_get_info()[0] if device == "cuda" else None
            await train(name)
            assert is_asleep()
            if free:
                assert torch.cuda.mem_get_info()[0] - free > 0.3 * torch.cuda.mem_get_info()[1]
            # the weights were kept, and the cache was not
            assert (await sample(weights)).cached_tokens == 0

        async def learn(name):
            for _ in range(3):
                await sample(await train(name))

        await asyncio.gather(learn("adapter"), learn("whole"), *(sample(None) for _ in range(3)))
        assert servers(psutil.Process().children(recursive=True)) == {url: server}
        if backend == "torch":  # once is enough, as a start is slow
            await train("whole")
            server.kill()
            await asyncio.gather(sample(await train("whole")), train("adapter"))

    with open_engine(options) as (engine, _):
        ((url, server),) = servers(psutil.Process().children(recursive=True)).items()
        asyncio.run(main())
    assert not servers(psutil.Process().children(recursive=True))
