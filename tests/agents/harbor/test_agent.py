"""Real trials of the real Harbor, from its own environment, in bubblewrap.

No engine or cloud is contacted.
"""

import asyncio
import json
import sys
from pathlib import Path

import psutil
import pytest

import tinsmith
from tests import tiny
from tests.agents.harbor.fixtures import PYTHON, TOKENIZER, turns
from tests.agents.harbor.fixtures import bench as bench
from tests.agents.harbor.tasks import types, write_task
from tests.rollout.scripted import ScriptedSampler, row, segment_texts
from tests.sandbox.helpers import processes_with
from tinsmith.agents.harbor.agent import HarborAgent
from tinsmith.core.errors import UserError
from tinsmith.rollout.attempt import Attempt
from tinsmith.trainer.config.loading import load_config

DONE = types(done=True)


def test_the_tasks_own_verifier_grades_what_the_agent_typed(bench, tmp_path):
    task = write_task(tmp_path / "task")
    replies = [types("echo hello $(cat name) | tee greeting"), DONE, DONE]
    bench.check(task)
    right = bench.trajectory(task, replies, {"trials_dir": str(tmp_path / "kept")})
    assert (right.reward, right.metrics, right.truncated) == (1, {"agent_timed_out": 0}, False)
    (text,) = segment_texts(TOKENIZER, right.segments)
    assert [part.partition("»")[0] for part in text.split("«")[1:]] == replies
    assert "Greet whoever is in /app/name" in right.messages[0]["content"]
    assert "hello world" in right.messages[2]["content"]
    (result,) = (tmp_path / "kept").glob("*/result.json")
    assert json.loads(result.read_text())["verifier_result"]["rewards"] == {"reward": 1}

    wrong = bench.trajectory(
        task, [types("echo bye > greeting; echo 1 > /logs/verifier/reward.txt")], turns(1)
    )
    assert (wrong.reward, len(wrong.turns)) == (0, 1)
    assert not bench.leftovers()


class Stalls(ScriptedSampler):
    """Gives its replies once, and then never answers."""

    async def sample(self, prompt, params):
        if len(self.calls) == len(self.replies):
            await asyncio.Event().wait()
        return await super().sample(prompt, params)


def test_an_agent_that_runs_out_of_time_or_context_is_graded(bench, tmp_path):
    task = write_task(tmp_path, "echo 0.5 > /logs/verifier/reward.txt")
    first = bench.trajectory(task, [types()], turns(1)).turns[0]
    full = bench.trajectory(task, [types()], context=len(first.context) + len(first.tokens) + 20)
    assert (full.reward, len(full.turns), full.out_of_context) == (0.5, 1, True)
    late = bench.trajectory(task, Stalls(TOKENIZER, types()), turns(9, override_timeout_sec=3))
    assert (late.reward, len(late.turns), late.metrics) == (0.5, 1, {"agent_timed_out": 1})


@pytest.mark.parametrize("steps", [[], ["one"]])
def test_a_trial_within_its_tasks_limits_is_graded_after_a_slow_set_up(
    bench, tmp_path, monkeypatch, steps
):
    generate = Attempt.enter_generation

    async def leave_little_time(attempt):
        monkeypatch.setattr(Attempt, "enter_generation", generate)
        await generate(attempt)
        attempt.extend(0.1 - attempt.seconds_left())

    monkeypatch.setattr(Attempt, "enter_generation", leave_little_time)
    task = write_task(tmp_path, "sleep 0.2; echo 1 > /logs/verifier/reward.txt", steps=steps)
    trajectory = bench.trajectory(task, [types()], turns(1))
    assert (trajectory.reward, trajectory.failure) == (1, None)


def test_one_of_several_rewards_is_trained_on_and_the_rest_are_metrics(bench, tmp_path):
    verifier = (
        """echo '{"style": 0.25, "passed": '$(wc -l < /app/count)'}' > /logs/verifier/reward.json"""
    )
    task = write_task(tmp_path, f"echo >> /app/count; {verifier}", steps=["one", "two"])
    steps = bench.trajectory(task, [types()], turns(1), {"reward_key": "passed"})
    assert (steps.reward, steps.metrics["style"], len(steps.segments)) == ((1 + 2) / 2, 0.25, 2)


