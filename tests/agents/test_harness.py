"""A user's own function or program as the rollout."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time

import openai
import psutil
import pytest

import tinsmith
from tests.rollout.proxy.harness import ask, client_of, scripted_sampler
from tests.rollout.scripted import advance_clock, make_runner, row, user
from tests.trainer.user_code import ROWS, letters
from tinsmith import UserError
from tinsmith.agents.registry import open_agent
from tinsmith.envs.registry import EnvironmentSettings
from tinsmith.trainer.config.loading import load_config

PROGRAM = """
import json, os, sys, urllib.request
row = json.load(sys.stdin)
body = json.dumps({"model": "any", "messages": row["prompt"]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
response = json.load(urllib.request.urlopen(request))
print(row["prefix"] + response["choices"][0]["message"]["content"])
"""
FAMILY = """
import os, subprocess, sys
children = [subprocess.Popen(["sleep", "60"], start_new_session=own) for own in (False, True)]
orphan = subprocess.check_output(["sh", "-c", "sleep 60 >/dev/null & echo $!"])
open(sys.argv[1], "w").write(str([os.getpid(), int(orphan), *(child.pid for child in children)]))
children[0].wait()
"""
TRAINER = """
import asyncio, sys
from tinsmith.agents.harness import Row, _CommandHarness
asyncio.run(_CommandHarness(sys.argv[1:]).run(Row([], {}), "unused"))
"""
PENALTY = {"reward": lambda reply, row: 1 if reply else -1}


def attempt(table, environment=None, meanwhile=lambda: asyncio.sleep(0), **options):
    async def run():
        rows = [row(answer="42", prefix="4")]
        graded = EnvironmentSettings.parse(environment or {})
        async with open_agent({"name": "harness"} | table, graded, rows, **options) as agent:
            group, _ = await asyncio.gather(
                make_runner(agent).group(rows[0], scripted_sampler("2<|over|>"), [0]), meanwhile()
            )
        return [*group.trajectories, *group.failures][0]

    return asyncio.run(run())


def harness_returning(result):
    async def harness(row, base_url):
        async with client_of(base_url) as client:
            await ask(client, row.prompt)
        return result

    return harness


def test_a_sync_function_gets_the_environments_prompt_and_its_answer_is_graded():
    def harness(row, base_url):
        with openai.OpenAI(base_url=base_url, api_key="any") as client:
            return (
                "4"
                + client.chat.completions.create(model="any", messages=row.prompt)
                .choices[0]
                .message.content
            )

    trajectory = attempt(
        {"function": harness}, {"config": {"answer": {"instruction": "Be brief."}}}
    )
    assert trajectory.reward == 1
    assert trajectory.messages == [user("hi\n\nBe brief."), {"role": "assistant", "content": "2"}]


@pytest.mark.parametrize(("result", "reward"), [("41", 0), (0.25, 0.25), (True, 1), (42, 42)])
def test_a_number_is_the_reward_and_a_text_is_an_answer(result, reward):
    assert attempt({"function": harness_returning(result)}).reward == reward


@pytest.mark.parametrize("result", [{"reward": 1}, {"answer": "42"}])
def test_a_dict_brings_metrics(result):
    trajectory = attempt(
        {"function": harness_returning(result | {"calls": 3, "note": "no number"})}
    )
    assert (trajectory.reward, trajectory.metrics["calls"]) == (1, 3)
    assert not trajectory.metrics.keys() & {"reward", "answer", "note"}


@pytest.mark.parametrize("result", [None, {"answer": None}])
def test_no_answer_is_graded_as_an_empty_one(result):
    assert attempt({"function": harness_returning(result)}, PENALTY).reward == -1


@pytest.mark.parametrize(
    "result", [float("nan"), {}, {"reward": 1, "answer": "42"}, {"answer": 42}, {"reward": "1"}]
)
def test_any_other_result_is_a_failure(result):
    assert (
        "should return a finite reward, a text"
        in attempt({"function": harness_returning(result)}).failure.cause
    )


def test_a_text_that_nothing_grades_ends_a_run_that_needs_a_reward():
    with pytest.raises(UserError, match="nothing grades it"):
        attempt({"function": harness_returning("42")}, {"reward": "none"})
    assert (
        attempt(
            {"function": harness_returning("42")}, {"reward": "none"}, needs_reward=False
        ).reward
        == 0
    )
    assert attempt({"function": harness_returning(None)}, {"reward": "none"}).reward == 0


def test_an_environment_of_several_turns_is_refused():
    table, environment = (
        {"function": harness_returning("#### 42")},
        {"env_class": "gsm8k_multi_turn"},
    )
    with pytest.raises(UserError, match=r"the row hi: .*Set environment.max_turns = 1"):
        attempt(table, environment)
    assert attempt(table, environment | {"max_turns": 1}).reward == 1


@pytest.mark.parametrize("full", [False, True])
def test_an_exception_is_a_failure_unless_the_context_is_full(full, caplog):
    async def harness(row, base_url):
        async with client_of(base_url) as client:
            await ask(client, row.prompt)
            with contextlib.suppress(openai.BadRequestError):
                await ask(client, [user("long " * 500)] if full else row.prompt)
        raise KeyError("mine")

    ended = attempt({"function": harness}, PENALTY)
    assert (ended.out_of_context, ended.reward) == (full, -1 if full else 0)
    assert full or ended.failure.cause.startswith("KeyError: 'mine'")
    assert caplog.text.count("KeyError: 'mine'") == full


def test_a_harness_that_raises_gets_a_built_ins_reward_for_a_wrong_answer():
    async def harness(row, base_url):
        async with client_of(base_url) as client:
            await ask(client, row.prompt)
        raise ValueError("no number")

    ended = attempt({"function": harness}, {"env_class": "aime"})
    assert (ended.reward, ended.messages[-1]["content"]) == (-1, "2")


@pytest.mark.parametrize(
    ("before", "after"), [("", "127.0.0.1"), ("intranet", "intranet,127.0.0.1"), ("*", "*")]
)
def test_a_functions_requests_do_not_go_to_an_http_proxy(monkeypatch, before, after):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", before)
    monkeypatch.setenv("NO_PROXY", before)

    def harness(row, base_url):
        with openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0) as client:
            client.chat.completions.create(model="any", messages=row.prompt)
        return 1

    assert attempt({"function": harness}).reward == 1
    assert os.environ["no_proxy"] == after


def test_a_program_reads_the_row_and_prints_the_answer(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    assert attempt({"command": [sys.executable, "-c", PROGRAM]}).reward == 1


def test_a_program_that_fails_is_quoted():
    cause = attempt({"command": ["sh", "-c", "echo no such tool >&2; exit 3"]}).cause
    assert cause == "agent.command exited with 3: no such tool"


def test_a_program_is_killed_with_all_that_it_started(tmp_path):
    pids = tmp_path / "pids"
    pids.touch()

    async def time_out():
        while not pids.read_text():
            await asyncio.sleep(0.01)
        advance_clock(600)

    assert attempt(
        {"command": [sys.executable, "-c", FAMILY, str(pids)]}, meanwhile=time_out
    ).timed_out
    for pid in json.loads(pids.read_text()):
        try:
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert psutil.Process(pid).status() != psutil.STATUS_SLEEPING
        except psutil.NoSuchProcess:
            pass


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux can send SIGKILL when a pipe closes"
)
def test_a_program_dies_with_a_killed_trainer(tmp_path):
    pids = tmp_path / "pids"
    pids.touch()
    command = ["sh", "-c", 'sleep 60 & sleep 0.2; echo $$ $! > "$0"; wait', str(pids)]
    with subprocess.Popen([sys.executable, "-c", TRAINER, *command]) as trainer:
        while not pids.read_text() and trainer.poll() is None:
            time.sleep(0.01)
        family = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
        trainer.kill()
    assert len(family) == 2
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            while (status := process.status()) != psutil.STATUS_ZOMBIE:
                assert status != psutil.STATUS_SLEEPING


def test_a_programs_files_are_found_beside_the_config(tmp_path):
    (tmp_path / "prog.py").touch()
    (tmp_path / "build").mkdir()
    file = tmp_path / "run.toml"
    file.write_text('agent = {name = "harness", command = ["python3", "prog.py", "build"]}')
    assert load_config(file, {"model": "any"}).agent["command"] == [
        "python3",
        str(tmp_path / "prog.py"),
        "build",
    ]


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({}, "give either function"),
        ({"function": "json:dumps", "command": ["sh"]}, "give either function"),
        ({"function": "json:dumps"}, r"agent.function: json:dumps should take \(row, base_url\)"),
        ({"command": ["no-such-program"]}, "agent.command: 'no-such-program' is not a program"),
        (
            {"command": [sys.executable, "-u", "absent.py"]},
            "agent.command: there is no file 'absent.py'",
        ),
    ],
)
def test_a_bad_table_is_refused_before_any_rollout(table, complaint):
    with pytest.raises(UserError, match=complaint):
        attempt(table)


async def committee(row, base_url):
    """Holds two conversations at once, and sends their replies back as trimmed text."""

    async def member(client, history):
        for _ in range(3):
            text = (await ask(client, history))["content"].strip()
            history = [*history, {"role": "assistant", "content": text}, user("More")]
        return letters(text, row)

    async with client_of(base_url) as client:
        return sum(await asyncio.gather(member(client, row.prompt), member(client, [user("Help")])))


def test_the_trainer_gives_the_samplers_log_probabilities(model_folder, tmp_path):
    run = tinsmith.train(
        {
            "model": str(model_folder),
            "device": "cpu",
            "run_dir": str(tmp_path),
            "steps": 2,
            "batch_size": 2,
        },
        data={"train": [{"question": each["question"]} for each in ROWS]},
        environment={"reward": "none"},
        agent={"name": "harness", "function": "tests.agents.test_harness:committee"},
        rollout={"n_samples_per_prompt": 3, "max_tokens": 4},
    )
    assert [(each["turns/mean"], each["rollouts/failed"]) for each in run.metrics] == [(6, 0)] * 2
    assert max(each["gap/max"] for each in run.metrics) < 1e-4
