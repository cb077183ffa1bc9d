"""Groups of attempts: their stages, clocks, seeds and settings."""

import asyncio
import collections
import json
import re
import threading

import pytest

from tests.rollout.scripted import (
    CHATML,
    ScriptedEnvironments,
    ScriptedEpisode,
    ScriptedSampler,
    chatml_sampler,
    make_runner,
    make_text_runner,
    pass_time,
    row,
    tokenizer_with,
    user,
)
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.envs.registry import EnvironmentRegistry, EnvironmentSettings
from tinsmith.rollout.attempt import Attempt, StageSemaphores
from tinsmith.rollout.settings import RolloutSettings
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.trainer.data.lengths import measure_prompt

ONE_TURN = ScriptedEnvironments(lambda row: ScriptedEpisode(row.prompt))


def test_an_environment_that_hangs_and_one_that_raises_are_counted_closed_and_free_their_slots():
    hanging = threading.Event()
    release = threading.Event()
    closed = []

    class Env:
        def __init__(self, env_config, extras):
            self.number = extras["number"]

        def step(self, action):
            if self.number == 0:
                hanging.set()
                release.wait()
            if self.number == 1:
                json.loads(action)
            return {"observations": [], "reward": 1.0, "done": True}

        def close(self):
            closed.append(self.number)
            if self.number < 2:
                release.wait()

    runner = make_text_runner(
        EnvironmentRegistry(EnvironmentSettings(env_class=Env)), concurrency=1, timeout=100
    )

    async def run():
        groups = asyncio.gather(
            *(runner.group(row(number=number), chatml_sampler(), [number]) for number in range(8))
        )
        await asyncio.to_thread(hanging.wait)
        await pass_time(101)
        groups = await groups
        while len(closed) < 8:
            await asyncio.sleep(0.001)
        return groups

    try:
        hung, raised, *healthy = asyncio.run(asyncio.wait_for(run(), 160))
    finally:
        release.set()
    assert [(len(group.trajectories), group.failures) for group in healthy] == [(1, [])] * 6
    assert [(each.reward, each.graded) for each in (*hung.trajectories, *raised.trajectories)] == [
        (0, False)
    ] * 2
    assert [failure.timed_out for failure in (*hung.failures, *raised.failures)] == [True, False]
    assert "100 s in one episode (rollout.timeout)" in hung.failures[0].cause
    line = Env.step.__code__.co_firstlineno + 5
    assert re.fullmatch(
        rf"JSONDecodeError: Expecting value.* \({re.escape(__file__)}, line {line}\)",
        raised.failures[0].cause,
    )
    assert sorted(closed) == list(range(8))


@pytest.mark.parametrize(
    "error",
    [TimeoutError("mine"), SystemExit(3), asyncio.CancelledError(), BaseException("a time-out")],
    ids=repr,
)
def test_whatever_an_async_environment_raises_fails_only_its_own_attempt(error):
    class Raises(ScriptedEpisode):
        async def act(self, action):
            if action == "b":
                raise error
            return await super().act(action)

    runner = make_text_runner(
        ScriptedEnvironments(lambda row: Raises(row.prompt)), n_samples_per_prompt=3
    )
    group = asyncio.run(runner.group(row(), chatml_sampler("a", "b", "c"), [0]))
    assert sorted(each.reward for each in group.trajectories) == [0, 1, 1]
    (failure,) = group.failures
    assert failure.cause.startswith(type(error).__name__)
    assert not failure.timed_out


@pytest.mark.parametrize(("seconds_a_step", "timed_out"), [(30, False), (40, True)])
def test_the_clock_adds_up_the_environments_time_and_stops_for_the_sampler(
    seconds_a_step, timed_out
):
    class Slow(ScriptedEpisode):
        async def act(self, action):
            await pass_time(seconds_a_step)
            return await super().act(action)

    class Busy(ScriptedSampler):
        async def sample(self, prompt, params):
            await pass_time(1000)
            return await super().sample(prompt, params)

    environments = ScriptedEnvironments(lambda row: Slow(row.prompt, ["x", "y"]))
    runner = make_text_runner(environments, timeout=100)
    group = asyncio.run(runner.group(row(), Busy(tokenizer_with(CHATML), "a<|over|>"), [0]))
    assert [failure.timed_out for failure in group.failures] == [True] * timed_out
    assert [each.reward for each in group.trajectories] == [0 if timed_out else 1.5]


