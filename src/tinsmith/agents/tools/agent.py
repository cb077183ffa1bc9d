"""The `tools` agent: its settings, and the tools and sandbox that its episodes share."""

import asyncio
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from tinsmith.agents.base import Agent, check_template_shows_exchange
from tinsmith.agents.scratch import await_uninterrupted
from tinsmith.agents.tools.loop import ToolLoop, ToolLoopSettings
from tinsmith.agents.tools.tool import Tool, Toolbox, ToolContext
from tinsmith.agents.tools.workspace import Workspace, editor, python, shell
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
from tinsmith.system import plugins

_SANDBOXED_TOOLS: Mapping[str, Callable[..., Any]] = {
    "python": python,
    "shell": shell,
    "editor": editor,
}
# Two calls of each tool, of which the second should print 7.
_SELF_CHECKS = {"python": ["kept = 7", "print(kept)"], "shell": ["echo 7 > kept", "cat kept"]}
_SELF_CHECK_SECONDS = 60
_TOOLS_KEY = "agent.tools"


class ToolSettings(ToolLoopSettings, SandboxSettings):
    """The `[agent]` table of the `tools` agent."""

    tools: list[plugins.Plugin] = Field(min_length=1)
    """Any of `python`, `shell`, `editor`, `search` and `finish`, and your own as `module:name`."""
    max_output_chars: int = Field(4000, ge=1)
    """A longer result loses its middle."""
    command_timeout: float = Field(30.0, gt=0)
    """Seconds for one call of `python`, `shell` or `editor`."""
    search: RetrieverSettings | None = None
    """The retriever of the `search` tool."""

    @property
    def needs_sandbox(self) -> bool:
        return any(name in self.tools for name in _SANDBOXED_TOOLS)

    @model_validator(mode="after")
    def _check_keys_fit_tools(self) -> Self:
        if not self.needs_sandbox:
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
    """Has the model call tools until it answers, and the row's environment grade that answer."""

    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        super().__init__(config, environments)
        settings = ToolSettings.parse(config, "agent")
        self._settings = settings
        self._sandbox = ConfiguredSandbox(settings, "agent") if settings.needs_sandbox else None
        self._retriever = settings.search and Retriever(settings.search, "agent.search")
        self._toolbox = Toolbox(map(self._load_tool, settings.tools), settings.max_output_chars)

    # This method is the `search` tool, so the model sees its name and its docstring.
    async def search(self, query: str) -> str:
        """Finds passages that match the query."""
        assert self._retriever
        return await self._retriever.search(query)

    async def check(self, rows: Sequence[Row]) -> None:
        """Refuses rows with tools of their own, and tries the retriever and the sandbox."""
        errors = ErrorCollector()
        cause = f"its `tools` have no effect, since the model gets {_TOOLS_KEY}. Remove the column"
        for row in rows:
            if row.tools:
                errors.add(row_error(row, cause))
        if self._retriever:
            with errors.collect():
                await self._retriever.check()
        if self._sandbox:
            with errors.collect():
                await self._sandbox.check()
                await self._check_sandboxed_tools(self._sandbox)
        errors.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...] | None:
        has_user_tool = any(":" in plugins.name_of(tool) for tool in self._settings.tools)
        return None if has_user_tool else super().columns(row)

    def check_template(self, prompt_builder: PromptBuilder) -> None:
        check_template_shows_exchange(prompt_builder, self._toolbox.schemas)

    async def with_first_prompt(self, row: Row) -> Row:
        row = await super().with_first_prompt(row)
        return dataclasses.replace(row, extras={"tools": self._toolbox.schemas})

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        row = copy.deepcopy(row)  # A tool may change it.
        if not self._sandbox:
            return await self._run_loop(ToolContext(row), policy)
        workspace = Workspace(row, self._sandbox, self._settings.command_timeout)
        try:
            return await self._run_loop(workspace, policy)
        finally:
            await await_uninterrupted(asyncio.create_task(workspace.close()))

    def _load_tool(self, plugin: plugins.Plugin) -> Tool:
        if isinstance(plugin, str) and ":" not in plugin:
            built_ins: dict[str, Callable[..., Any]] = {
                **_SANDBOXED_TOOLS,
                "search": self.search,
                "finish": finish,
            }
            with error_prefix(_TOOLS_KEY):
                reject_unknown("tool", [plugin], built_ins, 'Name your own as "module:name"')
            return Tool(built_ins[plugin], _TOOLS_KEY)
        return Tool(plugins.load(plugin, _TOOLS_KEY), _TOOLS_KEY)

    async def _check_sandboxed_tools(self, sandbox: ConfiguredSandbox) -> None:
        """Refuses a tool that could never work, which would be scored as the model's failure."""
        tools = self._settings.tools
        sandbox_name = plugins.name_of(self._settings.sandbox)
        if "python" in tools and not sandbox.has_interpreter:
            raise UserError(
                f"{_TOOLS_KEY}: python needs a sandbox with an `interpreter` method, which "
                f"{sandbox_name} lacks (docs/sandbox.md). Add that, or leave python out: the shell "
                "can run scripts"
            )
        workspace = Workspace(Row([]), sandbox, _SELF_CHECK_SECONDS)
        try:
            for tool, inputs in _SELF_CHECKS.items():
                if tool not in tools:
                    continue
                outputs = [await _SANDBOXED_TOOLS[tool](text, workspace) for text in inputs]
                if outputs[-1] != "7":
                    raise UserError(
                        f"{_TOOLS_KEY}: {tool} does not work in {sandbox_name}: "
                        f"{inputs} gave {outputs!r:.300}"
                    )
        except SandboxError as error:
            raise UserError(f"agent.sandbox: {sandbox_name} does not work: {error}") from error
        finally:
            await workspace.close()

    async def _run_loop(self, context: ToolContext, policy: Recorder) -> Trajectory:
        episode = await self.environments.open(context.row)
        loop = ToolLoop(self._settings, self._toolbox, context, episode, policy)
        policy.wrong_reward = episode.wrong_reward or 0.0

        def current_trajectory() -> Trajectory:
            trajectory = episode_trajectory(
                episode, policy, loop.transcript, out_of_context=loop.out_of_context
            )
            return dataclasses.replace(trajectory, metrics={**loop.metrics, **trajectory.metrics})

        policy.trajectory_so_far = current_trajectory
        with close_on_failure(episode):
            await loop.run()
        policy.graded = True
        metrics = loop.metrics | await episode.close()
        return dataclasses.replace(current_trajectory(), metrics=metrics)


# This function is the `finish` tool, so the model sees its name and its docstring.
async def finish(answer: str, context: ToolContext) -> str:
    """Ends the task with your final answer, in the form that was asked for."""
    context.answer = answer
    return "Submitted."
