"""The real mini-swe-agent package, through the real proxy and in a real sandbox."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import traceback
import uuid
from pathlib import Path

import pytest

import tinsmith
from tests.agents.miniswe.repositories import FILES, FIX, contents, task
from tests.rollout.scripted import (
    CHATML,
    PLAIN,
    ScriptedSampler,
    make_runner,
    segment_texts,
    tokenizer_with,
)
from tests.sandbox.helpers import processes_with
from tinsmith.agents.miniswe import agent
from tinsmith.agents.miniswe.package import import_package, read_config
from tinsmith.agents.registry import open_agent
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.envs.registry import EnvironmentSettings
from tinsmith.trainer.data.lengths import measure_prompt

pytestmark = pytest.mark.usefixtures("bwrap")

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
BRIEF = {"system_template": "Be brief.", "instance_template": "{{ task }}"}
TEXT = {
    "model_class": "litellm_textbased",
    "action_regex": "<run>(.*?)</run>",
    "observation_template": "{{ output.returncode }}:{{ output.output }}{{ "
    "output.exception_info }}",
    "format_error_template": "Use run.",
}


@pytest.fixture(scope="module")
def repo_row(tmp_path_factory):
    return task(tmp_path_factory.mktemp("repo"))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def text_mode(environment=None, **agent):
    return {"config": {"agent": BRIEF | agent, "model": TEXT, "environment": environment or {}}}


def opened(rows, table):
    return open_agent({"name": "miniswe", **table}, EnvironmentSettings(), rows)


def sampler_saying(*replies):
    return ScriptedSampler(tokenizer_with(CHATML), *(f"{reply}<|over|>" for reply in replies))


def run(command):
    return f"<run>{command}</run>"


def call(command):
    return (
        f"<tool_call>{json.dumps({'name': 'bash', 'arguments': {'command': command}})}</tool_call>"
    )


def played(repo_row, table, source, context=8192, **settings):
    async def main():
        async with opened([repo_row], table) as agent:
            rollouts = make_runner(agent, context=context, **settings)
            agent.check_template(rollouts.prompt_builder)
            group = await rollouts.group(repo_row, source, [0])
            for trajectory in group.trajectories:
                measured = await measure_prompt(repo_row, agent, rollouts.prompt_builder)
                assert len(trajectory.turns[0].context) == measured.length
            return group

    return asyncio.run(main())


def threads_in_the_package():
    stacks = {
        ident: "".join(traceback.format_stack(frame))
        for ident, frame in sys._current_frames().items()
    }
    return [
        thread
        for thread in threading.enumerate()
        if "/minisweagent/" in stacks.get(thread.ident, "")
    ]


def startup_error(rows, table, template=CHATML):
    async def main():
        async with opened(rows, table) as agent:
            agent.check_template(make_runner(agent, tokenizer_with(template)).prompt_builder)

    with pytest.raises(UserError) as refused:
        asyncio.run(main())
    return str(refused.value)


def test_the_packages_own_prompts_and_tool_calls_earn_a_reward(
    repo_row, scratch, monkeypatch, capfd
):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    before = contents(Path(repo_row.extras["repo"]))
    replies = [f"Let me look.{call('cat calc.py')}", call(FIX), call(SUBMIT)]
    group = played(repo_row, {}, sampler_saying(*replies))
    assert not group.failures
    (trajectory,) = group.trajectories
    assert trajectory.reward == 1
    assert trajectory.metrics == {
        "tests_passed": 1,
        "submitted": 1,
        "commands": 3,
        "reverted_files": 0,
    }
    (text,) = segment_texts(tokenizer_with(CHATML), trajectory.segments)
    assert [each.partition("»")[0] for each in text.split("«")[1:]] == [
        f"{reply}<|over|>" for reply in replies
    ]
    assert "Please solve this issue: Fix add." in text
    assert "return a - b" in trajectory.messages[3]["content"]
    assert (contents(Path(repo_row.extras["repo"])), list(scratch.iterdir())) == (before, [])
    assert capfd.readouterr() == ("", "")


def test_text_mode_passes_its_config_through_and_each_attempt_has_its_own_copy(
    repo_row, tmp_path, monkeypatch
):
    monkeypatch.setenv("SECRET", "leaked")
    file = tmp_path / "mine.yaml"
    file.write_text("agent: {step_limit: 9, mode: confirm}\nenvironment: {env: {A: set}}")
    table = {"config_path": str(file), **text_mode(step_limit=2)}
    command = "echo x >> marks; cat marks; echo $A$SECRET >&2; exit 3"
    group = played(repo_row, table, sampler_saying(run(command)), n_samples_per_prompt=2)
    for trajectory in group.trajectories:
        assert trajectory.reward == 0
        assert trajectory.metrics == {
            "tests_passed": 0.5,
            "submitted": 0,
            "commands": 2,
            "reverted_files": 0,
        }
        texts = [message["content"] for message in trajectory.messages]
        assert texts == ["Be brief.", "Fix add.", run(command), "3:x\nset\n", run(command)]
    assert len(group.trajectories) == 2


def test_mistakes_are_shown_to_the_model_and_a_full_context_is_still_graded(repo_row):
    source = sampler_saying("no command", run(f"{FIX}; echo so far; sleep 99"), run("seq 999"))
    (trajectory,) = played(
        repo_row, text_mode() | {"command_timeout": 1}, source, context=512
    ).trajectories
    assert (trajectory.reward, trajectory.out_of_context, len(trajectory.turns)) == (1, True, 3)
    seen = [message["content"] for message in trajectory.messages if message["role"] == "user"]
    assert seen[1:3] == [
        "Use run.",
        "-1:so far\nThe command was stopped: it passed the limit on time.",
    ]


def test_commands_and_code_that_hang_are_graded_and_do_not_fail_the_attempt(repo_row):
    source = sampler_saying(
        run("echo 'import time; time.sleep(99)' >> calc.py; touch tests/new; sleep 99")
    )

    async def main():
        async with opened([repo_row], text_mode()) as agent:
            # The limit falls only now, so that the original's tests have time on a busy machine.
            agent._grader._timeout = 2
            return await make_runner(agent, timeout=3).group(repo_row, source, [0])

    (trajectory,) = asyncio.run(main()).trajectories
    assert trajectory.metrics == {
        "tests_passed": 0,
        "submitted": 0,
        "commands": 1,
        "reverted_files": 1,
    }


def test_the_tests_get_the_variables_of_the_commands(tmp_path):
    files = {"src/calc.py" if name == "calc.py" else name: FILES[name] for name in FILES}
    repo_row = task(
        tmp_path,
        files
        | {"tests/test_mode.py": "import os\ndef test_it(): assert os.environ['MODE'] == 'x'"},
    )
    assert 'set agent.config.environment.env.PYTHONPATH = "src"' in startup_error(
        [repo_row], text_mode()
    )
    table = text_mode({"env": {"PYTHONPATH": "src", "MODE": "x"}})
    source = sampler_saying(run(f"cd src; {FIX}; touch pytest.py pdb.py"), run(SUBMIT))
    assert [each.reward for each in played(repo_row, table, source).trajectories] == [1]


def test_a_fault_of_the_sampler_is_raised_and_not_tried_again(repo_row):
    class Broken(ScriptedSampler):
        async def sample(self, prompt, params):
            self.calls.append(prompt)
            raise RuntimeError("no more memory")

    source = Broken(None)
    with pytest.raises(RuntimeError, match="no more memory"):
        played(repo_row, text_mode(), source)
    assert len(source.calls) == 1


@pytest.mark.parametrize("during", ["a command", "a request"])
def test_a_cancelled_attempt_leaves_no_process_thread_or_folder(repo_row, scratch, during):
    mark = str(uuid.uuid4())
    threads = []

    class Watching(ScriptedSampler):
        async def sample(self, prompt, params):
            threads.extend(threads_in_the_package())
            return await (
                super().sample(prompt, params) if during == "a command" else asyncio.Future()
            )

    async def main():
        source = Watching(tokenizer_with(CHATML), run(f"exec -a {mark} sleep 99") + "<|over|>")
        async with opened([repo_row], text_mode()) as agent, asyncio.timeout(60):
            group = asyncio.create_task(make_runner(agent).group(repo_row, source, [0]))
            while not (processes_with(mark) if during == "a command" else threads):
                await asyncio.sleep(0.02)
            group.cancel()

    asyncio.run(main())
    (thread,) = threads
    assert (processes_with(mark), list(scratch.iterdir())) == ([], [])
    thread.join(60)
    assert not thread.is_alive()


def test_a_row_that_was_not_tried_at_the_start_fails_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "_NUM_ROWS_CHECKED", 0)
    solved = task(tmp_path, {"tests/test_it.py": "def test_it(): pass"})
    source = sampler_saying("")
    (failure,) = played(solved, text_mode(), source).failures
    assert ("none of its tests fails" in failure.cause, source.calls) == (True, [])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"repos_path": "absent"}, "agent.repos_path: absent is not a folder"),
        ({"config_path": "absent.yaml"}, "agent.config_path: cannot read absent.yaml"),
        (
            {"config": {"step_limit": 3}},
            "agent.config should hold only the tables agent, environment, model",
        ),
        ({"config": {"agent": {"steps": 3}}}, "agent.steps cannot be set"),
        (
            {"config": {"agent": {"step_limit": "many"}}},
            "step_limit: Input should be a valid integer",
        ),
        ({"config": {"agent": {"instance_template": "{{ PATH }}"}}}, "'PATH' is undefined"),
        (
            {"config": {"environment": {"environment_class": "docker"}}},
            "commands run in agent.sandbox",
        ),
        ({"config": {"environment": {"timeout": 0}}}, "for agent.command_timeout"),
        (
            {"config": {"model": {"model_kwargs": {"api_base": "http://127.0.0.1:1"}}}},
            "the one in training",
        ),
        ({"config": {"model": {"model_class": "openrouter"}}}, "Known: litellm, litellm_textbased"),
        ({"config": {"model": {"action_regex": "(.*)"}}}, "has no effect unless"),
        ({"config": {"model": TEXT | {"action_regex": "("}}}, "action_regex: missing )"),
    ],
)
def test_a_bad_config_is_refused_at_the_start(repo_row, table, message):
    assert message in startup_error([repo_row], table)


def test_other_causes_of_failure_are_found_at_the_start(repo_row, monkeypatch):
    assert 'model_class = "litellm_textbased"' in startup_error([], {}, PLAIN)
    instructed = Row([{"role": "system", "content": "Hi."}, *repo_row.prompt], repo_row.extras)
    assert "should be the task alone" in startup_error([instructed], {})
    monkeypatch.setitem(sys.modules, "minisweagent", None)
    assert "pip install 'tinsmith[miniswe]'" in startup_error([], {})


def test_a_copy_of_the_packages_own_file_is_accepted():
    import_package()
    folder = Path(importlib.util.find_spec("minisweagent").origin).parent / "config"
    assert read_config(str(folder / "mini.yaml"), {}) == read_config(None, {})


def test_the_import_reaches_no_network_reads_no_env_file_and_prints_nothing(tmp_path):
    (tmp_path / ".env").write_text("FROM_A_FILE=1")
    script = (
        "import os, sys\n"
        "def refuse(event, arguments):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo'): print(event, arguments, "
        "flush=True); os._exit(1)\n"
        "sys.addaudithook(refuse)\n"
        "from tinsmith.agents.miniswe.package import import_package\n"
        "import_package()\n"
        "print(os.getenv('FROM_A_FILE'), os.environ['MSWEA_GLOBAL_CONFIG_DIR'], flush=True); "
        "os._exit(0)"
    )
    environment = {
        "PYTHONPATH": str(Path(tinsmith.__file__).parents[1]),
        "MSWEA_GLOBAL_CONFIG_DIR": str(tmp_path),
    }
    environment |= {
        name: value for name, value in os.environ.items() if name in ("PATH", "LD_LIBRARY_PATH")
    }
    ran = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (ran.stdout, ran.stderr) == (f"None {tmp_path}\n", "")


def test_the_trainer_and_the_sampler_agree_on_the_recorded_tokens(repo_row, model_folder, tmp_path):
    # Any reply is the empty command, so that a random model goes on for three turns.
    config = {"agent": BRIEF | {"step_limit": 3}, "model": TEXT | {"action_regex": r"\A()"}}
    run = tinsmith.train(
        {
            "model": str(model_folder),
            "run_dir": str(tmp_path / "run"),
            "steps": 1,
            "batch_size": 1,
            "data": {"train": [{"prompt": "Fix add.", **repo_row.extras}]},
            "agent": {"name": "miniswe", "config": config},
            "rollout": {"n_samples_per_prompt": 2, "max_tokens": 12},
        }
    )
    (metrics,) = run.metrics
    assert metrics["env/commands"] == 3, metrics
    assert metrics["gap/max"] < 1e-4