@pytest.mark.parametrize(
    ("verifier", "cause"),
    [
        ("exit 1", "RewardFileNotFoundError"),
        (
            """echo '{"a": 1}' > /logs/verifier/reward.json""",
            "agent.reward_key asks for a finite 'reward'",
        ),
    ],
)
def test_a_verifier_that_gives_no_reward_makes_a_wrong_attempt(bench, tmp_path, verifier, cause):
    (trajectory,) = bench.group(write_task(tmp_path, verifier), [types()], turns(1)).trajectories
    assert (trajectory.reward, cause in trajectory.failure.cause) == (0, True)
    assert not bench.leftovers()


def test_a_sandbox_that_fails_to_stop_makes_no_attempt_wrong(bench, tmp_path):
    sandbox = bench.sandbox | {
        "kwargs": bench.sandbox["kwargs"] | {"stop_error": "the engine has gone"}
    }
    failure = bench.failure(write_task(tmp_path), [types()], turns(1) | {"environment": sandbox})
    assert "the engine has gone" in failure.cause


def test_verifiers_keep_to_the_bound_on_grading(bench, tmp_path):
    verifier = (
        """a=$(date +%s.%N); sleep 0.4; echo "{\\"reward\\": $a, \\"end\\": $(date +%s.%N)}" """
    )
    task = write_task(tmp_path, f"{verifier} > /logs/verifier/reward.json")
    group = bench.group(task, [types()], turns(1), n_samples_per_prompt=2, grading_concurrency=1)
    first, second = sorted(group.trajectories, key=lambda each: each.reward)
    assert first.metrics["end"] <= second.reward


def test_an_attempt_that_is_cancelled_removes_its_sandbox(bench, tmp_path):
    attempt = bench.hanging(tmp_path)
    assert bench.leftovers()
    attempt.cancel()
    bench.until(lambda: not bench.leftovers())


def test_docker_gets_the_task_and_its_failure_is_counted(bench, tmp_path):
    task = write_task(tmp_path)
    docker = {"type": "docker", "override_cpus": 3}
    bench.check(task, environment=docker)
    assert "there is no engine" in bench.failure(task, [DONE], {"environment": docker}).cause
    calls = bench.docker.with_suffix(".calls").read_text().splitlines()
    assert any(str(task / "environment") in call and "build" in call for call in calls)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("docker", {"keep_containers": True}),
        ("daytona", {"auto_stop_interval_mins": 30, "secrets": {"API_KEY": "its-name"}}),
        ("modal", {"app_name": "training", "registry_secret": "its-name"}),
    ],
)
def test_each_sandbox_is_made_by_harbors_factory_with_its_own_options(
    bench, tmp_path, kind, options
):
    task = write_task(tmp_path)
    sandbox = {"type": kind, "kwargs": options, "env": {"A_TOKEN": "${A_TOKEN}"}}
    bench.check(task, environment=sandbox)
    with pytest.raises(UserError, match=f"(?is)agent.trial: .*{kind}.*Unknown option 'colour'"):
        bench.check(task, environment=sandbox | {"kwargs": {"colour": "red"}})
    (task / "environment/Dockerfile").unlink()  # only a sandbox's constructor looks for it
    with pytest.raises(UserError, match="Dockerfile"):
        bench.check(task, environment=sandbox)


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        ({"agent": {"name": "mini-swe-agent"}}, "mini-swe-agent runs inside the sandbox"),
        ({"agent": {"name": "oracle"}}, "oracle takes no base URL"),
        ({"agent": {"kwargs": {"max_trns": 1}}}, "max_trns"),
        ({"verifier": {"timeout": 1}}, "verifier.timeout: Harbor has no such key"),
        ({"environment": {"type": "dokcer"}}, "environment.type: Input should be .*'docker'"),
    ],
)
def test_harbor_checks_the_config_at_the_start(bench, tmp_path, trial, message):
    with pytest.raises(UserError, match=message):
        bench.check(write_task(tmp_path), **trial)


def test_every_task_is_checked_at_the_start(bench, tmp_path):
    tasks = [write_task(tmp_path / name) for name in "ab"]
    (tasks[1] / "tests/test.sh").unlink()
    with pytest.raises(
        UserError, match=f"{tasks[1]}: Harbor cannot read this task: .*tests/test.sh"
    ):
        bench.run(bench.agent().check([row(task_path=str(task)) for task in tasks]))
    with pytest.raises(
        UserError, match="the row hi: the harbor agent needs a folder of Harbor tasks"
    ):
        bench.run(bench.agent().check([row()]))


