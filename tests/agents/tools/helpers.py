"""Plays an episode of the tool-using agent with scripted replies."""

import asyncio
import json

from tests.rollout.scripted import CHATML, ScriptedSampler, make_runner, row, tokenizer_with
from tinsmith.agents.registry import open_agent
from tinsmith.envs.registry import EnvironmentSettings

OVER = "<|over|>"
BARE = {"config": {"answer": {"instruction": ""}}}
QUESTION = row("Q", answer="42")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def played(
    agent,
    *replies,
    environment=BARE,
    template=CHATML,
    tokenizer=None,
    context=8192,
    task=QUESTION,
    **rollout,
):
    """Returns the episode's trajectory, or its failure. A text reply gets an end of turn."""
    tokenizer = tokenizer or tokenizer_with(template)
    sampler = ScriptedSampler(
        tokenizer, *(each + OVER if isinstance(each, str) else each for each in replies)
    )

    async def play():
        async with open_agent(
            {"name": "tools", **agent}, EnvironmentSettings.parse(environment), [task]
        ) as opened:
            rollouts = make_runner(opened, tokenizer, context, **rollout)
            opened.check_template(rollouts.prompt_builder)
            return await rollouts.group(task, sampler, [0])

    group = asyncio.run(play())
    return [*group.trajectories, *group.failures][0]


def observed(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]
