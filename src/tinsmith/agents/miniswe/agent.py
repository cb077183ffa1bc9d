"""The mini-swe-agent package works on a copy of a repository, and is rewarded when the failing tests pass."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, PositiveFloat

from tinsmith.agents.base import Agent, check_exchange
from tinsmith.agents.miniswe import package
from tinsmith.agents.miniswe.grading import Grader
from tinsmith.agents.miniswe.repository import Repository
from tinsmith.agents.scratch import scratch_folder, uninterrupted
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
from tinsmith.sandbox.supervisor_script import PATIENCE

_TRIED_AT_THE_START = (
    4  # rows whose tests run before the model loads; the others' run in their first episode
)


class MiniSweSettings(SandboxSettings):
    repos_path: str | None = None
    """Where relative `repo` folders are. Unset, beside the data file, or for rows from no file in the current
    folder."""
    command_timeout: PositiveFloat = 30.0
    """Seconds for one command. It replaces the package's `environment.timeout`, which is refused."""
    max_tool_seconds: PositiveFloat | None = None
    """Seconds for all of an episode's commands, as for the `tools` agent."""
    test_timeout: PositiveFloat = 60
    """Seconds for all of a row's tests. Grading gets this time on top of `rollout.timeout`."""
    config_path: str | None = None
    """A YAML config of mini-swe-agent."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The same as a table, which is laid over the file."""


class MiniSwe(Agent):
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
        self._grader = Grader(
            self._sandbox,
            settings.test_timeout,
            settings.disk_mb,
            self._config["environment"]["env"],
        )
        self._proxy = RecordingProxy()

    async def check(self, rows: Sequence[Row]) -> None:
        from tinsmith.agents.miniswe.session import check_config

        problems = ErrorCollector()
        with problems.collect():
            check_config(self._config)
        problems.map(rows, _task)
        repositories = problems.map(rows, lambda row: Repository.of(row, self._settings.repos_path))
        problems.raise_if_any()
        await self._sandbox.check()
        for row, repository in zip(rows[:_TRIED_AT_THE_START], repositories, strict=False):
            await self._grader.required(row, repository)

    def columns(self, row: Row) -> tuple[str, ...]:
        return ("repo", "tests")

    def check_template(self, prompt_builder: PromptBuilder) -> None:
        from tinsmith.agents.miniswe.session import first_request

        messages, tools = first_request(self._config, "?")
        remedy = 'set agent.config.model.model_class = "litellm_textbased"' if tools else ""
        check_exchange(prompt_builder, tools, system=messages[:1], remedy=remedy)

    async def with_first_prompt(self, row: Row) -> Row:
        from tinsmith.agents.miniswe.session import first_request

        messages, tools = first_request(self._config, _task(row))
        return dataclasses.replace(row, prompt=messages, extras={**row.extras, "tools": tools})

    async def close(self) -> None:
        await self._proxy.close()

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        from tinsmith.agents.miniswe.session import OUT_OF_CONTEXT, Session

        task, repository = _task(row), Repository.of(row, self._settings.repos_path)
        required = await self._grader.required(row, repository)
        async with scratch_folder() as work:
            await uninterrupted(repository.copy, work)
            async with self._proxy.episode(policy) as link:
                policy.trajectory_so_far = lambda: Trajectory(
                    policy.turns, link.messages, out_of_context=link.out_of_context
                )
                session = Session(self._config, link.base_url, link.model)
                time = ToolTimeBudget(policy.attempt, self._settings.max_tool_seconds)
                ending = await session.run(task, self._sandbox, work, time)
            await policy.attempt.enter_grading()
            policy.attempt.extend(
                self._settings.test_timeout * PATIENCE
            )  # so that code which hangs scores 0
            share = await self._grader.share_passed(repository, work, required)
            reverted = await uninterrupted(repository.count_reverted, work)
        policy.add_reward(float(share == 1))
        metrics = {
            "tests_passed": share,
            "submitted": float(ending == "Submitted"),
            "commands": session.commands,
        }
        return Trajectory(
            policy.turns,
            link.messages,
            metrics | {"reverted_files": reverted},
            ending == OUT_OF_CONTEXT,
        )


def _task(row: Row) -> str:
    if [message["role"] for message in row.prompt] != ["user"]:
        raise row_error(
            row, "its prompt should be the task alone. agent.config has the system prompt"
        )
    return message_text(row.prompt[0])
