"""Resuming after the files, the code or the models of a run have changed."""

import datetime
import decimal
import functools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest

import tinsmith
from tests import tiny
from tests.trainer import user_code
from tests.trainer.resume.run_checks import check, outcome, zero_the_end
from tinsmith import UserError
from tinsmith.export.checkpoint import ExportOptions, export_checkpoint
from tinsmith.store.run_folder import python_rows

EXAMPLES = [{"prompt": f"Say {number}", "completion": f"It is {number}"} for number in range(8)]


@pytest.fixture(scope="module")
def original(model_folder, tmp_path_factory):
    config = {
        "model": str(model_folder),
        "device": "cpu",
        "method": "sft",
        "steps": 4,
        "batch_size": 2,
    }
    config |= {"lora": {"rank": 4}, "data": {"train": EXAMPLES}, "eval": {"data": EXAMPLES[:2]}}
    return tinsmith.train(
        config, checkpoints={"interval": 2}, run_dir=tmp_path_factory.mktemp("sft") / "run"
    )


@pytest.fixture
def run(original, tmp_path):
    """A finished run's folder, with checkpoints of steps 2 and 4."""
    return shutil.copytree(original.run_dir, tmp_path / "copy")


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def replace(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("damage", [zero_the_end, halve, Path.unlink])
def test_damage_to_any_file_of_a_checkpoint_leads_to_the_one_before(run, caplog, damage):
    files = [file for file in (run / "checkpoints/step-000004").rglob("*") if file.is_file()]
    assert len(files) >= 5
    for file in files:
        whole = file.read_bytes()
        damage(file)
        caplog.clear()
        assert check(run) == 2
        assert file.name in caplog.text
        file.write_bytes(whole)
    assert check(run) == 4


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("checkpoints/step-000004/state.json", '"drawn": 8', '"drawn": 9'),
        (
            "checkpoints/step-000004/policy/tinsmith.json",
            '"optimizer_steps": 4',
            '"optimizer_steps": 5',
        ),
        (
            "checkpoints/step-000004/policy/adapter_config.json",
            '"lora_alpha": 32',
            '"lora_alpha": 33',
        ),
        ("metrics.jsonl", '"epoch": 0.75', '"epoch": 0.74'),
    ],
)
def test_a_changed_digit_is_noticed(run, name, old, new):
    replace(run / name, old, new)
    assert check(run) == 2


def test_a_run_goes_on_from_an_older_checkpoint_as_if_nothing_had_happened(run, original):
    zero_the_end(run / "checkpoints/step-000004/policy/adapter_model.safetensors")
    for load in (
        tinsmith.evaluate,
        lambda run: check(run, run_dir=run.parent / "new", checkpoint=run),
        lambda run: export_checkpoint(str(run), "", "", run.parent / "out", ExportOptions()),
    ):
        with pytest.raises(
            UserError, match=r"adapter_model\.safetensors is damaged.* Name .*step-000002/policy"
        ):
            load(run)
    assert outcome(tinsmith.train(run)) == outcome(original)
    assert (run / "discarded/1/step-000004/policy/optimizer.safetensors").exists()


def test_an_inherited_template_is_read_from_a_whole_checkpoint(run, tmp_path):
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    source = tinsmith.train(
        run, run_dir=tmp_path / "source", steps=1, chat_template=tmp_path / "own.jinja"
    )
    second = tinsmith.train(run, run_dir=tmp_path / "second", checkpoint=source.run_dir)
    halve(second.checkpoint / "chat_template.jinja")
    assert outcome(tinsmith.train(second.run_dir))[0] == outcome(second)[0]


def test_a_run_with_no_whole_checkpoint_is_refused_and_left_alone(run):
    for file in run.glob("checkpoints/*/policy/optimizer.safetensors"):
        zero_the_end(file)
    before = sorted(run.rglob("*"))
    with pytest.raises(
        UserError, match=r"step-000004: policy: optimizer\.safetensors is damaged.* No older"
    ):
        tinsmith.train(run, steps=5)
    assert sorted(run.rglob("*")) == before


@pytest.mark.parametrize("released", [False, True])
def test_a_log_that_has_lost_rows_leaves_no_unnoticed_hole(run, released):
    if released:
        for step in (2, 4):
            (run / f"checkpoints/step-00000{step}/state.json").write_text(
                json.dumps({"step": step, "drawn": 2 * step})
            )
    log = run / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:3]))
    assert [row["step"] for row in tinsmith.train(run).metrics] == [1, 2, 3, 4]
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    with pytest.raises(
        UserError, match=r"metrics\.jsonl has only 1 of the 4 rows.*accept_changes=true"
    ):
        tinsmith.train(run)
    tinsmith.train(run, accept_changes=True)
    assert [row["step"] for row in tinsmith.train(run, steps=5).metrics] == [1, 5]


