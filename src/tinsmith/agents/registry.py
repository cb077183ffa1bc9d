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
    "advisor": "tinsmith.agents.advisor.agent:Advisor",
    "harbor": "tinsmith.agents.harbor.agent:Harbor",
    "harness": "tinsmith.agents.harness:Harness",
    "miniswe": "tinsmith.agents.miniswe.agent:MiniSwe",
    "tools": "tinsmith.agents.tools.agent:ToolAgent",
}


@contextlib.asynccontextmanager
async def open_agent(
    table: Mapping[str, Any],
    environment: EnvironmentSettings,
    rows: Sequence[Row],
    *,
    whole: bool = True,
    needs_reward: bool = True,
) -> AsyncIterator[Agent]:
    """It has checked the rows. If they are not the `whole` run's, settings that none of them uses are let be."""
    config = dict(table)
    name = config.pop("name", None)
    if table and not isinstance(name, str):
        raise UserError(f"agent.name should be one of {', '.join(BUILT_INS)}")
    if name is not None:
        reject_unknown("agent.name", [name], BUILT_INS)
    with contextlib.closing(
        EnvironmentRegistry(environment, needs_reward=needs_reward)
    ) as environments:
        agent = (Agent if name is None else plugins.load(BUILT_INS[name], "agent.name"))(
            config, environments
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(agent.close)
            stack.push_async_callback(agent.end_episodes)
            problems = ErrorCollector()
            with problems.collect():
                if agent.uses_environment:
                    await environments.check(rows, whole=whole)
                elif environment != EnvironmentSettings():
                    raise UserError(
                        f"environment has no effect, since the {name} agent does its own grading"
                    )
            with problems.collect():
                await agent.check(rows)
            if name is not None and any(has_templated_prompt(row.prompt) for row in rows):
                problems.add(
                    UserError(
                        f"the {name} agent writes its own prompts, so no source can be templated"
                    )
                )
            problems.raise_if_any()
            yield agent
