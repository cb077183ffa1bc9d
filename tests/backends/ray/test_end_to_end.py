"""`tinsmith serve` and `tinsmith.train` on real Ray: FSDP on one host, and Megatron on two."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import tinsmith
from tests import needs, serving
from tests.backends.ray import hosts, network
from tests.backends.torch import torch_helpers
from tinsmith.core.training import AdamParams, Datum
from tinsmith.core.weights import ModelSpec

TWO_WORKERS = {"workers": 2}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

CUSTOM_LOSS = """
def loss(ops, p, inputs, config):
    return -2 * p * inputs["advantages"]
"""
TRAINING_SCRIPT = """
import json, sys, threading, tinsmith
from tests.trainer import user_code

once = threading.Lock()

def reward(reply, row):
    if row.answer == "2" and once.acquire(blocking=False):
        print("in the second step", flush=True)
        input()
    return user_code.letters(reply, row)

sys.path.append(sys.argv[1])
run = tinsmith.train(json.loads(sys.argv[2]), progress=False, environment={"reward": reward})
print(json.dumps(run.metrics))
"""


def in_one_process(tokens):
    """Returns the log-probabilities that the two steps of `sdk_program` should give."""
    backend = torch_helpers.backend(torch_helpers.base())
    tokens = np.array(tokens)
    data = [
        Datum(
            tokens[:-1],
            {"target_tokens": tokens[1:], "weights": np.ones(len(tokens) - 1, np.float32)},
        )
    ]
    backend.create("", ModelSpec(rank=4, seed=1))
    for _ in range(2):
        torch_helpers.finish(
            backend.forward_backward("", data, torch_helpers.CROSS_ENTROPY, backward=True)
        )
        backend.step("", AdamParams(learning_rate=1e-2))
    return torch_helpers.finish(
        backend.forward_backward("", data, torch_helpers.CROSS_ENTROPY, backward=False)
    ).logprobs[0]


def test_a_server_outlives_a_worker_stays_on_loopback_and_saves_when_it_stops(
    model_folder, tmp_path
):
    needs.modules("tinker")
    from tests.server.sdk import EXAMPLE_TOKENS

    trace = tmp_path / "trace"
    data = tmp_path / "data"
    log = tmp_path / "log"
    flags = ["--base-model", model_folder, "--data-dir", data, "--port", "0", "--backend", "fsdp"]
    flags += ["--snapshot-interval-sec", "-1"]  # Only the stop saves.
    with hosts.host(tmp_path / "home", "strace", "ss") as host, open(log, "w") as errors:
        command = [
            *network.traced(trace),
            *serving.TINSMITH,
            "serve",
            *flags,
            "--backend-config",
            json.dumps(TWO_WORKERS),
        ]
        traced = host.start(*command, stdout=subprocess.PIPE, stderr=errors)
        host.environment |= serving.exported(traced.stdout, log)
        client = host.start(*hosts.program("sdk_program"), model_folder, **PIPES)
        assert client.stdout.readline() == "trained\n", log.read_text()

        workers = host.workers()
        assert len(workers) == 2
        network.assert_listens_only_on_loopback(host)

        workers[0].kill()
        trained, sampled = json.loads(client.communicate("\n")[0])
        np.testing.assert_allclose(trained, in_one_process(EXAMPLE_TOKENS), atol=1e-4)
        np.testing.assert_allclose(sampled, trained, atol=1e-4)

        assert not list(data.glob("journal/**/*.safetensors"))
        os.killpg(psutil.Process(traced.pid).children()[0].pid, signal.SIGTERM)
        # strace lasts as long as any process that the server started.
        assert traced.wait() == 0, log.read_text()
        assert list(data.glob("journal/**/*.safetensors"))
        assert not list(host.home.glob("*ray*"))

    network.assert_called_only_loopback(trace)
    assert log.read_text().count("The workers are started again") == 1
    assert len(log.read_text().splitlines()) < 12, log.read_text()


def test_a_run_on_two_hosts_waits_for_a_lost_node_and_ends_as_in_one_process(
    model_folder, tmp_path, monkeypatch
):
    needs.modules("pydantic", "megatron")
    from tests.trainer import user_code

    plugins = tmp_path / "plugins"  # The workers do not look here.
    plugins.mkdir()
    (plugins / "only_on_the_driver.py").write_text(CUSTOM_LOSS)
    config = {
        "model": str(model_folder),
        "steps": 3,
        "batch_size": 2,
        "lora": {"rank": 4},
        "data": {"train": user_code.ROWS, "shuffle": False},
        "algorithm": {"policy_loss_type": "only_on_the_driver:loss"},
        "rollout": {"n_samples_per_prompt": 4, "max_tokens": 6},
    }
    on_ray = {
        "backend": "megatron",
        "backend_config": TWO_WORKERS,
        "ray_address": network.RAY_ADDRESS,
    }
    log = tmp_path / "log"
    with network.two_nodes(tmp_path) as (first, second), open(log, "w") as errors:
        config_json = json.dumps(config | on_ray | {"run_dir": str(tmp_path / "run")})
        trainer = first.start(
            sys.executable,
            "-c",
            TRAINING_SCRIPT,
            plugins,
            config_json,
            cwd=first.home,
            stderr=errors,
            **PIPES,
        )
        assert trainer.stdout.readline() == "in the second step\n", log.read_text()
        assert len(first.workers()) == len(second.workers()) == 1

        second.kill()
        print(file=trainer.stdin, flush=True)
        hosts.until(lambda: "A node is lost" in log.read_text() or trainer.poll() is not None)
        network.start_node(second, network.SECOND, f"--address={network.RAY_ADDRESS}")
        output = trainer.communicate()[0]
        assert trainer.returncode == 0, log.read_text()
        assert log.read_text().count("The workers are started again") == 1
        hosts.until(lambda: not first.workers() and not second.workers())

    monkeypatch.syspath_prepend(plugins)
    single_process = tinsmith.train(
        config,
        device="cpu",
        run_dir=str(tmp_path / "single"),
        environment={"reward": user_code.letters},
    )
    for name in ("reward/mean", "grad_norm"):
        assert [row[name] for row in json.loads(output)] == pytest.approx(
            [row[name] for row in single_process.metrics], rel=1e-4
        )