@pytest.mark.parametrize("stage", StageSemaphores._fields)
def test_the_clock_stops_for_a_slot(stage):
    slots = StageSemaphores(*(asyncio.Semaphore(name != stage) for name in StageSemaphores._fields))
    attempt = Attempt(100, slots)

    async def rollout():
        await attempt.enter_generation()
        await attempt.enter_grading()
        return "finished"

    async def run():
        task = asyncio.create_task(attempt.run(rollout))
        await pass_time(0)
        await pass_time(1000)
        assert not task.done()
        getattr(slots, stage).release()
        return await task

    assert asyncio.run(run()) == "finished"
    assert not any(each.locked() for each in slots)


def test_the_clock_stays_stopped_until_the_last_of_overlapping_calls_ends():
    attempt = Attempt(100, StageSemaphores(*(asyncio.Semaphore() for _ in StageSemaphores._fields)))

    async def rollout():
        with attempt.paused():
            with attempt.paused():
                await pass_time(200)
            await pass_time(200)
        await pass_time(50)
        return "finished"

    assert asyncio.run(attempt.run(rollout)) == "finished"


def test_an_environment_that_ignores_its_cancellation_still_times_out():
    class Stubborn(ScriptedEpisode):
        async def act(self, action):
            try:
                await pass_time(101)
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                await asyncio.Event().wait()

    runner = make_text_runner(ScriptedEnvironments(lambda row: Stubborn(row.prompt)), timeout=100)
    assert (
        asyncio.run(asyncio.wait_for(runner.group(row(), chatml_sampler(), [0]), 160))
        .failures[0]
        .timed_out
    )


def test_slots_go_to_the_oldest_group_first():
    opened = []

    def make(row):
        opened.append(row.extras["number"])
        return ScriptedEpisode(row.prompt, ["more"])

    environments = ScriptedEnvironments(make)
    runner = make_text_runner(environments, n_samples_per_prompt=3, concurrency=2)

    async def run():
        await asyncio.gather(
            *(runner.group(row(number=number), chatml_sampler(), [number]) for number in range(4))
        )

    asyncio.run(run())
    assert opened == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_each_stage_has_its_own_bound_and_slow_grading_holds_up_no_sampling():
    inside = collections.Counter()
    peak = collections.Counter()
    sampled = []

    async def stay(stage, until=lambda: True):
        inside[stage] += 1
        peak[stage] = max(peak[stage], inside[stage])
        for _ in range(3):
            await asyncio.sleep(0.005)
        while not until():
            await asyncio.sleep(0.001)
        inside[stage] -= 1

    async def rollout(row, policy):
        await stay("setup")
        await policy(row.prompt)
        await stay("generation", lambda: peak["generation"] == 3)
        sampled.append(row)
        await policy.attempt.enter_grading()
        await stay("grading", lambda: len(sampled) == 12)
        return Trajectory(policy.turns)

    runner = make_runner(
        rollout, n_samples_per_prompt=12, setup_concurrency=2, concurrency=3, grading_concurrency=4
    )
    assert (
        len(
            asyncio.run(
                asyncio.wait_for(runner.group(row(), chatml_sampler(), [0]), 60)
            ).trajectories
        )
        == 12
    )
    assert peak == {"setup": 2, "generation": 3, "grading": 4}


def test_cancelling_a_group_stops_its_samples_closes_its_environments_and_frees_its_slots():
    environments = ScriptedEnvironments(lambda row: ScriptedEpisode(row.prompt))
    sampling = []
    runner = make_text_runner(environments, n_samples_per_prompt=4, concurrency=2)

    class Endless:
        async def sample(self, prompt, params):
            sampling.append(asyncio.get_running_loop().create_future())
            await sampling[-1]

    async def run():
        task = asyncio.create_task(runner.group(row(), Endless(), [0]))
        while len(sampling) < 2:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert [future.cancelled() for future in sampling] == [True, True]
        assert [episode.closed.is_set() for episode in environments.episodes] == [True] * 4
        return await runner.group(row(), chatml_sampler(), [0])

    assert len(asyncio.run(asyncio.wait_for(run(), 60)).trajectories) == 4


