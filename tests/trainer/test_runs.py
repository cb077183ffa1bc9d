"""Whole runs on a tiny model, through the public API."""

import asyncio
import json
import statistics
import sys

import peft
import pytest
import tinker

import tinsmith
from tests import reference, serving
from tests.trainer import user_code
from tinsmith import UserError

CHAT = [{"role": "user", "content": "Name a metal"}, {"role": "assistant", "content": "tin"}]
SFT = {"method": "sft", "environment": None, "rollout": None}


def reward_gain(run):
    """Returns how much the mean reward rose from the first three steps to the last three."""
    rewards = [row["reward/mean"] for row in run.metrics]
    return statistics.mean(rewards[-3:]) - statistics.mean(rewards[:3])


def read_jsonl(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {
            "max_staleness": 2,
            "algorithm.policy_loss_type": "cispo",
            "optimizer.learning_rate": 5e-3,
            "steps": 24,
        },
        {"algorithm.advantage_estimator": "gae", "critic.learning_rate": 1e-3},
        {"lora": {"rank": 0, "train_unembed": None}, "optimizer.learning_rate": 5e-3},
    ],
    ids=["grpo", "async", "ppo", "full"],
)
def test_reward_rises(config, overrides):
    run = tinsmith.train(config | {"steps": 14}, batch_size=4, **overrides)
    assert reward_gain(run) > 0.3
    assert max(row["staleness/max"] for row in run.metrics) == overrides.get("max_staleness", 0)


@pytest.mark.parametrize(
    "algorithm",
    [
        {"advantage_estimator": user_code.against_the_group},
        {"policy_loss_type": "tests.trainer.user_code:backwards"},
    ],
)
def test_a_users_advantage_or_loss_is_what_trains(config, algorithm):
    """Both turn the gradient round, so the model learns to lower its reward."""
    penalty = {"reward": lambda reply, row: -user_code.letters(reply, row)}
    assert (
        reward_gain(
            tinsmith.train(config, steps=14, batch_size=4, algorithm=algorithm, environment=penalty)
        )
        < -0.3
    )


def test_the_run_folder(config, model_folder):
    evaluation = {
        "data": [{"source": user_code.ROWS[:3], "data_source": "few"}],
        "interval": 3,
        "n_samples_per_prompt": 16,
    }
    evaluation["pass_threshold"] = 1
    run = tinsmith.train(config, eval=evaluation, checkpoints={"interval": 1, "keep": 2})
    assert run.metrics == read_jsonl(run.run_dir / "metrics.jsonl")
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    for row in run.metrics:
        assert {
            "reward/mean",
            "length/mean",
            "entropy",
            "grad_norm",
            "staleness/max",
            "time/sample",
        } <= row.keys()
        assert row["gap/mean"] < 1e-4
    assert [row["step"] for row in run.evaluations if "eval/few/pass@2" in row] == [0, 3, 4]
    assert sorted(each.name for each in run.run_dir.glob("checkpoints/*")) == [
        "step-000003",
        "step-000004",
    ]
    last = read_jsonl(run.run_dir / "trajectories" / "step-000004.jsonl")
    assert statistics.mean(each["reward"] for each in last) == pytest.approx(
        run.metrics[-1]["reward/mean"]
    )
    assert all(
        user_code.letters(each["messages"][-1]["content"], None) == each["reward"] for each in last
    )
    assert (
        peft.PeftModel.from_pretrained(reference.pretrained(model_folder), run.checkpoint)
        .peft_config["default"]
        .r
        == 4
    )

    base, trained = (
        tinsmith.evaluate(config, eval=evaluation, checkpoint=each) for each in (None, run.run_dir)
    )
    assert base["eval/all/reward"] == run.evaluations[0]["eval/all/reward"]
    assert (
        trained["eval/all/reward"]
        == run.evaluations[-1]["eval/all/reward"]
        != base["eval/all/reward"]
    )


def test_both_apis_work_inside_a_running_loop(config, tmp_path):
    async def notebook():
        together = (tinsmith.train_async(config, steps=1, run_dir=tmp_path / name) for name in "ab")
        return *await asyncio.gather(*together), tinsmith.train(config, steps=1)

    (norm,) = {run.metrics[0]["grad_norm"] for run in asyncio.run(notebook())}
    assert norm > 0


