"""The example configs, through the command line and the public API."""

import csv
import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import tiny
from tests.paths import ROOT
from tests.sandbox.helpers import bwrap  # noqa: F401
from tinsmith import cli
from tinsmith.core.sampling import Sample
from tinsmith.engine.local_service import LocalSamplingClient

HELD_OUT = ROOT / "examples/data/parcels_test.csv"


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """A function that runs `tinsmith` in an empty folder, and returns its status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tinsmith", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr().out

    return run


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.toml")), ids=lambda file: file.stem)
def test_each_example_runs(command, long_context_model, file, caplog, request):
    overrides = [f"model={long_context_model}", "steps=2", "batch_size=2", "lora.rank=2"]
    if file.stem == "distill":
        overrides += [f"teacher.model={long_context_model}"]
    if file.stem == "tool_agent":
        assert command("train", file.with_stem("tool_agent_warmup"), *overrides)[0] == 0
        overrides += ["eval.data=", "eval.interval="]
    if file.stem in ("miniswe", "advisor", "tool_agent"):
        request.getfixturevalue("bwrap")
    if file.stem == "miniswe":
        overrides += ["batch_size=1", "rollout.n_samples_per_prompt=2", "rollout.max_tokens=4"]
    if file.stem == "gsm8k":
        Path("sums.csv").write_text('question,answer\nWhat is 2 + 2?,"2 + 2 = 4\n#### 4"\n')
        overrides += ["data.train=sums.csv", "eval.data=sums.csv", "rollout.max_tokens=4"]
    status, output = command("train", file, *overrides)
    assert status == 0
    assert "step 2/2" in output
    run_dir = Path("runs", file.stem)
    assert (run_dir / "checkpoints/step-000002/policy/adapter_config.json").exists()
    status, _ = command("train", run_dir / "config.toml")
    assert status == 0
    assert "already finished" in caplog.text


@pytest.fixture
def reply_with(monkeypatch):
    """A function that makes the model give the same reply to every prompt."""

    def set_reply(text):
        tokens = np.array([*tiny.tokenizer().encode(text), tiny.EOS])

        async def sample(self, prompt, params):
            zeros = np.zeros(len(tokens), np.float32)
            return Sample(tokens, zeros, "stop", zeros.astype(np.int64))

        monkeypatch.setattr(LocalSamplingClient, "sample", sample)

    return set_reply


def share_of_held_out_rows(answer):
    with HELD_OUT.open() as file:
        answers = [row["answer"] for row in csv.DictReader(file)]
    assert 0 < answers.count(answer) < len(answers)
    return answers.count(answer) / len(answers)


@pytest.mark.parametrize(("reply", "credit"), [("Monday", 1), ("It is Monday", 0.5)])
def test_the_examples_reward_passes_only_the_bare_answer(
    command, long_context_model, reply_with, reply, credit
):
    reply_with(reply)
    _, output = command(
        "eval", ROOT / "examples/grpo.toml", f"model={long_context_model}", "--json"
    )
    metrics = json.loads(output)
    share = share_of_held_out_rows("Monday")
    assert metrics["eval/parcels_test/reward"] == pytest.approx(share * credit)
    assert metrics["eval/parcels_test/pass@1"] == pytest.approx(share if credit == 1 else 0)


def test_eval_needs_no_file_and_keeps_its_replies(command, long_context_model, reply_with):
    reply_with("Monday")
    keys = [f"model={long_context_model}", f"eval.data={HELD_OUT}"]
    status, output = command("eval", *keys, "--json", "--trajectories", "replies.jsonl")
    assert status == 0
    pass_rate = json.loads(output)["eval/parcels_test/pass@1"]
    assert pass_rate == pytest.approx(share_of_held_out_rows("Monday"))
    assert len(Path("replies.jsonl").read_bytes().splitlines()) == 60
    assert "must be a new file" in command("eval", *keys, "--trajectories", "replies.jsonl")[0]
    assert "pass@1" in command("eval", *keys)[1]
    assert "lacks eval.data" in command("eval", keys[0])[0]