def test_every_turn_of_every_attempt_has_its_own_seed_whatever_the_concurrency():
    def seeds(seed, concurrency=8):
        sampler = chatml_sampler()
        runner = make_text_runner(
            ScriptedEnvironments(lambda row: ScriptedEpisode(row.prompt, "xy")),
            n_samples_per_prompt=4,
            concurrency=concurrency,
        )
        asyncio.run(runner.group(row(), sampler, seed))
        return {(len(prompt), params.seed) for prompt, params in sampler.calls}

    assert seeds([7, 1]) == seeds([7, 1], concurrency=1)
    assert (
        len({seed for key in ([7], [7, 0], [7, 1], [1, 7], [2**63]) for _, seed in seeds(key)})
        == 5 * 4 * 3
    )


@pytest.mark.parametrize(
    ("settings", "longest"), [({"max_tokens": 100}, 412), ({}, 256), ({"max_context": 9}, 5)]
)
def test_the_longest_prompt_leaves_tokens_for_a_reply(settings, longest):
    assert RolloutSettings(**settings).longest_prompt(512) == longest


def test_a_rows_tools_are_shown_and_measured():
    with_tools = row(tools=[{"type": "function", "function": {"name": "f", "parameters": {}}}])
    sampler = chatml_sampler()
    asyncio.run(make_text_runner(ONE_TURN).group(with_tools, sampler, [0]))
    ((prompt, _),) = sampler.calls
    assert b"".join(map(sampler.tokenizer.token_bytes, prompt.tolist())).startswith(b'{"name": "f"')
    assert prompt_length(make_text_runner(ONE_TURN), with_tools) == len(prompt)


def test_a_prompt_that_fills_the_context_is_a_failure_and_not_an_empty_episode():
    length = prompt_length(make_text_runner(ONE_TURN), row())
    assert length == 19  # three markers and 18 characters, where "er" and "an" are one token each
    (failure,) = asyncio.run(
        make_text_runner(ONE_TURN, context=length).group(row(), chatml_sampler(), [0])
    ).failures
    assert failure.cause == "the prompt has 19 tokens, so the context of 19 has no room for a reply"


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (user("bad"), "not that"),
        ({"role": "judge", "content": "x"}, "does not show the role 'judge'"),
        (user(3), "messages.0.content"),
        (
            user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,eA=="}}]),
            "only text",
        ),
    ],
)
def test_a_prompt_that_the_template_cannot_show_is_refused_with_its_origin(message, complaint):
    picky = (
        "{% for m in messages if m.role != 'judge' %}{{ raise_exception('not that') if m.content "
        "== 'bad' }}"
        "{{ m.content }}{% endfor %}"
    )
    with pytest.raises(UserError, match=f"^a.csv, line 3: .*{complaint}"):
        prompt_length(
            make_text_runner(ONE_TURN, tokenizer_with(picky)),
            Row([message], origin="a.csv, line 3"),
        )


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"top_k": 0}, "top_k: should be positive"),
        ({"stop": [""]}, "stop: each string"),
        ({"stop": "</a>"}, "stop: should be a valid list"),
        ({"temperature": 0, "top_p": 0.5}, "top_p has no effect"),
        ({"max_context": 513}, "the context has 512"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "no variable 'enable_thinking'"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_at_the_start(settings, complaint):
    with pytest.raises(UserError, match=complaint):
        make_text_runner(ONE_TURN, **settings)


def test_the_sampling_settings_reach_the_sampler():
    sampler = chatml_sampler()
    settings = {"max_tokens": 7, "temperature": 0.5, "top_p": 0.25, "top_k": 3}
    asyncio.run(make_text_runner(ONE_TURN, **settings).group(row(), sampler, [0]))
    assert {name: getattr(sampler.calls[0][1], name) for name in settings} == settings


def prompt_length(runner, row):
    return asyncio.run(measure_prompt(row, None, runner.prompt_builder)).length