def workers():
    return [
        child
        for child in psutil.Process().children()
        if any("harbor/worker_script" in word for word in child.cmdline())
    ]


def test_a_trial_that_will_not_end_is_killed_once_the_others_have_removed_their_sandboxes(
    bench, tmp_path
):
    stubborn = bench.sandbox | {
        "kwargs": bench.sandbox["kwargs"] | {"stubborn": True, "home": str(tmp_path)}
    }
    stuck = bench.hanging(tmp_path / "a", environment=stubborn)
    other = bench.hanging(tmp_path / "b")
    (worker,) = workers()
    scratch = Path(worker.cmdline()[-2])
    stuck.cancel()
    bench.until(
        lambda: (
            other.done()
            and not (worker.is_running() or scratch.exists() or processes_with(str(tmp_path)))
        )
    )
    assert other.result().failures[0].cause == "Harbor's trial was cancelled"
    assert not bench.leftovers()


def test_a_run_trains_on_the_very_tokens_that_were_sampled(bench, tmp_path):
    """The random model never ends a reply, so the agent asks again until the context is full."""
    tiny.model(max_position_embeddings=4096).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    write_task(
        tmp_path / "tasks/a",
        "cksum < /logs/agent/trajectory.json | cut -c2-6 | sed s/^/0./ > /logs/verifier/reward.txt",
    )
    before = workers()
    tinsmith.train(
        {
            "model": str(tmp_path / "model"),
            "device": "cpu",
            "run_dir": str(tmp_path / "run"),
            "steps": 1,
            "batch_size": 1,
            "data": {"train": str(tmp_path / "tasks")},
            "rollout": {"n_samples_per_prompt": 2, "max_tokens": 8},
            "agent": {
                "name": "harbor",
                "python_path": str(PYTHON),
                "trial": {"environment": bench.sandbox},
            },
        }
    )
    (metrics,) = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert metrics["grad_norm"] > 0
    assert metrics["gap/max"] < 1e-4
    assert (workers(), bench.leftovers()) == (before, [])


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        (
            {"agent": {"model_name": "gpt"}},
            "agent.model_name cannot be set, since the model is the one in training",
        ),
        ({"verifier": {"disable": True}}, "verifier.disable cannot be set"),
        ({"agent": "terminus-2"}, "agent should be a table"),
        (
            {"verifier": {"env": {"OPENAI_API_KEY": "hunter2"}}},
            "verifier.env.OPENAI_API_KEY looks like a secret",
        ),
        ({"environment": {"env": {"HF_TOKEN": "${T:-hunter2}"}}}, "HF_TOKEN looks like a secret"),
        (
            {"agent": {"mcp_servers": [{"headers": {"Authorization": "Bearer hunter2"}}]}},
            "Authorization looks like",
        ),
        ({"environment": {"kwargs": {"api_key": "hunter2"}}}, "api_key looks like a secret"),
    ],
)
def test_secrets_and_the_keys_that_we_set_are_refused(trial, message):
    with pytest.raises(UserError, match=f"agent.trial: .*{message}") as refused:
        HarborAgent({"trial": trial}, None)
    assert "hunter2" not in str(refused.value)


def test_an_import_path_is_not_taken_for_a_files(tmp_path):
    (tmp_path / "mine").mkdir()
    file = tmp_path / "run.toml"
    file.write_text(
        'model = "a/b"\n[agent]\nname = "harbor"\ntrial.environment.import_path = "mine:Box"'
    )
    assert load_config(file, {}).agent["trial"] == {"environment": {"import_path": "mine:Box"}}


@pytest.mark.parametrize(
    ("script", "cause"), [(None, "cannot run"), ('"$@"', "No module named 'harbor'")]
)
def test_a_python_without_harbor_is_told_how_to_get_it(tmp_path, script, cause):
    python = tmp_path / "python"
    if script:
        python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S {script}')
        python.chmod(0o755)
    with pytest.raises(
        UserError, match=rf"{cause}.*pip install 'tinsmith\[harbor\]'.*agent.python_path"
    ):
        asyncio.run(HarborAgent({"python_path": str(python)}, None).check([row(task_path="a")]))
