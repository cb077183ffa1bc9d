"""Trains the user's own harness, a function or a program, which talks to the model through the recording proxy."""

import contextlib
import copy
import dataclasses
import json
import math
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Self, SupportsFloat

import psutil
from pydantic import Field, model_validator

from tinsmith.agents.base import Agent
from tinsmith.core import plugins
from tinsmith.core.addresses import direct_to_loopback
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.core.settings import Settings
from tinsmith.envs.catalog import Environments
from tinsmith.rollout.episode import closed_on_failure
from tinsmith.rollout.proxy import Proxy
from tinsmith.rollout.recorder import Recorder
from tinsmith.rollout.trajectory import Trajectory


class HarnessSettings(Settings):
    function: plugins.Plugin | None = None
    command: list[str] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _has_one_harness(self) -> Self:
        if (self.function is None) == (self.command is None):
            raise ValueError('give either function = "module:name" or command = ["program", ...]')
        return self


class Harness(Agent):
    def __init__(self, config: Mapping[str, Any], environments: Environments) -> None:
        super().__init__(config, environments)
        settings = HarnessSettings.parse(config, "agent")
        if settings.command:
            self._harness = _Program(settings.command).run
        else:
            assert settings.function
            self._harness = plugins.load(settings.function, "agent.function")
            plugins.check_arguments(self._harness, "agent.function", "row", "base_url")
        self._proxy = Proxy()

    async def __call__(self, row: Row, policy: Recorder) -> Trajectory:
        episode, result = await self.environments.open(row), None
        with closed_on_failure(episode):
            own = copy.deepcopy(dataclasses.replace(row, prompt=episode.prompt))
            async with self._proxy.episode(policy) as link:
                try:
                    result = await plugins.call(self._harness, own, link.base_url)
                except Exception:
                    # Were this a failure, an attempt that rambles until the context is full would lose nothing by it.
                    if not (link.out_of_context and policy.turns):
                        raise
            await policy.attempt.grade()
            if isinstance(result, str):
                policy.reward((await episode.step(result)).reward)
            elif isinstance(result, SupportsFloat) and math.isfinite(result):
                policy.reward(float(result))
            elif result is not None or not link.out_of_context:
                raise UserError(f"agent.function should return a finite reward or a text to grade, not {result!r:.80}")
        return Trajectory(policy.turns, link.messages, await episode.close(), link.out_of_context)

    async def close(self) -> None:
        await self._proxy.close()


class _Program:
    def __init__(self, command: Sequence[str]) -> None:
        if not shutil.which(command[0]):
            raise UserError(f"agent.command: {command[0]!r} is not a program on the PATH, or the path of one")
        self._command = command

    async def run(self, row: Row, base_url: str) -> str:
        variables = {"OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url, "OPENAI_API_KEY": "unused"}
        # Files, since a child that it leaves behind would keep a pipe open.
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            stdin.write(json.dumps({**row.extras, "prompt": row.prompt, "answer": row.answer}, default=str).encode())
            stdin.seek(0)
            # Started without an await, so that no cancellation can come between that and the `finally`.
            process = subprocess.Popen(
                self._command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env={**os.environ, **variables, **direct_to_loopback()},
                start_new_session=True,
            )
            try:
                code = await plugins.call(process.wait)
            finally:
                _kill(process)
            if code:
                stderr.seek(max(stderr.seek(0, os.SEEK_END) - 300, 0))
                raise UserError(f"agent.command exited with {code}: {stderr.read().decode(errors='replace').strip()}")
            stdout.seek(0)
            return stdout.read().decode(errors="replace").strip()


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Its group has the orphans, and its tree has the children that took a group of their own."""
    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True) if process.returncode is None else []
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
        os.killpg(process.pid, signal.SIGKILL)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
