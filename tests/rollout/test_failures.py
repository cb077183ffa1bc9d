"""Which failed attempts count as wrong, and which are left out."""

import asyncio
import errno
import math
import socket

import httpx
import pytest

from tests.rollout.scripted import (
    ScriptedEnvironments,
    ScriptedEpisode,
    chatml_sampler,
    make_text_runner,
    pass_time,
    row,
    user,
)
from tinsmith import GraderError
from tinsmith.agents.time_budget import ToolTimeBudget
from tinsmith.envs.base import StepResult
from tinsmith.envs.registry import EnvironmentRegistry, EnvironmentSettings
from tinsmith.rollout.attempt import Attempt, StageSemaphores
from tinsmith.sandbox.base import SandboxError, SandboxLimits
from tinsmith.sandbox.local import LocalSandbox
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.system import attempt_clock
from tinsmith.trainer.rewards import score_ungraded


def attempt(environments, **settings):
    return asyncio.run(
        make_text_runner(environments, **settings).group(row(), chatml_sampler(), [0])
    )


def treatment(reward, **settings):
    group = attempt(EnvironmentRegistry(EnvironmentSettings(reward=reward)), **settings)
    (failure,) = group.failures
    assert [(each.reward, each.failure) for each in group.trajectories] == (
        [] if failure.left_out else [(0, failure)]
    )
    return "left out" if failure.left_out else "wrong"


@pytest.mark.parametrize("result", [None, math.nan, math.inf, "1", [1, 0]], ids=repr)
def test_a_reward_that_is_no_number_makes_a_wrong_attempt(result):
    assert treatment(lambda reply, row: result) == "wrong"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        *(
            (error, "wrong")
            for error in (
                ValueError(),
                RecursionError(),
                MemoryError(),
                SystemExit(),
                TimeoutError(),
            )
        ),
        (FileNotFoundError(errno.ENOENT, "a path from the reply"), "wrong"),
        (GraderError(), "left out"),
        (SandboxError(), "left out"),
        (ConnectionRefusedError(), "left out"),
        (httpx.ReadTimeout("slow"), "left out"),
        (OSError(errno.ENOSPC, "full"), "left out"),
        (ExceptionGroup("parts", [GraderError()]), "left out"),
    ],
    ids=repr,
)
def test_an_exception_makes_a_wrong_attempt_unless_the_reply_cannot_have_caused_it(error, expected):
    async def reward(reply, row):
        raise error

    assert treatment(reward) == expected


def test_a_service_that_does_not_answer_is_not_the_replys_fault_though_its_error_is_wrapped():
    def reward(reply, row):
        ours, theirs = socket.socketpair()
        ours.settimeout(0.01)
        with ours, theirs, ours.makefile() as answers:
            try:
                return float(answers.readline())
            except OSError as error:
                raise RuntimeError("no score") from error

    assert treatment(reward) == "left out"


@pytest.mark.parametrize(
    ("waiting", "expected"), [(attempt_clock.external, "left out"), (None, "wrong")]
)
def test_a_time_out_is_the_replys_fault_unless_a_service_took_the_time(waiting, expected):
    async def hang():
        await pass_time(101)
        await asyncio.Event().wait()

    async def reward(reply, row):
        if waiting:
            with waiting():
                await hang()
        await hang()

    assert treatment(reward, timeout=100) == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [(["sh", "-c", "kill -9 $PPID"], "wrong"), (["true"], "left out")],
    ids=["killed", "absent"],
)
def test_a_sandbox_that_a_command_breaks_is_not_one_that_will_not_start(
    command, expected, tmp_path
):
    async def reward(reply, row):
        folder = tmp_path if expected == "wrong" else tmp_path / "absent"
        await LocalSandbox(SandboxLimits()).run(command, folder=folder, timeout=10)
        return 1

    assert treatment(reward) == expected


def test_a_failure_before_the_first_reply_is_left_out():
    group = attempt(ScriptedEnvironments(lambda row: 1 / 0))
    assert (group.trajectories, len(group.left_out)) == ([], 1)


@pytest.mark.parametrize(("first", "total"), [(0.5, 0), (-0.5, -0.5)])
def test_a_failure_at_a_later_turn_loses_the_earlier_points_and_keeps_the_penalties(first, total):
    class Raises(ScriptedEpisode):
        async def act(self, action):
            return StepResult([user("more")], first / (2 - self.turns), done=False)

    (trajectory,) = attempt(
        ScriptedEnvironments(lambda row: Raises(row.prompt, ["more"]))
    ).trajectories
    assert [turn.reward for turn in trajectory.turns] == [0, total]
    assert [message["role"] for message in trajectory.messages] == ["user", "assistant"] * 2


def test_a_failure_in_closing_keeps_the_grade():
    class Raises(ScriptedEpisode):
        async def close(self):
            raise OSError("already closed")

    group = attempt(ScriptedEnvironments(lambda row: Raises(row.prompt)))
    assert [(each.reward, each.graded) for each in group.trajectories] == [(1, True)]
    assert (len(group.failures), group.all_failed) == (1, False)


def test_filling_the_context_is_no_way_out_of_a_penalty():
    class Unpaid(ScriptedEpisode):
        async def act(self, action):
            return StepResult([user("x" * 600)], done=False)

    group = attempt(ScriptedEnvironments(lambda row: Unpaid(row.prompt, ["more"])))
    (trajectory,) = score_ungraded(group, RewardRecord(lowest=-1)).trajectories
    assert (trajectory.reward, trajectory.truncated, group.failures) == (-1, True, [])


def test_waiting_behind_other_replies_spends_neither_the_attempts_time_nor_the_tools():
    own = Attempt(100, StageSemaphores(*(asyncio.Semaphore() for _ in StageSemaphores._fields)))
    busy = asyncio.Semaphore(0)

    async def rollout():
        budget = ToolTimeBudget(own, None)
        async with budget.spending(), attempt_clock.slot(busy):
            await pass_time(10)
        return budget.spent

    async def run():
        task = asyncio.create_task(own.run(rollout))
        await pass_time(0)
        await pass_time(1000)
        busy.release()
        return await task

    assert asyncio.run(run()) is False
