"""The `harbor` agent, which runs each rollout as a trial of the `harbor` package.

Harbor's own agent talks to the model through the recording proxy.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.agents.base import Agent
from tinsmith.agents.harbor.process import HarborProcess
from tinsmith.agents.harbor.settings import HarborSettings
from tinsmith.core.error_collector import check_each
from tinsmith.core.grader_errors import BadResultError
from tinsmith.core.rows import Row
from tinsmith.data.readers.harbor_tasks import TASK_COLUMN
from tinsmith.envs.base import row_error
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.proxy.server import RecordingProxy
from tinsmith.rollout.recorder import Recorder
from tinsmith.rollout.trajectory import Trajectory

_UNUSED_URL = "http://127.0.0.1:1/v1"  # for the trial that is checked and never run


class HarborAgent(Agent):
    """Has a child process run each trial, and takes the reward from the task's verifier."""

    uses_environment = False

    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        super().__init__(config, environments)
        self._settings = HarborSettings.parse(config, "agent")
        self.process = HarborProcess(self._settings.python_path or sys.executable)
        self._proxy = RecordingProxy()

    async def check(self, rows: Sequence[Row]) -> None:
        tasks = list(dict.fromkeys(check_each(rows, _task_path)))
        if tasks:
            config = self._settings.trial_config(tasks[0], _UNUSED_URL, "policy")
            await self.process.request({"action": "check", "config": config, "tasks": tasks})

    def columns(self, row: Row) -> tuple[str, ...]:
        return (TASK_COLUMN,)

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        """Runs one trial. Raises `BadResultError` for a failure that the model may have caused."""

        async def enter_stage(stage: str, seconds: float) -> None:
            if stage == "generate":
                await policy.attempt.enter_generation()
            else:
                await policy.attempt.enter_grading()
            policy.attempt.extend(seconds)  # A trial within its task's limits must be graded.

        with policy.attempt.paused():
            await self.process.start()
        async with self._proxy.episode(policy) as endpoint:
            policy.trajectory_so_far = lambda: Trajectory(
                policy.turns, endpoint.messages, out_of_context=endpoint.out_of_context
            )
            config = self._settings.trial_config(
                row.extras[TASK_COLUMN], endpoint.base_url, endpoint.model
            )
            limits = {
                "max_input_tokens": policy.max_context,
                "max_output_tokens": policy.params.max_tokens,
            }
            request = {"action": "run", "config": config, "limits": limits}
            outcome = await self.process.request(request, enter_stage)
            if "failure" in outcome:
                raise BadResultError(outcome["failure"])
        rewards = outcome["rewards"]
        key = self._settings.reward_key
        if key not in rewards or not all(map(math.isfinite, rewards.values())):
            raise BadResultError(
                f"the verifier gave {rewards}, but agent.reward_key asks for a finite {key!r}"
            )
        policy.add_reward(float(rewards[key]))
        metrics = {name: float(value) for name, value in rewards.items() if name != key}
        metrics["agent_timed_out"] = float(outcome["timed_out"])
        return Trajectory(policy.turns, endpoint.messages, metrics, endpoint.out_of_context)

    async def close(self) -> None:
        try:
            await self.process.close()
        finally:
            await self._proxy.close()


def _task_path(row: Row) -> str:
    path = row.extras.get(TASK_COLUMN)
    if not isinstance(path, str):
        raise row_error(
            row, f"the harbor agent needs a folder of Harbor tasks, or rows with a {TASK_COLUMN}"
        )
    return path
