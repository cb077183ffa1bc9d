"""The memory in `tinsmith check`, and the refusals before loading, on folders with no weights."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
import transformers
from typer.testing import CliRunner

import tinsmith
from tests import tiny
from tinsmith import UserError
from tinsmith.backends.estimate import devices, estimator
from tinsmith.cli.app import app
from tinsmith.core.memory import parse_memory

SFT = ("method=sft", "data.train=chats.jsonl")
RL = ("data.train=sums.csv",)


def save_model(folder, hidden_size, layers):
    transformers.LlamaConfig(
        vocab_size=32_000,
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=2**17,
        dtype="bfloat16",
    ).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """It has 2.2 billion parameters."""
    return save_model(tmp_path_factory.mktemp("large"), 4096, 8)


@pytest.fixture(scope="module")
def colossal(tmp_path_factory):
    """It has 8 trillion parameters, which no machine holds."""
    return save_model(tmp_path_factory.mktemp("colossal"), 2**19, 2)


@pytest.fixture
def check(large, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.csv").write_text("question,answer\n2+2?,4\n3+4?,7\n")
    with (tmp_path / "chats.jsonl").open("w") as file:
        for length in (10, 20, 30, 40_000):
            messages = [
                {"role": "user", "content": "x"},
                {"role": "assistant", "content": "y" * (length - 3)},
            ]
            print(json.dumps({"messages": messages}), file=file)

    def run(*words):
        arguments = ["check", f"model={large}", "--rows", "0", *words]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run


def needs(result, part):
    return float(re.search(rf"^  {part} +([\d.]+) GB", result.stdout, re.MULTILINE)[1])


@pytest.mark.parametrize(
    ("text", "size"),
    [("24GB", 24e9), ("24 gb", 24e9), ("24", 24e9), ("24GiB", 24 * 2**30), ("7.5G", 7.5e9)],
)
def test_a_size_is_read_as_people_write_it(text, size):
    assert parse_memory(text) == size


@pytest.mark.parametrize("text", ["", "0", "-8GB", "nan", "lots", "24GB2", "24000000000", "1e3"])
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match="--memory must be a device's size, such as 24GB"):
        parse_memory(text)


def test_a_gpu_is_estimated_from_a_machine_without_one_for_the_longest_row(check):
    result = check(*SFT, "device=cuda", "backend_config.cuda_graphs=true", "--memory", "24GB")
    assert result.exit_code == 0
    assert (
        "on a GPU of 24.00 GB, in bfloat16, for sequences of up to 40,000 tokens" in result.stdout
    )
    assert needs(result, "weights") == 4.42
    assert "It fits.\nThe longest sequence that fits has" in result.stdout
    assert "No problem found" in result.stdout


@pytest.mark.parametrize(
    ("words", "size", "expected"),
    [
        (SFT, "9GB", {"quantization=nf4", "data.max_length"}),
        ((*SFT, "lora.rank=0"), "24GB", {"lora.rank=32", "backend_config.workers"}),
        ((*SFT, "dtype=float32", "data.max_length=99"), "8GB", {"dtype=bfloat16"}),
        ((*RL, "lora.rank=512"), "12GB", {"lora.rank=64", "lora.train_mlp=false"}),
        ((*RL, "rollout.max_tokens=100000"), "10GB", {"rollout.max_tokens"}),
    ],
)
def test_each_remedy_makes_the_run_fit_when_it_is_pasted(check, words, size, expected):
    result = check(*words, "--memory", size)
    assert result.exit_code == 1
    assert "It does not fit" in result.stdout
    lines = result.stdout.partition("Each of these makes it fit:\n")[2].partition("\n\n")[0]
    assert {setting for setting in expected if setting not in lines} == set()
    for line in lines.splitlines():
        settings = [word for word in line.split() if "=" in word]
        keys = {setting.partition("=")[0] for setting in settings}
        kept = [word for word in words if word.partition("=")[0] not in keys]
        remedied = check(*kept, *settings, "--memory", size)
        assert remedied.exit_code == 0, remedied.stdout


def test_a_critic_and_a_teacher_count_and_a_reference_shares_the_base(check, tmp_path):
    plain = check(*RL, "--memory", "80")
    with_critic = check(*RL, "algorithm.advantage_estimator=gae", "--memory", "80")
    assert needs(with_critic, "optimizer") > 1.7 * needs(plain, "optimizer")
    with_reference = check(*RL, "algorithm.use_kl_loss=true", "--memory", "80")
    assert needs(with_reference, "total") == needs(plain, "total")
    teacher = save_model(tmp_path / "teacher", 4096, 8)
    with_teacher = check(*RL, f"teacher.model={teacher}", "--memory", "80")
    assert needs(with_teacher, "weights") == pytest.approx(2 * needs(plain, "weights"), abs=0.02)


def test_a_check_fails_for_memory_only_on_a_device_that_it_was_given(check, colossal):
    here = check(*RL, f"model={colossal}", "device=cpu")
    assert here.exit_code == 0
    assert "It does not fit" in here.stdout
    assert "No other problem found" in here.stdout
    as_json = check(*RL, "--json", "--memory", "1GB")
    assert (as_json.exit_code, as_json.stdout) == (1, "")
    assert "It does not fit" in as_json.stderr


def test_what_is_not_estimated_is_said(check):
    with_vllm = check(*RL, "inference_config.replicas=1", "--memory", "24")
    assert "The memory of vLLM is not estimated" in with_vllm.stdout
    assert "  cache" not in with_vllm.stdout
    on_cluster = check(*RL, "backend=fsdp", "ray_address=127.0.0.1:1")
    assert "Memory is not estimated: the workers are on a Ray cluster" in on_cluster.stdout
    with pytest.raises(UserError, match="--memory has no effect with server"):
        check(*RL, "server=http://127.0.0.1:1", "--memory", "24")


def test_a_hopeless_run_evaluation_or_server_is_refused_before_its_weights_are_looked_for(
    config, colossal, tmp_path
):
    """Looking for them would fail with another error, as the folder has none."""
    refusal = r"(?s)cannot fit, so no weights were fetched.*weights +32,0"
    with pytest.raises(UserError, match=refusal):
        tinsmith.train(config, model=colossal, progress=False)
    with pytest.raises(UserError, match=refusal):
        tinsmith.evaluate(config, model=colossal, eval={"data": config["data"]["train"]})
    serve = ["serve", "--base-model", colossal, "--device", "cpu", "--port", "0"]
    with pytest.raises(UserError, match=refusal):
        CliRunner().invoke(app, [*serve, "--data-dir", tmp_path / "data"], catch_exceptions=False)


def test_a_doubtful_run_is_warned_and_goes_on(config, monkeypatch, caplog):
    monkeypatch.setattr(devices, "free_memory", lambda _: 1000)
    assert len(tinsmith.train(config, steps=1, progress=False).metrics) == 1
    assert "the run may not fit" in caplog.text


def test_a_model_that_the_estimate_cannot_handle_still_trains(config, monkeypatch, caplog):
    monkeypatch.setattr(estimator, "PlannedModel", lambda *_: {}["num_attention_heads"])
    assert len(tinsmith.train(config, steps=1, progress=False).metrics) == 1
    assert "fit" not in caplog.text


def test_a_remedy_that_contradicts_the_targets_is_left_out_and_the_estimate_is_kept(check):
    result = check(*RL, "lora.rank=512", 'lora.target_modules=["q_proj","up_proj"]', "--memory=6")
    assert result.exit_code == 1
    assert "lora.rank=64" in result.stdout
    assert "train_mlp" not in result.stdout


def test_a_program_that_has_joined_a_cluster_is_not_judged_by_its_own_machine(
    check, colossal, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: True))
    result = check(*RL, f"model={colossal}", "backend=fsdp")
    assert "Memory is not estimated: the workers are on a Ray cluster" in result.stdout


def test_sft_keeps_training_rows_that_the_cache_cannot_hold_and_check_agrees(
    check, config, model_folder, tmp_path, caplog
):
    def row(length):
        reply = {"role": "assistant", "content": "y" * length}
        return {"messages": [{"role": "user", "content": "x"}, reply]}

    run = tinsmith.train(
        {"model": str(model_folder), "run_dir": config["run_dir"], "method": "sft"},
        batch_size=2,
        data={"train": [row(10), row(200)]},
        eval={"data": [row(11), row(201)]},
        backend_config={"kv_cache_tokens": 50},
        progress=False,
    )
    assert run.metrics[0]["tokens"] == 11 + 201  # Each reply has an end of turn.
    assert "eval.data: dropped 1 of 2 rows" in caplog.text

    result = check(*SFT, "backend_config.kv_cache_tokens=50", "--memory", "24")
    assert "for sequences of up to 40,000 tokens" in result.stdout
    assert result.exit_code == 0


def test_only_the_held_out_rows_of_sft_count_in_the_cache(check, tmp_path):
    """A token takes 2 x 8 layers x 8 heads x 128 x 2 bytes."""
    with (tmp_path / "held_out.jsonl").open("w") as file:
        print(json.dumps({"prompt": "z", "completion": "y" * 10_000}), file=file)
    without = needs(check(*SFT, "--memory", "24"), "cache")
    with_rows = needs(check(*SFT, "eval.data=held_out.jsonl", "--memory", "24"), "cache")
    assert with_rows - without == pytest.approx(10_000 * 32_768 / 1e9, abs=0.05)