def test_a_base_model_may_move_but_not_be_swapped(run, model_folder, tmp_path):
    moved = shutil.copytree(model_folder, tmp_path / "renamed")
    assert len(tinsmith.train(run, model=moved, steps=5).metrics) == 5
    tiny.model(initializer_range=0.2).save_pretrained(moved)
    for load in (check, tinsmith.train, tinsmith.evaluate):
        with pytest.raises(UserError, match="renamed has had its weights replaced"):
            load(run)
    with pytest.raises(UserError, match="a base model with other weights"):
        check(run, model=moved.rename(tmp_path / "other"), accept_changes=True)
    assert check(run, model=model_folder) == 5


def test_an_adapter_from_when_nemotrons_mlps_counted_as_attention_goes_on(run, tmp_path):
    model = tmp_path / "nemotron"
    tiny.model("nemotron_h", layers_block_type=["attention", "mlp"], head_dim=16).save_pretrained(
        model
    )
    tiny.tokenizer().save_pretrained(model)
    straight = tinsmith.train(run, model=model, run_dir=tmp_path / "straight", steps=2)
    old = tinsmith.train(straight.run_dir, run_dir=tmp_path / "old", steps=1)
    replace(old.run_dir / "config.toml", "train_mlp = true", "train_mlp = false")
    manifest = json.loads((old.checkpoint / "tinsmith.json").read_text())
    manifest["spec"]["train_mlp"] = False
    released = {
        key: manifest[key]
        for key in ("format_version", "base_model", "spec", "optimizer_steps", "path")
    }
    (old.checkpoint / "tinsmith.json").write_text(json.dumps(released))

    loss = tinsmith.train(old.run_dir, steps=2).evaluations[-1]["eval/all/loss"]
    assert (
        loss
        == straight.evaluations[-1]["eval/all/loss"]
        == tinsmith.evaluate(old.run_dir)["eval/all/loss"]
    )


def test_a_run_that_stored_the_demos_reward_under_its_former_name_goes_on(config):
    reward = "tinsmith.trainer.demo:reward"
    run = tinsmith.train(config, steps=1, environment={"reward": reward})
    replace(run.run_dir / "config.toml", reward, "tinsmith.trainer.parcels:reward")
    assert len(tinsmith.train(run.run_dir, steps=2).metrics) == 2


def test_a_swapped_teacher_is_noticed(config, model_folder, tmp_path):
    config |= {
        "steps": 1,
        "teacher": {"model": shutil.copytree(model_folder, tmp_path / "teacher")},
    }
    tinsmith.train(config)
    tiny.model(initializer_range=0.2).save_pretrained(tmp_path / "teacher")
    with pytest.raises(UserError, match=r"the weights of teacher\.model are not the same"):
        check(config)


def test_an_edited_reward_is_noticed_until_it_is_accepted(config, tmp_path, monkeypatch):
    def write_reward(value):
        (tmp_path / "edited_reward.py").write_text(f"def reward(reply, row):\n    return {value}\n")
        monkeypatch.delitem(sys.modules, "edited_reward", raising=False)

    config |= {
        "steps": 1,
        "module_path": str(tmp_path),
        "environment": {"reward": "edited_reward:reward"},
    }
    write_reward("0.5")
    folder = tinsmith.train(config).run_dir
    write_reward("0.25")
    with pytest.raises(
        UserError,
        match=r"code of environment\.reward has been edited.*accept_changes=true and more",
    ):
        tinsmith.train(config)
    went_on = tinsmith.train(config, steps=2, accept_changes=True)
    assert [row["reward/mean"] for row in went_on.metrics] == [0.5, 0.25]
    assert check(folder) == 2
    write_reward("0.125")
    with pytest.raises(UserError, match="has been edited"):
        check(folder)
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(
        json.dumps({key: manifest[key] for key in ("format_version", "id", "inputs")})
    )
    assert check(folder) == 2


def test_a_change_that_could_not_take_effect_is_never_accepted(run):
    assert check(run, accept_changes=True, optimizer={"learning_rate": 0.5}) == 4
    with pytest.raises(UserError, match=r"lora\.rank was 4 and is now 8.*weights\.$"):
        check(run, accept_changes=True, lora={"rank": 8})


