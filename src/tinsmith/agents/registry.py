"""Makes the agent that the `[agent]` table names."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from tinsmith.agents.base import Agent
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.rows import Row, has_templated_prompt
from tinsmith.envs.registry import EnvironmentRegistry, EnvironmentSettings
from tinsmith.system import plugins

# Each is a subclass of `Agent`, and is imported only when a run names it.
BUILT_INS = {
    "advisor": "tinsmith.agents.advisor.agent:AdvisorAgent",
    "harbor": "tinsmith.agents.harbor.agent:HarborAgent",
    "harness": "tinsmith.agents.harness:HarnessAgent",
    "miniswe": "tinsmith.agents.miniswe.agent:MiniSweAgent",
    "tools": "tinsmith.agents.tools.agent:ToolAgent",
}


@contextlib.asynccontextmanager
async def open_agent(
    table: Mapping[str, Any],
    environment: EnvironmentSettings,
    rows: Sequence[Row],
    *,
    has_every_row: bool = True,
    needs_reward: bool = True,
) -> AsyncIterator[Agent]:
    """Yields the agent that the `[agent]` table names, once it has checked the rows.

    With no table, that is a plain `Agent`. `has_every_row` and `needs_reward` are as for
    `EnvironmentRegistry`. Raises one `UserError` with every problem that the checks find.
    """
    config = dict(table)
    name = config.pop("name", None)
    if table and not isinstance(name, str):
        raise UserError(f"agent.name should be one of {', '.join(BUILT_INS)}")
    if name is not None:
        reject_unknown("agent.name", [name], BUILT_INS)
    async with contextlib.AsyncExitStack() as stack:
        environments = EnvironmentRegistry(environment, needs_reward=needs_reward)
        stack.callback(environments.close)
        agent_class = Agent if name is None else plugins.load(BUILT_INS[name], "agent.name")
        agent = agent_class(config, environments)
        stack.push_async_callback(agent.close)
        stack.push_async_callback(agent.end_episodes)

        errors = ErrorCollector()
        with errors.collect():
            if agent.uses_environment:
                await environments.check(rows, has_every_row=has_every_row)
            elif environment != EnvironmentSettings():
                raise UserError(
                    f"environment has no effect, since the {name} agent does its own grading"
                )
        with errors.collect():
            await agent.check(rows)
        if name is not None and any(has_templated_prompt(row.prompt) for row in rows):
            message = f"the {name} agent writes its own prompts, so no source can be templated"
            errors.add(UserError(message))
        errors.raise_if_any()
        yield agent
