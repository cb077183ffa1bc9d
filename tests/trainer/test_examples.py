"""The example configs, through the command line and the public API."""

import json
import signal
import sys
from pathlib import Path

import pytest

import tinsmith
from tests import reference
from tests.paths import ROOT
from tests.sandbox.helpers import bwrap  # noqa: F401
from tinsmith import cli

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Runs in an empty folder. Returns the exit status or message, and the output."""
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
    small = [f"model={long_context_model}", "steps=2", "batch_size=2", "lora.rank=2"]
    if file.stem == "distill":
        small += [f"teacher.model={long_context_model}"]
    if file.stem == "tool_agent":
        assert command("train", file.with_stem("tool_agent_warmup"), *small)[0] == 0
        small += ["eval.data=", "eval.interval="]
    if file.stem in ("miniswe", "advisor", "tool_agent"):
        request.getfixturevalue("bwrap")
    if file.stem == "miniswe":
        small += ["batch_size=1", "rollout.n_samples_per_prompt=2", "rollout.max_tokens=4"]
    if file.stem == "gsm8k":
        Path("sums.csv").write_text('question,answer\nWhat is 2 + 2?,"2 + 2 = 4\n#### 4"\n')
        small += ["data.train=sums.csv", "eval.data=sums.csv", "rollout.max_tokens=4"]
    status, output = command("train", file, *small)
    assert (status, "step 2/2" in output) == (0, True)
    assert Path(
        "runs", file.stem, "checkpoints", "step-000002", "policy", "adapter_config.json"
    ).exists()
    assert (
        command("train", f"runs/{file.stem}/config.toml")[0],
        "already finished" in caplog.text,
    ) == (0, True)


def test_eval_needs_no_file_and_keeps_its_replies(command, long_context_model):
    keys = [
        f"model={long_context_model}",
        f"eval.data={ROOT}/examples/data/parcels_test.csv",
        "rollout.max_tokens=2",
    ]
    status, output = command("eval", *keys, "--json", "--trajectories", "replies.jsonl")
    assert (status, json.loads(output)["eval/parcels_test/pass@1"]) == (0, 0)
    assert len(Path("replies.jsonl").read_bytes().splitlines()) == 60
    assert "must be a new file" in command("eval", *keys, "--trajectories", "replies.jsonl")[0]
    assert "pass@1" in command("eval", *keys)[1]
    assert "lacks eval.data" in command("eval", keys[0])[0]


@pytest.mark.real_model
@pytest.mark.usefixtures("command")
def test_asynchronous_grpo_learns_the_demos_task():
    reference.pretrained(MODEL)
    before, after = (
        row["eval/all/pass@1"]
        for row in tinsmith.train(ROOT / "examples/async_grpo.toml").evaluations
    )
    assert after - before >= 0.5
