"""The agent that has the model call tools until it answers: its settings, and what its episodes share."""

import asyncio
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from tinsmith.agents.base import Agent, check_exchange
from tinsmith.agents.scratch import to_its_end
from tinsmith.agents.tools import workspace
from tinsmith.agents.tools.loop import LoopSettings, ToolLoop
from tinsmith.agents.tools.tool import Tool, Toolbox, ToolContext
from tinsmith.agents.tools.workspace import Workspace
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError, error_prefix, reject_unknown
from tinsmith.core.rows import Row
from tinsmith.envs.base import row_error
from tinsmith.envs.builtin.search.retriever import Retriever, RetrieverSettings
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.episode import close_on_failure, episode_trajectory
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.recorder import Recorder
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.sandbox.base import SandboxError
from tinsmith.sandbox.factory import ConfiguredSandbox, SandboxSettings
from tinsmith.sandbox.local import GRACE
from tinsmith.system import plugins

_SANDBOXED: Mapping[str, Callable[..., Any]] = {
    "python": workspace.python,
    "shell": workspace.shell,
    "editor": workspace.editor,
}
_KEY = "agent.tools"


class ToolSettings(LoopSettings, SandboxSettings):
    tools: list[plugins.Plugin] = Field(min_length=1)
    """Any of `python`, `shell`, `editor`, `search` and `finish`, and your own as `module:name`."""
    max_output_chars: int = Field(4000, ge=1)
    """A longer result loses its middle."""
    command_timeout: float = Field(30.0, gt=0)
    """Seconds for one call of `python`, `shell` or `editor`."""
    search: RetrieverSettings | None = None
    """The retriever of the `search` tool."""

    @property
    def sandboxed(self) -> bool:
        return any(name in self.tools for name in _SANDBOXED)

    @model_validator(mode="after")
    def _fits_the_tools(self) -> Self:
        if not self.sandboxed:
            self.reject_ineffective(
                [*SandboxSettings.model_fields, "command_timeout"],
                "tools has python, shell or editor",
            )
        if "search" not in self.tools:
            self.reject_ineffective(["search"], "tools has search")
        elif self.search is None:
            raise ValueError(
                "the search tool needs agent.search.corpus_path or agent.search.search_url"
            )
        return self


class ToolAgent(Agent):
    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        super().__init__(config, environments)
        self._settings = settings = ToolSettings.parse(config, "agent")
        self._sandbox = ConfiguredSandbox(settings, "agent") if settings.sandboxed else None
        self._retriever = settings.search and Retriever(settings.search, "agent.search")
        self._toolbox = Toolbox(map(self._tool, settings.tools), settings.max_output_chars)

    def _tool(self, given: plugins.Plugin) -> Tool:
        built_ins: dict[str, Callable[..., Any]] = {
            **_SANDBOXED,
            "search": self.search,
            "finish": finish,
        }
        if isinstance(given, str) and ":" not in given:
            with error_prefix(_KEY):
                reject_unknown("tool", [given], built_ins, 'Name your own as "module:name"')
            return Tool(built_ins[given], _KEY)
        return Tool(plugins.load(given, _KEY), _KEY)

    async def search(self, query: str) -> str:
        """Finds passages that match the query."""
        assert self._retriever
        return await self._retriever.find(query)

    async def check(self, rows: Sequence[Row]) -> None:
        problems = ErrorCollector()
        for row in rows:
            if row.tools:
                problems.add(
                    row_error(
                        row,
                        f"its `tools` have no effect, since the model gets {_KEY}. "
                        "Remove the column",
                    )
                )
        if self._retriever:
            with problems.collect():
                await self._retriever.check()
        if self._sandbox:
            with problems.collect():
                await self._sandbox.check()
                await self._try(self._sandbox)
        problems.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...] | None:
        has_own_tool = any(":" in plugins.name_of(tool) for tool in self._settings.tools)
        return None if has_own_tool else super().columns(row)

    async def _try(self, sandbox: ConfiguredSandbox) -> None:
        """A tool that could never work would otherwise only be scored as the model's failure."""
        tools, name = self._settings.tools, plugins.name_of(self._settings.sandbox)
        if "python" in tools and not sandbox.has_interpreter:
            raise UserError(
                f"{_KEY}: python needs a sandbox with an `interpreter` method, "
                f"which {name} lacks (docs/sandbox.md). "
                "Add that, or leave python out: the shell can run scripts"
            )
        workspace = Workspace(Row([]), sandbox, GRACE)
        trials = {"python": ["kept = 7", "print(kept)"], "shell": ["echo 7 > kept", "cat kept"]}
        try:
            for tool in (each for each in trials if each in tools):
                shown = [await _SANDBOXED[tool](text, workspace) for text in trials[tool]]
                if shown[-1] != "7":
                    raise UserError(
                        f"{_KEY}: {tool} does not work in {name}: "
                        f"{trials[tool]} gave {shown!r:.300}"
                    )
        except SandboxError as error:
            raise UserError(f"agent.sandbox: {name} does not work: {error}") from error
        finally:
            await workspace.close()

    def check_template(self, prompt_builder: PromptBuilder) -> None:
        check_exchange(prompt_builder, self._toolbox.schemas)

    async def with_first_prompt(self, row: Row) -> Row:
        return dataclasses.replace(
            await super().with_first_prompt(row), extras={"tools": self._toolbox.schemas}
        )

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        row = copy.deepcopy(row)  # a tool may change it
        if not self._sandbox:
            return await self._play(ToolContext(row), policy)
        workspace = Workspace(row, self._sandbox, self._settings.command_timeout)
        try:
            return await self._play(workspace, policy)
        finally:
            await to_its_end(asyncio.create_task(workspace.close()))

    async def _play(self, context: ToolContext, policy: Recorder) -> Trajectory:
        episode = await self.environments.open(context.row)
        loop = ToolLoop(self._settings, self._toolbox, context, episode, policy)
        policy.wrong_reward = episode.wrong_reward or 0.0

        def so_far() -> Trajectory:
            trajectory = episode_trajectory(
                episode, policy, loop.transcript, out_of_context=loop.out_of_context
            )
            return dataclasses.replace(trajectory, metrics={**loop.metrics, **trajectory.metrics})

        policy.trajectory_so_far = so_far
        with close_on_failure(episode):
            await loop.run()
        policy.graded = True
        metrics = loop.metrics | await episode.close()
        return dataclasses.replace(so_far(), metrics=metrics)


async def finish(answer: str, context: ToolContext) -> str:
    """Ends the task with your final answer, in the form that was asked for."""
    context.answer = answer
    return "Submitted."
