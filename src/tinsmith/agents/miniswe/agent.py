"""The `miniswe` agent, in which mini-swe-agent works on a copy of a repository.

An episode is rewarded if the repository's failing tests then pass. `session` imports the package,
so it is imported only inside the methods that run after `package.import_package`.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, PositiveFloat

from tinsmith.agents.base import Agent, check_template_shows_exchange
from tinsmith.agents.miniswe import package
from tinsmith.agents.miniswe.grading import RepositoryGrader
from tinsmith.agents.miniswe.repository import Repository
from tinsmith.agents.scratch import run_uninterrupted, scratch_folder
from tinsmith.agents.time_budget import ToolTimeBudget
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.envs.base import message_text, row_error
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.proxy.server import RecordingProxy
from tinsmith.rollout.recorder import Recorder
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.sandbox.factory import ConfiguredSandbox, SandboxSettings
from tinsmith.sandbox.supervisor_script import MAX_WALL_TIME_FACTOR

# These rows' tests run before the model loads. The others' run in their first episode.
_NUM_ROWS_CHECKED = 4


class MiniSweSettings(SandboxSettings):
    """The `[agent]` table of the `miniswe` agent."""

    repos_path: str | None = None
    """Where relative `repo` folders are. Unset, beside the data file, or for rows from no file
    in the current folder."""
    command_timeout: PositiveFloat = 30.0
    """Seconds for one command. It replaces the package's `environment.timeout`, which is
    refused."""
    max_tool_seconds: PositiveFloat | None = None
    """Seconds for all of an episode's commands, as for the `tools` agent."""
    test_timeout: PositiveFloat = 60
    """Seconds for all of a row's tests. Grading gets this time on top of `rollout.timeout`."""
    config_path: str | None = None
    """A YAML config of mini-swe-agent."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The same as a table, which is laid over the file."""


class MiniSweAgent(Agent):
    """Gives 1 if every required test passes after the package's agent has worked, else 0."""

    uses_environment = False

    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        super().__init__(config, environments)
        self._settings = settings = MiniSweSettings.parse(config, "agent")
        if settings.repos_path is not None and not os.path.isdir(settings.repos_path):
            raise UserError(f"agent.repos_path: {settings.repos_path} is not a folder")
        self._sandbox = ConfiguredSandbox(settings, "agent")
        package.import_package()
        self._config = package.read_config(settings.config_path, settings.config)
        self._config["environment"]["timeout"] = settings.command_timeout
        self._grader = RepositoryGrader(
            self._sandbox,
            settings.test_timeout,
            settings.disk_mb,
            self._config["environment"]["env"],
        )
        self._proxy = RecordingProxy()

    async def check(self, rows: Sequence[Row]) -> None:
        """Checks the config, every row and the sandbox, and runs the first rows' tests."""
        from tinsmith.agents.miniswe.session import check_config

        errors = ErrorCollector()
        with errors.collect():
            check_config(self._config)
        errors.map(rows, _task_text)
        repositories = errors.map(
            rows, lambda row: Repository.from_row(row, self._settings.repos_path)
        )
        errors.raise_if_any()
        await self._sandbox.check()
        for row, repository in zip(rows[:_NUM_ROWS_CHECKED], repositories, strict=False):
            await self._grader.required_tests(row, repository)

    def columns(self, row: Row) -> tuple[str, ...]:
        return ("repo", "tests")

    def check_template(self, prompt_builder: PromptBuilder) -> None:
        from tinsmith.agents.miniswe.session import first_request

        messages, tools = first_request(self._config, "?")
        remedy = 'set agent.config.model.model_class = "litellm_textbased"' if tools else ""
        check_template_shows_exchange(prompt_builder, tools, system=messages[:1], remedy=remedy)

    async def with_first_prompt(self, row: Row) -> Row:
        from tinsmith.agents.miniswe.session import first_request

        messages, tools = first_request(self._config, _task_text(row))
        return dataclasses.replace(row, prompt=messages, extras={**row.extras, "tools": tools})

    async def close(self) -> None:
        await self._proxy.close()

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        """Runs the package's agent in a copy of the row's repository, and grades that copy."""
        from tinsmith.agents.miniswe.session import OUT_OF_CONTEXT, MiniSweSession

        task = _task_text(row)
        repository = Repository.from_row(row, self._settings.repos_path)
        required = await self._grader.required_tests(row, repository)
        async with scratch_folder() as work_folder:
            await run_uninterrupted(repository.copy, work_folder)
            async with self._proxy.episode(policy) as endpoint:
                policy.trajectory_so_far = lambda: Trajectory(
                    policy.turns, endpoint.messages, out_of_context=endpoint.out_of_context
                )
                session = MiniSweSession(self._config, endpoint.base_url, endpoint.model)
                time_budget = ToolTimeBudget(policy.attempt, self._settings.max_tool_seconds)
                exit_status = await session.run(task, self._sandbox, work_folder, time_budget)
            await policy.attempt.enter_grading()
            # Code that hangs must reach the tests' own time limit, and score 0 there.
            policy.attempt.extend(self._settings.test_timeout * MAX_WALL_TIME_FACTOR)
            share_passed = await self._grader.share_passed(repository, work_folder, required)
            num_reverted = await run_uninterrupted(repository.count_reverted, work_folder)
        policy.add_reward(float(share_passed == 1))
        metrics = {
            "tests_passed": share_passed,
            "submitted": float(exit_status == "Submitted"),
            "commands": session.num_commands,
            "reverted_files": num_reverted,
        }
        return Trajectory(policy.turns, endpoint.messages, metrics, exit_status == OUT_OF_CONTEXT)


def _task_text(row: Row) -> str:
    if [message["role"] for message in row.prompt] != ["user"]:
        raise row_error(
            row, "its prompt should be the task alone. agent.config has the system prompt"
        )
    return message_text(row.prompt[0])