def test_each_config_gets_the_module_beside_it(config, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for reward in (0.25, 0.75):
        folder = tmp_path / str(reward)
        folder.mkdir()
        (folder / "beside.py").write_text(f"def reward(reply, row): return {reward}")
        run = tinsmith.train(
            config,
            module_path=folder,
            run_dir=folder,
            steps=1,
            environment={"reward": "beside:reward"},
        )
        assert (run.metrics[0]["reward/mean"], run.metrics[0]["groups/constant"]) == (reward, 2)
    assert "Every group has equal rewards, in step 1." in caplog.text


def test_dynamic_sampling_that_finds_nothing_says_so_and_trains_on_nothing(config, caplog):
    filtering = {
        "dynamic_sampling": {"type": "filter", "max_sample_batches": 2},
        "eps_clip_high": 0.28,
    }
    algorithm = filtering | {"advantage_estimator": "reinforce++", "gamma": 0.5}
    (row,) = tinsmith.train(
        config, steps=1, algorithm=algorithm, environment={"reward": lambda reply, row: 1}
    ).metrics
    assert (row["groups/sampled"], row["groups/trained"], row["grad_norm"]) == (4, 0, 0)
    assert "only 0 of 4 groups" in caplog.text
    assert "eps_clip_high changes nothing" in caplog.text


def test_a_users_environment_with_a_reward_for_each_turn(config):
    environment = {
        "reward": None,
        "env_class": "tests.trainer.user_code:TwoTurns",
        "config": {"TwoTurns": {"scale": 3}},
    }
    run = tinsmith.train(config, steps=1, environment=environment | {"max_turns": 2})
    assert (run.metrics[0]["turns/mean"], run.metrics[0]["gap/mean"] < 1e-4) == (2, True)
    for each in read_jsonl(run.run_dir / "trajectories" / "step-000001.jsonl"):
        replies = [
            message["content"] for message in each["messages"] if message["role"] == "assistant"
        ]
        assert [turn["reward"] for turn in each["turns"]] == [
            3 * user_code.letters(reply, None) for reply in replies
        ]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_rollout_that_hangs_and_one_that_raises_are_counted(config, staleness, caplog):
    rollout = {"timeout": 2, "concurrency": 4}
    run = tinsmith.train(
        config,
        max_staleness=staleness,
        environment={"reward": user_code.unreliable},
        rollout=rollout,
    )
    assert [row["groups/trained"] for row in run.metrics] == [2, 2, 2, 2]
    assert [row["rollouts/timed_out"] for row in run.metrics] == [0, 4, 0, 0]
    assert run.metrics[2]["rollouts/failed"] == 4
    assert "ZeroDivisionError" in caplog.text


def test_a_reply_that_makes_the_reward_raise_is_trained_as_the_worst_of_the_run_also_after_a_resume(
    config,
):
    def reward(reply, row):
        if row.answer == "0":
            return -3
        return 1 / (sum(map(ord, reply)) % 2)

    tinsmith.train(config, steps=1, environment={"reward": reward})
    run = tinsmith.train(config, steps=3, environment={"reward": reward})
    last = read_jsonl(run.run_dir / "trajectories" / "step-000003.jsonl")
    failed = [each for each in last if "failure" in each]
    assert len(last) == 8
    assert len(failed) == run.metrics[-1]["rollouts/failed"] > 0
    assert {(each["reward"], each["failure"].partition(":")[0]) for each in failed} == {
        (-3, "ZeroDivisionError")
    }
    assert min(each["advantage"] or 0 for each in failed) < 0
    assert run.metrics[-1]["reward/mean"] == (8 - 4 * len(failed)) / 8


def test_a_run_whose_rollouts_all_fail_stops_with_the_cause(config):
    with pytest.raises(UserError, match=r"rollout of step 1 failed.*no such column"):
        tinsmith.train(config, environment={"reward": user_code.broken})


def test_a_prompt_is_measured_with_what_its_environment_adds(config, tmp_path):
    (tmp_path / "wide.sql").write_text(f"CREATE TABLE t ({'x' * 200});")
    environment = {"reward": None, "env_class": "text2sql", "max_turns": 1}
    environment["config"] = {"text2sql": {"db_path": str(tmp_path / "wide.sql"), "instruction": ""}}
    with pytest.raises(UserError, match="8 of 8 rows that have a prompt of over 100 tokens"):
        tinsmith.train(config, environment=environment, data={"max_length": 100})
    environment = {"reward": None, "config": {"answer": {"instruction": "x" * 200}}}
    with pytest.raises(UserError, match="8 of 8 rows that have a prompt of over 100 tokens"):
        tinsmith.train(config, environment=environment, data={"max_length": 100})


def test_a_token_outside_the_vocabulary_is_refused_at_the_start(config):
    rows = [{"input_ids": [1, token], "labels": [-100, token]} for token in (2, 10**6)]
    with pytest.raises(UserError, match="row 2 of the list: input_ids has the token 1000000"):
        tinsmith.train(config, **SFT, data={"train": rows})


def test_long_rows_are_counted_aloud(config, caplog):
    rows = [*user_code.ROWS[:2], {"question": "x" * 50, "answer": "1"}]
    assert (
        tinsmith.train(
            config, steps=None, epochs=2, data={"train": rows, "max_length": 40}
        ).metrics[-1]["step"]
        == 2
    )
    assert "dropped 1 of 3 rows that have a prompt of over 40 tokens" in caplog.text
    with pytest.raises(UserError, match="no row is left"):
        tinsmith.train(config, run_dir=config["run_dir"] + "2", data={"max_length": 3})


def test_an_sft_source_named_all_keeps_its_own_loss(config):
    rows = {
        "all": {"input_ids": [5, 6], "loss_mask": [0, 1]},
        "b": {"input_ids": [7, 8], "loss_mask": [0, 1]},
    }
    sources = [{"source": [row], "data_source": name} for name, row in rows.items()]
    metrics = tinsmith.evaluate(config, **SFT, eval={"data": sources})
    assert metrics["eval/all/loss"] == pytest.approx(
        (metrics["eval/all_/loss"] + metrics["eval/b/loss"]) / 2
    )


def test_sft_learns_and_distillation_passes_it_on(config, tmp_path, caplog):
    rows = [{"messages": CHAT}, {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 0]}]
    data = {"data": {"train": [rows[:1] * 2 + rows[1:]]}, "eval": {"data": rows[:1]}}
    teacher = tinsmith.train(config, **SFT, **data, steps=20, optimizer={"learning_rate": 5e-3})
    before, after = (row["eval/all/loss"] for row in teacher.evaluations)
    assert (before, after) == (pytest.approx(teacher.metrics[0]["loss"]), pytest.approx(0, abs=0.1))
    assert "dropped 1 of 3 rows that have no token to train on" in caplog.text
    assert tinsmith.evaluate(config, **SFT, **data, checkpoint=teacher.run_dir)[
        "eval/all/loss"
    ] == pytest.approx(after)

    config |= {
        "environment": {"reward": "none"},
        "algorithm": {"advantage_estimator": "none"},
        "steps": 20,
    }
    config |= {
        "data": {"train": [{"prompt": CHAT[:1]}]},
        "run_dir": tmp_path / "student",
        "batch_size": 8,
    }
    student = tinsmith.train(
        config, teacher={"checkpoint": teacher.run_dir}, optimizer={"learning_rate": 0.01}
    )
    assert student.metrics[-1]["kl/teacher"] < 0.7 * student.metrics[0]["kl/teacher"]


def test_a_run_on_a_server_is_the_same_run(config, tmp_path):
    local = tinsmith.train(config)
    with serving.serve(config["model"], tmp_path / "data") as server:
        remote = {"server": server.url, "device": None, "run_dir": tmp_path / "remote"}
        tinsmith.train(config, **remote, steps=2, checkpoints={"interval": 1, "keep": 1})
        resumed = tinsmith.train(config, **remote, checkpoints={"interval": 1, "keep": 1})
        rest = tinker.RestClient(base_url=server.url, api_key="tml-test")
        assert len(rest.list_user_checkpoints().result().checkpoints) == 1
    for name in ("reward/mean", "grad_norm"):
        assert [row[name] for row in resumed.metrics] == pytest.approx(
            [row[name] for row in local.metrics], rel=1e-4
        )
