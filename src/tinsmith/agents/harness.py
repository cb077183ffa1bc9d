"""Trains the user's own harness, a function or a program, which talks to the model through the recording proxy."""

import contextlib
import copy
import dataclasses
import json
import logging
import math
import os
import re
import shutil
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from typing import Any, Self, SupportsFloat

from pydantic import Field, model_validator

from tinsmith.agents.base import Agent
from tinsmith.core.error_collector import check_each
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.core.settings import Settings
from tinsmith.envs.base import Episode, row_error
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.attempt import FatalError
from tinsmith.rollout.episode import close_on_failure, episode_trajectory
from tinsmith.rollout.proxy.endpoint import EpisodeEndpoint
from tinsmith.rollout.proxy.server import RecordingProxy
from tinsmith.rollout.recorder import Recorder
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.system import plugins
from tinsmith.system.addresses import no_proxy_for_loopback
from tinsmith.system.processes import process_group
from tinsmith.system.tracebacks import cause_of

logger = logging.getLogger(__name__)

_SCRIPT = re.compile(r"[\w./-]+\.(py|js|mjs|ts|sh|rb)")


class HarnessSettings(Settings):
    function: plugins.Plugin | None = None
    """`module:name` of a function of `(row, base_url)`, sync or async."""
    command: list[str] | None = Field(None, min_length=1)
    """A program and its arguments, in the place of `function`."""

    @model_validator(mode="after")
    def _has_one_harness(self) -> Self:
        if (self.function is None) == (self.command is None):
            raise ValueError('give either function = "module:name" or command = ["program", ...]')
        return self


class Harness(Agent):
    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        super().__init__(config, environments)
        settings = HarnessSettings.parse(config, "agent")
        if settings.command:
            self._harness = _Program(settings.command).run
        else:
            assert settings.function
            # Its client would send every prompt, and the URL's secret, to the proxy. Its module may make that client.
            if urllib.request.getproxies_environment():
                os.environ.update(no_proxy_for_loopback())
            self._harness = plugins.load_function(
                settings.function, "agent.function", "row", "base_url"
            )
        self._proxy = RecordingProxy()
        self._logged: set[type[Exception]] = set()

    async def check(self, rows: Sequence[Row]) -> None:
        check_each(rows, self._check_row)

    def _check_row(self, row: Row) -> None:
        if self.environments.is_multi_turn(row):
            cause = (
                "its environment may take several turns, "
                "but a harness gives one answer and sees no observation"
            )
            raise row_error(row, f"{cause}. Set environment.max_turns = 1")

    def columns(self, row: Row) -> None:
        """The harness is given the whole row."""

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        episode = await self.environments.open(row)
        policy.wrong_reward = episode.wrong_reward or 0.0
        result = None
        with close_on_failure(episode):
            own = copy.deepcopy(dataclasses.replace(row, prompt=episode.prompt))
            async with self._proxy.episode(policy) as link:
                policy.trajectory_so_far = lambda: _trajectory(episode, policy, link)
                try:
                    result = await plugins.call(self._harness, own, link.base_url)
                except Exception as error:
                    # An attempt that rambles until the context is full is truncated. Its harness has not failed.
                    if not (link.out_of_context and policy.turns):
                        raise
                    self._log_once(error)
            await policy.attempt.enter_grading()
            outcome, metrics = _read(result)
            if isinstance(outcome, str) and self.environments.lacks_reward(row):
                raise FatalError(
                    'agent.function returned a text, but environment.reward is "none", '
                    "so nothing grades it. "
                    "Return a number, or name a reward"
                )
            policy.add_reward(
                outcome
                if isinstance(outcome, float)
                else (await episode.step(outcome or "")).reward
            )
            episode.metrics.update(metrics)
        policy.graded = True
        closing_metrics = await episode.close()
        has_grade = outcome is not None or not self.environments.lacks_reward(row)
        return dataclasses.replace(
            policy.trajectory_so_far(), metrics=closing_metrics, graded=has_grade
        )

    async def close(self) -> None:
        await self._proxy.close()

    def _log_once(self, error: Exception) -> None:
        """For each type, so that the client's own error for a full context does not hide a bug."""
        if type(error) not in self._logged:
            self._logged.add(type(error))
            logger.warning(
                "The harness raised with its context full, so its answer is empty: %s",
                cause_of(error),
            )


def _trajectory(episode: Episode, policy: Recorder, link: EpisodeEndpoint) -> Trajectory:
    """Unless the environment has been given an answer, the rewards are on the harness's own scale."""
    trajectory = episode_trajectory(
        episode, policy, link.messages, out_of_context=link.out_of_context
    )
    return dataclasses.replace(
        trajectory, built_in=trajectory.built_in and episode.turns > 0, can_pass=True
    )


def _read(result: object) -> tuple[float | str | None, dict[str, Any]]:
    """The reward or the answer, and the metrics."""
    kinds, outcome, metrics = ["reward", "answer"], result, {}
    if (
        isinstance(result, Mapping)
        and len(given := [kind for kind in kinds if kind in result]) == 1
    ):
        kinds, metrics = given, dict(result)
        outcome = metrics.pop(given[0])
    if "answer" in kinds and isinstance(outcome, str | None):
        return outcome, metrics
    if "reward" in kinds and isinstance(outcome, SupportsFloat) and math.isfinite(outcome):
        return float(outcome), metrics
    raise UserError(
        "agent.function should return a finite reward, a text to grade, "
        "or a dict with one of them as `reward` or "
        f"`answer`, not {result!r:.80}"
    )


class _Program:
    def __init__(self, command: Sequence[str]) -> None:
        if not shutil.which(command[0]):
            raise UserError(
                f"agent.command: {command[0]!r} is not a program on the PATH, or the path of one"
            )
        first = next((word for word in command[1:] if not word.startswith("-")), "")
        if _SCRIPT.fullmatch(first) and not os.path.exists(first):
            raise UserError(
                f"agent.command: there is no file {first!r} beside the config or in the current "
                "folder"
            )
        self._command = command

    async def run(self, row: Row, base_url: str) -> str:
        variables = {
            "OPENAI_BASE_URL": base_url,
            "OPENAI_API_BASE": base_url,
            "OPENAI_API_KEY": "unused",
        }
        # Files, since a child that it leaves behind would keep a pipe open.
        with contextlib.ExitStack() as stack:
            stdin, stdout, stderr = (
                stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)
            )
            stdin.write(
                json.dumps(
                    {**row.extras, "prompt": row.prompt, "answer": row.answer}, default=str
                ).encode()
            )
            stdin.seek(0)
            environment = {**os.environ, **variables, **no_proxy_for_loopback()}
            with process_group(
                self._command, stdin=stdin, stdout=stdout, stderr=stderr, env=environment
            ) as process:
                code = await plugins.call(process.wait)
            if code:
                stderr.seek(max(stderr.seek(0, os.SEEK_END) - 300, 0))
                raise UserError(
                    f"agent.command exited with {code}: "
                    f"{stderr.read().decode(errors='replace').strip()}"
                )
            stdout.seek(0)
            return stdout.read().decode(errors="replace").strip()
