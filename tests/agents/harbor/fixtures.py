"""Runs the harbor agent on the real Harbor, with bubblewrap as its sandbox and a fake `docker`."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

from tests import needs
from tests.agents.harbor.tasks import types, write_task
from tests.paths import ROOT
from tests.rollout.scripted import CHATML, ScriptedSampler, make_runner, row, tokenizer_with
from tests.sandbox.helpers import processes_with
from tests.store.services import find_program
from tinsmith.agents.harbor.agent import HarborAgent
from tinsmith.agents.harbor.process import HarborProcess

PYTHON = Path(os.environ.get("TINSMITH_HARBOR", ROOT / ".venv/harbor"), "bin/python").absolute()
TOKENIZER = tokenizer_with(CHATML)
# This script stands where Docker's client would, so that no test can reach an engine.
DOCKER = """#!/bin/sh
echo "$*" >> "$0.calls"
case "$*" in
    info*) echo linux;;
    version*) echo linux/amd64;;
    *) echo "there is no engine"; exit 1;;
esac
"""


class Bench:
    """Makes agents that share one child process and one loop, since Harbor is slow to import."""

    def __init__(self, folder, runner):
        self.run = runner.run
        self.loop = runner.get_loop()
        self.docker = folder / "docker"
        self.home = folder / "sandboxes"
        self.process = HarborProcess(str(PYTHON), grace=2)
        programs = {
            "bwrap": find_program("bwrap", "bubblewrap"),
            "tmux": find_program("tmux", "tmux"),
        }
        kwargs = {name: str(path) for name, path in (programs | {"home": self.home}).items()}
        self.sandbox = {"import_path": "bubble:Bubble", "kwargs": kwargs}
        self.home.mkdir()
        self.docker.write_text(DOCKER)
        self.docker.chmod(0o755)

    def agent(self, trial=None, **config):
        agent = HarborAgent(
            {"trial": {"environment": self.sandbox, **(trial or {})}, **config}, None
        )
        agent.process = self.process
        return agent

    def check(self, task, **trial):
        self.run(self.agent(trial).check([row(task_path=str(task))]))

    async def attempts(self, task, source, trial=None, config=None, context=16384, **settings):
        agent = self.agent(trial, **config or {})
        source = ScriptedSampler(TOKENIZER, *source) if isinstance(source, list) else source
        try:
            return await make_runner(agent, context=context, **settings).group(
                row(task_path=str(task)), source, [0]
            )
        finally:
            await agent._proxy.close()

    def group(self, *arguments, **settings):
        return self.run(self.attempts(*arguments, **settings))

    def hanging(self, folder, **trial):
        """Returns an attempt whose verifier has started, and will not end."""
        task = write_task(folder, f"exec -a {folder}/verifier sleep 600")
        attempt = self.loop.create_task(self.attempts(task, [types()], turns(1) | trial))
        self.until(lambda: processes_with(f"{folder}/verifier"))
        return attempt

    def trajectory(self, *arguments, **settings):
        group = self.group(*arguments, **settings)
        assert not group.failures
        return group.trajectories[0]

    def failure(self, *arguments, **settings):
        group = self.group(*arguments, **settings)
        assert not group.trajectories
        return group.failures[0]

    def leftovers(self):
        return [*self.home.iterdir(), *processes_with(str(self.home))]

    def until(self, condition):
        async def wait():
            while not condition():
                await asyncio.sleep(0.1)

        self.run(asyncio.wait_for(wait(), 60))


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("bubblewrap needs Linux")
    if "TINSMITH_HARBOR" not in os.environ and not (PYTHON.parents[1] / "installed").exists():
        needs.lacking("needs `make harbor`, and so Python 3.12")
    folder = tmp_path_factory.mktemp("harbor")
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        made = Bench(folder, runner)
        patch.setenv("PYTHONPATH", str(ROOT / "tests/agents/harbor_plugins"), prepend=os.pathsep)
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        for name in ("DAYTONA_API_KEY", "MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET", "A_TOKEN"):
            patch.setenv(name, "not-a-real-secret")
        for name in ("DAYTONA_API_URL", "MODAL_SERVER_URL"):
            patch.setenv(name, "http://127.0.0.1:1")
        yield made
        runner.run(made.process.close())


def turns(count, **more):
    return {"agent": {"kwargs": {"max_turns": count}, **more}}
