"""The base class of agents, which by itself plays a row's text environment."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.chat.introspection import dummy_chats
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Messages, Row
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.episode import run_text_episode
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.recorder import Recorder
from tinsmith.rollout.trajectory import Trajectory

_CLEANUP_SECONDS = 60  # for cancelled episodes to clean up


class Agent:
    """A rollout function, with the state that the rollouts of one run share.

    A run makes one, checks its rows before the model loads and its chat template after, calls it
    for each attempt, and closes it. A subclass overrides `run_text_episode`.
    """

    uses_environment = True  # If this is false, an `[environment]` table is refused.

    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        """`config` is the `[agent]` table without its `name`."""
        self.environments = environments
        self._episode_tasks: set[asyncio.Task[Any]] = set()

    async def check(self, rows: Sequence[Row]) -> None:
        """Raises `UserError` for whatever would make every rollout of a row fail."""

    def columns(self, row: Row) -> tuple[str, ...] | None:
        """Returns the columns that are read beside the prompt and the answer.

        None means that the user's code gets them all.
        """
        return self.environments.columns(row) if self.uses_environment else None

    def check_template(self, prompt_builder: PromptBuilder) -> None:
        """Raises `UserError` if the chat template cannot show what the rollouts will send."""

    async def with_first_prompt(self, row: Row) -> Row:
        """Returns the row with the prompt and the tools of its first model call.

        The row's length is measured by these, so this must have no side effects.
        """
        if not self.uses_environment:
            return row
        return dataclasses.replace(row, prompt=await self.environments.prompt(row))

    async def __call__(self, row: Row, policy: Recorder) -> Trajectory:
        task = asyncio.current_task()
        assert task
        self._episode_tasks.add(task)
        try:
            return await self.play(row, policy)
        finally:
            self._episode_tasks.discard(task)

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        """Plays one episode of the row, with `policy` as the model."""
        return await run_text_episode(self.environments, row, policy)

    async def end_episodes(self) -> None:
        """Cancels the running episodes, and waits for them to stop their commands and clean up.

        Call this before `close`, because nothing else waits for a cancelled episode.
        """
        for task in self._episode_tasks:
            if not task.cancelling():
                task.cancel()
        while self._episode_tasks:
            finished, _ = await asyncio.wait(self._episode_tasks, timeout=_CLEANUP_SECONDS)
            if not finished:
                break

    async def close(self) -> None:
        """Releases what the episodes shared, such as a proxy or a child process."""


def check_template_shows_exchange(
    prompt_builder: PromptBuilder,
    tools: Sequence[Mapping[str, Any]],
    *,
    system: Messages = (),
    remedy: str = "",
) -> None:
    """Raises `UserError` unless the chat template can show a short conversation.

    That is a request, a reply, and a tool's result or, with no `tools`, the user's next message.
    """
    roles = ("user", "assistant", "tool" if tools else "user")
    exchange = [{"role": role, "content": "text"} for role in roles]
    if tools and prompt_builder.template.info.shows_tool_calls:
        exchange[1] = dummy_chats.CALL_MESSAGE
    try:
        prompt_builder.prompt([*system, *exchange], tools)
    except UserError as error:
        raise UserError(f"{error}, or {remedy}" if remedy else str(error)) from error
