"""Whole advisor runs on a tiny model."""

import itertools
import json
import logging
import re
import traceback
from pathlib import Path

import pytest

import tinsmith
from tests import serving
from tests.agents.advisor.test_agent import NumberTask, UnusedSandbox, program_response
from tests.agents.advisor.test_binary_search import BINARY, LINEAR
from tests.envs.helpers import json_server
from tests.manual import pages
from tests.paths import ROOT
from tests.trainer.test_runs import read_jsonl, reward_gain
from tinsmith import UserError

TEMPLATE = str(ROOT / "examples" / "chatml_tools.jinja")
KEY = "sk-test/0123456789"


@pytest.fixture
def config(long_context_model, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return {
        "model": str(long_context_model),
        "device": "cpu",
        "chat_template": TEMPLATE,
        "run_dir": str(tmp_path / "run"),
        "steps": 1,
        "batch_size": 1,
        "lora": {"rank": 4, "train_unembed": True},
        "data": {"train": [{"question": "Go.", "n": 7}]},
        "agent": {"name": "advisor", "task": NumberTask, "sandbox": UnusedSandbox, "rounds": 1},
        "rollout": {"n_samples_per_prompt": 4, "max_tokens": 6},
        "optimizer": {"learning_rate": 0.02},
    }


def solver_at(url, **more):
    return {
        "agent.solver": {
            "base_url": f"{url}/v1",
            "model": "solver",
            "api_key_env": "OPENAI_API_KEY",
            **more,
        }
    }


def letters(body):
    """Counts the letters in a request's advice, which a tiny random model can learn to give."""
    advice = re.search(r"Advice: (.*)\n\n", body["messages"][0]["content"], re.DOTALL)
    return len(re.findall("[a-zA-Z]", advice[1])) if advice else 0


def episodes(run_dir):
    return [
        line
        for file in sorted(Path(run_dir).rglob("trajectories/*.jsonl"))
        for line in read_jsonl(file)
    ]


def test_the_advisor_learns_what_helps_the_solver(config):
    overrides = {"steps": 10, "agent.turns_per_round": 1, "rollout.n_samples_per_prompt": 12}
    with json_server(lambda body: program_response(letters(body) / 6)) as (url, requests):
        run = tinsmith.train(config, **solver_at(url), **overrides)
    assert reward_gain(run) > 0.3
    assert (
        sum("Advice" not in body["messages"][0]["content"] for _, _, body in requests) == 2
    )  # the check and the baseline


@pytest.mark.usefixtures("bwrap")
def test_the_trainer_sees_what_was_sampled(config):
    agent = {"name": "advisor", "task": "binary_search", "rounds": 2}
    with json_server(lambda body: program_response(BINARY if letters(body) > 1 else LINEAR)) as (
        url,
        _,
    ):
        run = tinsmith.train(
            config | {"agent": agent}, **solver_at(url), **{"rollout.n_samples_per_prompt": 10}
        )
    (step,) = run.metrics
    assert (step["turns/mean"], step["rollouts/failed"], step["env/start_score"]) == (
        2,
        0,
        pytest.approx(17 / 28),
    )
    assert {each["reward"] for each in episodes(run.run_dir)} == {0, 1 - 17 / 28}
    assert step["gap/max"] < 1e-4
    assert step["grad_norm"] > 0


def test_a_row_is_measured_with_its_problem_and_the_tool(config):
    with pytest.raises(UserError, match="a prompt of over 300 tokens"):
        tinsmith.train(config, **{"data.max_length": 300})


def test_a_spent_budget_stops_the_run_and_a_new_start_has_a_new_one(config):
    """The check, the baseline and a step take 6 calls. Two more pay for half of step 2."""
    with json_server(lambda body: program_response(1 + bool(letters(body)))) as (url, requests):
        with pytest.raises(UserError, match=r"^the budget of 8 calls of the solver is spent"):
            tinsmith.train(config, **solver_at(url, max_calls=8), steps=3)
        assert len(requests) <= 8
        run = tinsmith.train(config, **solver_at(url, max_calls=10), steps=3)
    assert [row["rollouts/failed"] for row in run.metrics] == [0, 0, 0]


def test_a_spent_budget_leaves_no_partial_evaluation(config):
    """The check and the step take 6 calls, and the evaluation 2 for each row."""
    config["eval"] = {"data": [{"question": f"Go {n}."} for n in range(4)], "before_train": False}
    with json_server(lambda body: program_response(1)) as (url, _):
        with pytest.raises(UserError, match=r"^the budget of 12 calls"):
            tinsmith.train(config, **solver_at(url, max_calls=12))
        run = tinsmith.train(config, **solver_at(url, max_calls=12))
    assert [(row["step"], row["eval/all/failed"]) for row in run.evaluations] == [(1, 0)]


@pytest.mark.usefixtures("bwrap")
def test_the_key_is_in_no_file_log_or_error(config, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    escaped = json.dumps({"error": f"bad key {KEY}"}).replace("/", "\\/")
    echoes = [
        program_response(f"raise ValueError('{KEY}')"),
        (401, escaped),
        (500, KEY),
        (200, KEY),
        (200, {"key": KEY}),
    ]
    answers = itertools.chain(
        [
            program_response("pass"),
            program_response("import os\nraise ValueError(dict(os.environ))"),
        ],
        echoes,
    )
    config |= {"agent": {"name": "advisor", "task": "binary_search", "rounds": 1}, "steps": 2}
    with (
        json_server(lambda body: next(answers, (401, KEY))) as (url, requests),
        pytest.raises(UserError, match=r"step 2 failed.*answered 401: <hidden>") as stopped,
    ):
        tinsmith.train(
            config, **solver_at(url, max_retries=0), **{"rollout.n_samples_per_prompt": 5}
        )
    assert {headers["Authorization"] for _, headers, _ in requests} == {f"Bearer {KEY}"}
    assert ["<hidden>" in json.dumps(each) for each in episodes(config["run_dir"])] == [True] * 5
    files = [
        file.read_bytes().decode("latin-1")
        for file in Path(config["run_dir"]).rglob("*")
        if file.is_file()
    ]
    printed = [*traceback.format_exception(stopped.value), caplog.text, *capfd.readouterr()]
    assert not any(KEY[-10:] in text for text in (*files, *printed))


def test_a_tinsmith_server_is_the_same_solver_as_the_base_model(config, tmp_path, monkeypatch):
    """The tiny model writes no program, so its replies are caught on their way to extraction."""
    replies = []
    monkeypatch.setattr("tinsmith.agents.advisor.agent.extract_program", replies.append)
    config["rollout"]["n_samples_per_prompt"] = 2
    tinsmith.train(config, **{"agent.solver.max_tokens": 8})
    with serving.serve(config["model"], tmp_path / "data", "--chat-template", TEMPLATE) as server:
        monkeypatch.setenv("SOLVER_KEY", server.environment["TINKER_API_KEY"])
        solver = {"api_key_env": "SOLVER_KEY", "max_tokens": 8}
        with pytest.raises(
            UserError, match=r"agent\.solver: the solver answered 404.*Check base_url, model"
        ):
            tinsmith.train(config, **solver_at(server.url, **solver), run_dir=tmp_path / "wrong")
        run = tinsmith.train(
            config,
            **solver_at(server.url, model=server.model, **solver),
            run_dir=tmp_path / "served",
        )
        remote = {"server": server.url, "device": None, "run_dir": tmp_path / "remote"}
        tinsmith.train(config, **remote, **{"agent.solver.max_tokens": 8})
    assert (len(replies), all(replies)) == (9, True)
    assert sorted(replies[:3]) == sorted(replies[3:6]) == sorted(replies[6:])
    assert (run.metrics[0]["env/attempts"], run.metrics[0]["reward/mean"]) == (1, 0)


@pytest.mark.usefixtures("bwrap")
def test_the_manuals_task_runs(config):
    scope = {"__name__": "manual"}
    exec(pages.script("advisor"), scope)
    config["agent"] = {"name": "advisor", "task": scope["Shortest"], "rounds": 1}
    config["data"]["train"] = [{"question": "Print 1024.", "answer": "1024"}]
    config["rollout"]["n_samples_per_prompt"] = 2
    answers = iter(
        map(program_response, ["pass", "print(2 ** 10 + 0 * 7)", "print(1)", "print(1024)"])
    )
    with json_server(lambda body: next(answers)) as (url, _):
        run = tinsmith.train(config, **solver_at(url))
    assert sorted(each["reward"] for each in episodes(run.run_dir)) == pytest.approx(
        [0, 10 / 11 - 10 / 22]
    )
