"""A run that is stopped, moved or given another config, and then resumed."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import tomli_w

import tinsmith
from tests import forking, serving
from tests.data.sample_rows import load_examples, load_rows
from tests.paths import ROOT
from tests.trainer import user_code
from tests.trainer.resume.run_checks import outcome
from tinsmith import UserError
from tinsmith.data.sources import DataSource
from tinsmith.engine.local_service import LocalSamplingClient, LocalTrainingClient
from tinsmith.store.run_folder.folder import ResumePoint, RunFolder
from tinsmith.store.run_folder.layout import find_policy
from tinsmith.trainer.data.stream import digest_rows


def trained_rows(run):
    """Returns, for each step, the answers of the rows that it trained on."""
    answers_by_step = []
    for file in sorted(run.run_dir.glob("trajectories/step-*")):
        answers = {json.loads(line)["answer"] for line in file.read_bytes().splitlines()}
        answers_by_step.append(sorted(answers))
    return answers_by_step


def stop_in_step_three(config, file, signal_name):
    """Trains in a process that signals itself. Returns its exit status and its last checkpoint."""
    file.write_text(tomli_w.dumps(config))
    environment = os.environ | {"SIGNAL": signal_name, "AT": "5"}
    process = forking.run([*serving.TINSMITH, "train", file], env=environment, cwd=ROOT)
    assert "Traceback" not in process.stderr
    checkpoints = [folder.name for folder in Path(config["run_dir"]).glob("checkpoints/*")]
    return process.returncode, max(checkpoints, default=None)


@pytest.mark.parametrize(
    ("name", "interval", "status"), [("SIGKILL", 1, -signal.SIGKILL), ("SIGINT", 10, 130)]
)
def test_a_synchronous_run_that_is_stopped_equals_one_that_is_not(
    config, tmp_path, name, interval, status
):
    config |= {
        "environment": {"reward": "tests.trainer.user_code:signalling"},
        "checkpoints": {"interval": interval},
    }
    config |= {
        "algorithm": {"advantage_estimator": "gae"},
        "eval": {"data": user_code.ROWS[:2], "interval": 1},
    }
    assert stop_in_step_three(config, tmp_path / "run.toml", name) == (status, "step-000002")
    resumed = tinsmith.train(tmp_path / "run.toml")
    uninterrupted = tinsmith.train(config, run_dir=tmp_path / "straight")
    assert outcome(resumed) == outcome(uninterrupted)
    assert [row["step"] for row in resumed.evaluations] == [0, 1, 2, 3, 4]


def test_an_asynchronous_run_that_is_stopped_with_work_in_flight_trains_each_prompt_once(config):
    async def stopped_after_one_step():
        sampled_ahead = asyncio.Event()

        async def reward(reply, row):
            if row.answer in "23" and not run.cancelling():
                await asyncio.Event().wait()
            if row.answer == "4":
                sampled_ahead.set()
            return user_code.letters(reply, row)

        reward.__qualname__ = "letters"
        reward.__module__ = user_code.__name__
        run = asyncio.create_task(
            tinsmith.train_async(config, max_staleness=1, environment={"reward": reward})
        )
        await sampled_ahead.wait()
        run.cancel()
        await asyncio.wait([run])

    asyncio.run(stopped_after_one_step())
    assert [each.name for each in Path(config["run_dir"]).glob("checkpoints/*")] == ["step-000001"]
    assert trained_rows(tinsmith.train(config, max_staleness=1)) == [
        ["0", "1"],
        ["2", "3"],
        ["4", "5"],
        ["6", "7"],
    ]


def test_a_save_that_fails_halfway_leaves_the_one_before_it(config, tmp_path, monkeypatch):
    config |= {"checkpoints": {"interval": 2, "keep": 1}}
    save = LocalTrainingClient.save

    async def failing(self, folder):
        await save(self, folder)
        if json.loads((folder.parent / "state.json").read_text())["step"] == 4:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(LocalTrainingClient, "save", failing)
        with pytest.raises(UserError, match="No space left"):
            tinsmith.train(config)
    folder = Path(config["run_dir"])
    shutil.copytree(
        folder / "checkpoints" / "step-000002", folder / "checkpoints" / "killed.partial"
    )
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    assert outcome(tinsmith.train(config)) == outcome(
        tinsmith.train(config, run_dir=tmp_path / "straight")
    )
    assert [each.name for each in folder.glob("checkpoints/*")] == ["step-000004"]
    discarded = (folder / "discarded/1/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in discarded] == [3, 4]


def test_an_error_before_the_weights_change_loses_no_step(config):
    calls = []

    def late(group):
        calls.append(group)
        return [each.reward / (len(calls) < 5) for each in group]

    with pytest.raises(UserError, match=r"ZeroDivisionError.*test_resume.py, line"):
        tinsmith.train(config, algorithm={"advantage_estimator": late})
    assert [each.name for each in Path(config["run_dir"]).glob("checkpoints/*")] == ["step-000002"]


def test_a_fault_of_the_sampler_stops_the_run_and_uses_up_no_row(config, monkeypatch):
    sample = LocalSamplingClient.sample
    calls = []

    async def failing(self, prompt, params):
        calls.append(prompt)
        if len(calls) == 12:
            raise UserError("the sampler is gone")
        return await sample(self, prompt, params)

    monkeypatch.setattr(LocalSamplingClient, "sample", failing)
    with pytest.raises(UserError, match="the sampler is gone"):
        tinsmith.train(config)
    assert [row["rollouts/failed"] for row in tinsmith.train(config).metrics] == [0] * 4


def test_a_run_that_has_moved_is_resumed_and_evaluated_where_it_is(config, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, user_code.ROWS)))
    files = {
        "data.train": tmp_path / "rows.jsonl",
        "eval.data": tmp_path / "rows.jsonl",
        "eval.n_samples_per_prompt": 8,
    }
    moved = tinsmith.train(config, **files, steps=1).run_dir.rename(tmp_path / "moved")
    run = tinsmith.train(moved / "config.toml", steps=3)
    assert (run.run_dir, [row["step"] for row in run.evaluations]) == (moved, [0, 1, 3])
    assert tinsmith.evaluate(moved)["eval/all/reward"] == run.evaluations[-1]["eval/all/reward"]
    assert (
        tinsmith.evaluate(moved, checkpoint=None)["eval/all/reward"]
        == run.evaluations[0]["eval/all/reward"]
    )
    evaluation = {"n_samples_per_prompt": 16, "pass_threshold": 1}
    assert "eval/all/pass@16" in tinsmith.train(moved, eval=evaluation).evaluations[-1]


def test_the_reference_stays_the_same_when_the_run_that_it_came_from_goes_on(config, tmp_path):
    first = tinsmith.train(config, steps=1, checkpoints={"keep": 1})
    second = config | {"checkpoint": first.run_dir, "algorithm": {"use_kl_loss": True}}
    uninterrupted = tinsmith.train(second, run_dir=tmp_path / "uninterrupted", steps=2)
    tinsmith.train(second, run_dir=tmp_path / "stopped", steps=1)
    tinsmith.train(config, steps=3, checkpoints={"keep": 1})
    resumed = tinsmith.train(second, run_dir=tmp_path / "stopped", steps=2)
    assert resumed.metrics[1]["kl/reference"] == pytest.approx(
        uninterrupted.metrics[1]["kl/reference"], rel=1e-4
    )


def test_a_changed_config_is_noticed(config, tmp_path):
    first = tinsmith.train(config, steps=2)
    for overrides, message in [
        ({"optimizer.learning_rate": 0.5}, "optimizer.learning_rate was 0.02 and is now 0.5"),
        ({"data.train": user_code.ROWS[1:]}, "contents of data.train"),
        ({"steps": 1}, "already at step 2"),
    ]:
        with pytest.raises(UserError, match=message):
            tinsmith.train(config, **overrides)
    assert tinsmith.train(config, steps=2).metrics == first.metrics
    longer = tinsmith.train(config, steps=3, eval={"data": user_code.ROWS}, rollout={"timeout": 99})
    assert longer.metrics[:-1] == first.metrics

    scheduled = {"run_dir": tmp_path / "scheduled", "optimizer.schedule": "linear"}
    tinsmith.train(config, **scheduled, steps=1)
    with pytest.raises(UserError, match="steps was 1 and is now 2"):
        tinsmith.train(config, **scheduled, steps=2)


def test_a_folder_that_is_not_ours_or_is_in_use_is_left_alone(config, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match="not a run's folder"):
        tinsmith.train(config, run_dir=tmp_path)
    locked = RunFolder(Path(config["run_dir"]))
    with pytest.raises(UserError, match="another run is using"):
        tinsmith.train(config)
    locked.close()


def test_the_digest_that_run_folders_store_stays_the_same():
    asked = {"role": "user", "content": "Who?"}
    rows = load_rows(DataSource(source=[{"question": "Who?", "answer": "007"}]))
    examples = load_examples(
        DataSource(source=[{"messages": [asked]}, {"input_ids": [1, 2], "loss_mask": [0, 1]}])
    )
    assert (
        digest_rows([rows, examples])
        == "8d72ea3b738ca73822bb6e5102dde147dca49ad8b1080b9770ec55d1a26d54a1"
    )


def test_a_run_folder_of_the_first_format_opens(tmp_path):
    checkpoint = tmp_path / "checkpoints" / "step-000002"
    checkpoint.mkdir(parents=True)
    (checkpoint / "state.json").write_text('{"step":2,"drawn":5}\n')
    (tmp_path / "run.json").write_text(
        '{"format_version": 1, "id": "ab", "inputs": {"data.train": "cd"}}'
    )
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward/mean": 0.5}\n')
    folder = RunFolder(tmp_path)
    assert (folder.resume_point, folder.rows("metrics")) == (
        ResumePoint(2, 5, checkpoint),
        [{"step": 1, "reward/mean": 0.5}],
    )
    assert find_policy(str(tmp_path)) == str(checkpoint / "policy")
    folder.begin("", {})
    assert (folder.manifest.format_version, folder.manifest.id) == (2, "ab")
    folder.close()
    (tmp_path / "run.json").write_text('{"format_version": 3, "name": "ab"}')
    with pytest.raises(UserError, match="format version 3"):
        RunFolder(tmp_path)


@pytest.mark.parametrize(
    "row", ['{"step": "2"}', '{"step": Infinity}', '{"step": null}', "{}", "2", "{"]
)
def test_a_row_of_a_log_whose_step_is_no_number_is_named(tmp_path, row):
    (tmp_path / "run.json").write_text('{"format_version": 1, "id": "ab"}')
    (tmp_path / "metrics.jsonl").write_text(f'{{"step": 1}}\n{row}\n')
    with (
        contextlib.closing(RunFolder(tmp_path)) as folder,
        pytest.raises(UserError, match=r"metrics\.jsonl, line 2"),
    ):
        folder.begin("", {})