@pytest.mark.parametrize("deleted", ["", "checkpoints"])
def test_a_run_outlasts_the_one_that_it_started_from(config, run, monkeypatch, deleted):
    monkeypatch.chdir(run.parent)
    config |= {
        "checkpoint": f"{run.name}/",
        "lora": {"rank": 4},
        "algorithm": {"use_kl_loss": True},
    }
    whole = tinsmith.train(config, steps=2, run_dir="whole")
    tinsmith.train(config, steps=1)
    shutil.rmtree(run / deleted)
    resumed = tinsmith.train(config, steps=2)
    assert resumed.metrics[1]["kl/reference"] == pytest.approx(
        whole.metrics[1]["kl/reference"], rel=1e-4
    )
    assert check(config) == check(resumed.run_dir) == 2
    zero_the_end(resumed.run_dir / "frozen/reference/adapter_model.safetensors")
    with pytest.raises(UserError, match=r"frozen/reference: adapter_model\.safetensors is damaged"):
        check(config)


def test_a_checkpoint_that_does_not_fit_is_refused_without_the_weights(config, run, tmp_path):
    adapter = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.model(), adapter).save_pretrained(tmp_path / "peft")
    peft.get_peft_model(tiny.model(hidden_size=48), adapter).save_pretrained(tmp_path / "wide")
    for checkpoint, lora, message in [
        (run, {"rank": 8}, "it has rank = 4, but rank = 8"),
        (run, {"rank": 0}, "it has rank = 4, but rank = 0"),
        (run / "absent", {}, "is not a folder"),
        ("tinker://a/weights/b", {}, "it is on a Tinker server"),
        (tmp_path / "peft", {"rank": 8}, "it has rank = 4, but rank = 8"),
        (tmp_path / "peft", {"train_mlp": True}, "it has train_mlp = false"),
        (tmp_path / "wide", {"rank": 4, "train_mlp": False}, "has shape"),
    ]:
        with pytest.raises(UserError, match=message):
            check(config | {"lora": lora}, checkpoint=checkpoint)
    assert (
        check(config | {"lora": {"rank": 4, "train_mlp": False}}, checkpoint=tmp_path / "peft") == 0
    )


def test_a_run_on_rows_from_python_is_evaluated_by_its_folder(run, original):
    loss = original.evaluations[-1]["eval/all/loss"]
    assert tinsmith.evaluate(run)["eval/all/loss"] == pytest.approx(loss)
    shutil.rmtree(run / python_rows.FOLDER)  # as an earlier release left it
    with pytest.raises(
        UserError, match=r"eval\.data: the rows were given in Python.* Give eval\.data again"
    ):
        tinsmith.evaluate(run)
    assert tinsmith.evaluate(run, eval={"data": EXAMPLES[:2]})["eval/all/loss"] == pytest.approx(
        loss
    )


def constant(reply, row, value=0.0):
    return value


def test_a_runs_folder_never_takes_a_bare_function_for_the_partial_that_was_given(config):
    reward = {"reward": functools.partial(constant, value=0.5)}
    run = tinsmith.train(
        config, steps=1, environment=reward, eval={"data": user_code.ROWS[:1]}
    ).run_dir
    with pytest.raises(
        UserError, match=r"environment\.reward was given as a Python object.*Give it again"
    ):
        tinsmith.evaluate(run)
    assert tinsmith.evaluate(run, environment=reward)["eval/all/reward"] == 0.5
    replace(run / "config.toml", " <object from Python>", "")  # as the release stored it
    assert check(run, environment=reward) == 1


def test_rows_from_python_come_back_as_they_were_or_not_at_all(tmp_path):
    values = [
        (1, [2]),
        {3},
        {4: "\ud800"},
        b"\xff",
        float("nan"),
        decimal.Decimal("0.10"),
        np.eye(2, dtype=np.int8),
    ]
    rows = [
        {
            "values": values,
            "day": datetime.date(2020, 1, 2),
            "file": tmp_path,
            "__tinsmith_type__": "set",
        }
    ]
    python_rows.write_rows(tmp_path, {"plain": rows, "code": [{"grader": user_code.letters}]})
    assert repr(python_rows.read_rows(tmp_path, "plain")) == repr(rows)
    with pytest.raises(UserError, match="a value of type function"):
        python_rows.read_rows(tmp_path, "code")
