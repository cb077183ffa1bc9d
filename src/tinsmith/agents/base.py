"""What the rollouts of one run share. The plainest is a text environment's."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.core.rows import Messages, Row
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.episode import run_text_episode
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.recorder import Recorder
from tinsmith.rollout.trajectory import Trajectory

_PATIENCE = 60  # seconds for a cancelled episode to clear up


class Agent:
    """A run makes one, checks its rows before the model loads and its template after, calls it, and closes it."""

    uses_environment = True  # if not, the `[environment]` table is refused

    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        """`config` is the `[agent]` table without its `name`."""
        self.environments = environments
        self._playing: set[asyncio.Task[Any]] = set()

    async def check(self, rows: Sequence[Row]) -> None:
        """Raises `UserError` for whatever would make every rollout of a row fail, naming the row's `origin`."""

    def columns(self, row: Row) -> tuple[str, ...] | None:
        """Names the columns read beside the prompt and the answer. None means that the user's code has them all."""
        return self.environments.columns(row) if self.uses_environment else None

    def check_template(self, prompt_builder: PromptBuilder) -> None:
        """Raises `UserError` if the model's chat template cannot show what the rollouts will send."""

    async def with_first_prompt(self, row: Row) -> Row:
        """With the prompt and the tools of its first model call, by which its length is measured. No side effects."""
        return (
            dataclasses.replace(row, prompt=await self.environments.prompt(row))
            if self.uses_environment
            else row
        )

    async def __call__(self, row: Row, policy: Recorder) -> Trajectory:
        task = asyncio.current_task()
        assert task
        self._playing.add(task)
        try:
            return await self.play(row, policy)
        finally:
            self._playing.discard(task)

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        return await run_text_episode(self.environments, row, policy)

    async def end_episodes(self) -> None:
        """Comes before `close`. Nothing else waits for a cancelled episode to stop its commands and clear up."""
        for task in self._playing:
            if not task.cancelling():
                task.cancel()
        while self._playing and (await asyncio.wait(self._playing, timeout=_PATIENCE))[0]:
            pass

    async def close(self) -> None:
        pass


def check_exchange(
    prompt_builder: PromptBuilder,
    tools: Sequence[Mapping[str, Any]],
    *,
    system: Messages = (),
    remedy: str = "",
) -> None:
    """Refuses a template that cannot show a request, a reply, and a tool's result or else the user's next message."""
    exchange = [
        {"role": role, "content": "text"}
        for role in ("user", "assistant", "tool" if tools else "user")
    ]
    try:
        prompt_builder.prompt([*system, *exchange], tools)
    except UserError as error:
        raise UserError(f"{error}, or {remedy}" if remedy else str(error)) from error
