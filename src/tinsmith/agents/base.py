"""What the rollouts of one run share. The plainest is a text environment's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.rows import Row
from tinsmith.envs.catalog import Environments
from tinsmith.rollout.episode import play
from tinsmith.rollout.prompts import Prompter
from tinsmith.rollout.recorder import Recorder
from tinsmith.rollout.trajectory import Trajectory


class Agent:
    """A run makes one, checks its rows before the model loads and its template after, calls it, and closes it."""

    uses_environment = True  # if not, the `[environment]` table is refused

    def __init__(self, config: Mapping[str, Any], environments: Environments) -> None:
        """`config` is the `[agent]` table without its `name`."""
        self.environments = environments

    async def check(self, rows: Sequence[Row]) -> None:
        """Raises `UserError` for whatever would make every rollout of a row fail, naming the row's `origin`."""

    def check_template(self, prompter: Prompter) -> None:
        """Raises `UserError` if the model's chat template cannot show what the rollouts will send."""

    async def as_sent(self, row: Row) -> Row:
        """With the prompt and the tools of its first model call, by which its length is measured. No side effects."""
        return dataclasses.replace(row, prompt=await self.environments.prompt(row)) if self.uses_environment else row

    async def __call__(self, row: Row, policy: Recorder) -> Trajectory:
        return await play(self.environments, row, policy)

    async def close(self) -> None:
        pass
