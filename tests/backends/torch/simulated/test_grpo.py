"""GRPO on the simulated device with default settings: in bf16, and with every start-up check."""

import sys

import numpy as np
import pytest
import tinker

import tinsmith
from benchmarks.simulated.runtime import simulating
from tests import serving, tiny
from tests.trainer import user_code
from tinsmith.backends.torch.kernels import paged_attention

# The server runs with one split of the keys, because the interpreter is slow on each.
SERVER = """
from benchmarks.simulated.runtime import simulating
from tinsmith.backends.torch import factory  # Importing transformers needs the real torch.cuda.
from tinsmith.backends.torch.kernels import paged_attention
from tinsmith.cli import main

paged_attention._MAX_SPLITS = 1
with simulating(20e9, has_values=True):
    main()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model(
        "qwen3", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1
    ).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def train(model, folder, **settings):
    return tinsmith.train(
        {
            "model": model,
            "run_dir": str(folder),
            "steps": 2,
            "batch_size": 1,
            "data": {"train": user_code.ROWS},
        },
        environment={"reward": user_code.letters},
        rollout={"n_samples_per_prompt": 4, "max_tokens": 4},
        **settings,
    )


@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_through_the_trainer(quantization, model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(paged_attention, "_MAX_SPLITS", 1)
    with simulating(20e9, has_values=True) as device:
        run = train(model, tmp_path / "simulated", quantization=quantization)
    warnings = [line for line in caplog.records if line.levelname == "WARNING"]
    assert [line.message for line in warnings if not line.name.startswith("tinsmith.trainer")] == []
    assert device.counts.graph_replays > 0
    assert (device.counts.launches["gemm_4bit"] > 0) == (quantization == "nf4")
    assert all(row["grad_norm"] > 0 and row["gap/mean"] < 0.02 for row in run.metrics)
    assert all(
        row["sampler/prefix_hit_rate"] > 0.6 and row["memory/peak_gb"] > 0 for row in run.metrics
    )
    on_cpu = {"device": "cpu", "dtype": "bfloat16", "quantization": quantization}
    expected = train(model, tmp_path / "cpu", **on_cpu).metrics[0]
    for name in ("reward/mean", "entropy", "grad_norm"):
        assert run.metrics[0][name] == pytest.approx(expected[name], rel=0.02)


def test_through_the_sdk(model, tmp_path):
    command = sys.executable, "-c", SERVER
    with (
        serving.serve(model, tmp_path, "--device", "auto", command=command, forked=False) as server,
        server.connect() as service,
    ):
        trainer = service.create_lora_training_client(model).result()
        prompt = [5, 6, 7]
        sampler = trainer.save_weights_and_get_sampling_client().result()
        params = tinker.SamplingParams(max_tokens=4, seed=0, stop=[])
        replies = sampler.sample(tinker.ModelInput.from_ints(prompt), 2, params).result().sequences
        data = []
        for reply, advantage in zip(replies, (1.0, -1.0), strict=True):
            tokens = [*prompt, *reply.tokens]
            inputs = {
                "logprobs": [0.0, 0.0, *reply.logprobs],
                "advantages": [0.0] * 2 + [advantage] * 4,
            }
            model_input = tinker.ModelInput.from_ints(tokens[:-1])
            data.append(
                tinker.Datum(
                    model_input=model_input, loss_fn_inputs={"target_tokens": tokens[1:], **inputs}
                )
            )
        before = trainer.forward_backward(data, "importance_sampling").result()
        trainer.optim_step(tinker.AdamParams(learning_rate=1e-3)).result()
        after = trainer.forward(data, "importance_sampling").result()
        log = server.log.read_text()
    assert "on cuda:0 in bfloat16" in log
    assert "WARNING" not in log
    for reply, output in zip(replies, before.loss_fn_outputs, strict=True):
        np.testing.assert_allclose(
            output["logprobs"].tolist()[2:], reply.logprobs, rtol=0, atol=0.05
        )
    assert after.metrics["loss:sum"] < before.metrics["loss:sum"] - 0.1
