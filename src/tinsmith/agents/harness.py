"""The `harness` agent, which trains the user's own function or program.

The harness talks to the model through the recording proxy.
"""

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
from tinsmith.agents.scratch import read_tail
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

_SCRIPT_NAME = re.compile(r"[\w./-]+\.(py|js|mjs|ts|sh|rb)")


class HarnessSettings(Settings):
    """The `[agent]` table of the `harness` agent."""

    function: plugins.Plugin | None = None
    """`module:name` of a function of `(row, base_url)`, sync or async."""
    command: list[str] | None = Field(None, min_length=1)
    """A program and its arguments, in the place of `function`."""

    @model_validator(mode="after")
    def _check_one_harness(self) -> Self:
        if (self.function is None) == (self.command is None):
            raise ValueError('give either function = "module:name" or command = ["program", ...]')
        return self


class HarnessAgent(Agent):
    """Gives each attempt a URL of its own, and runs the user's harness against it."""

    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        super().__init__(config, environments)
        settings = HarnessSettings.parse(config, "agent")
        if settings.command:
            self._harness = _CommandHarness(settings.command).run
        else:
            assert settings.function
            # The function's client would send every prompt, and the URL's secret, to an HTTP proxy.
            # This comes before the import, because the function's module may make that client.
            if urllib.request.getproxies_environment():
                os.environ.update(no_proxy_for_loopback())
            self._harness = plugins.load_function(
                settings.function, "agent.function", "row", "base_url"
            )
        self._proxy = RecordingProxy()
        self._logged_error_types: set[type[Exception]] = set()

    async def check(self, rows: Sequence[Row]) -> None:
        check_each(rows, self._check_row)

    def columns(self, row: Row) -> None:
        """Returns None, because the harness is given the whole row."""

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        """Runs the harness, and takes its reward or has the environment grade its answer."""
        episode = await self.environments.open(row)
        policy.wrong_reward = episode.wrong_reward or 0.0
        with close_on_failure(episode):
            harness_row = copy.deepcopy(dataclasses.replace(row, prompt=episode.prompt))
            async with self._proxy.episode(policy) as endpoint:
                policy.trajectory_so_far = lambda: _trajectory(episode, policy, endpoint)
                result = await self._run_harness(harness_row, policy, endpoint)
            await policy.attempt.enter_grading()
            outcome, metrics = _parse_result(result)
            policy.add_reward(await self._reward(outcome, row, episode))
            episode.metrics.update(metrics)
        policy.graded = True
        closing_metrics = await episode.close()
        has_grade = outcome is not None or not self.environments.lacks_reward(row)
        return dataclasses.replace(
            policy.trajectory_so_far(), metrics=closing_metrics, graded=has_grade
        )

    async def close(self) -> None:
        await self._proxy.close()

    def _check_row(self, row: Row) -> None:
        if self.environments.is_multi_turn(row):
            raise row_error(
                row,
                "its environment may take several turns, but a harness gives one answer and sees "
                "no observation. Set environment.max_turns = 1",
            )

    async def _run_harness(self, row: Row, policy: Recorder, endpoint: EpisodeEndpoint) -> object:
        """Returns what the harness returns, or None if it raises once the context is full."""
        try:
            return await plugins.call(self._harness, row, endpoint.base_url)
        except Exception as error:
            # An attempt that fills the context is truncated. Its harness has not failed.
            if not (endpoint.out_of_context and policy.turns):
                raise
            self._log_once(error)
            return None

    async def _reward(self, outcome: float | str | None, row: Row, episode: Episode) -> float:
        if isinstance(outcome, float):
            return outcome
        if isinstance(outcome, str) and self.environments.lacks_reward(row):
            raise FatalError(
                'agent.function returned a text, but environment.reward is "none", so nothing '
                "grades it. Return a number, or name a reward"
            )
        step = await episode.step(outcome or "")
        return step.reward

    def _log_once(self, error: Exception) -> None:
        """Logs the first error of each type, so that a client's context error hides no bug."""
        if type(error) not in self._logged_error_types:
            self._logged_error_types.add(type(error))
            logger.warning(
                "The harness raised with its context full, so its answer is empty: %s",
                cause_of(error),
            )


def _trajectory(episode: Episode, policy: Recorder, endpoint: EpisodeEndpoint) -> Trajectory:
    """Returns the attempt as it stands.

    Its reward is on a built-in's scale only if the environment has been given an answer.
    """
    trajectory = episode_trajectory(
        episode, policy, endpoint.messages, out_of_context=endpoint.out_of_context
    )
    return dataclasses.replace(
        trajectory, built_in=trajectory.built_in and episode.turns > 0, can_pass=True
    )


def _parse_result(result: object) -> tuple[float | str | None, dict[str, Any]]:
    """Returns the reward or the answer in a harness's result, and its metrics."""
    allowed_kinds = ["reward", "answer"]
    outcome = result
    metrics = {}
    if isinstance(result, Mapping):
        present_kinds = [kind for kind in allowed_kinds if kind in result]
        if len(present_kinds) == 1:
            allowed_kinds = present_kinds
            metrics = dict(result)
            outcome = metrics.pop(present_kinds[0])
    if "answer" in allowed_kinds and isinstance(outcome, str | None):
        return outcome, metrics
    if "reward" in allowed_kinds and isinstance(outcome, SupportsFloat) and math.isfinite(outcome):
        return float(outcome), metrics
    raise UserError(
        "agent.function should return a finite reward, a text to grade, or a dict with one of "
        f"them as `reward` or `answer`, not {result!r:.80}"
    )


class _CommandHarness:
    """A program that reads a row as JSON, and prints its answer."""

    def __init__(self, command: Sequence[str]) -> None:
        if not shutil.which(command[0]):
            raise UserError(
                f"agent.command: {command[0]!r} is not a program on the PATH, or the path of one"
            )
        first_argument = next((word for word in command[1:] if not word.startswith("-")), "")
        if _SCRIPT_NAME.fullmatch(first_argument) and not os.path.exists(first_argument):
            raise UserError(
                f"agent.command: there is no file {first_argument!r} beside the config or in the "
                "current folder"
            )
        self._command = command

    async def run(self, row: Row, base_url: str) -> str:
        """Runs the program and returns what it printed. Raises `UserError` if it fails."""
        environment = {
            **os.environ,
            "OPENAI_BASE_URL": base_url,
            "OPENAI_API_BASE": base_url,
            "OPENAI_API_KEY": "unused",
            **no_proxy_for_loopback(),
        }
        columns = {**row.extras, "prompt": row.prompt, "answer": row.answer}
        # The streams are files, since a child that the program leaves would keep a pipe open.
        with (
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
        ):
            stdin.write(json.dumps(columns, default=str).encode())
            stdin.seek(0)
            with process_group(
                self._command, stdin=stdin, stdout=stdout, stderr=stderr, env=environment
            ) as process:
                exit_code = await plugins.call(process.wait)
            if exit_code:
                raise UserError(f"agent.command exited with {exit_code}: {read_tail(stderr)}")
            stdout.seek(0)
            return stdout.read().decode(errors="replace").strip()
