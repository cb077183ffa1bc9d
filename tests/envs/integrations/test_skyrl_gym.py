"""Environments that were written for the real `skyrl_gym`."""

import asyncio
import sys

import pytest
import skyrl_gym
from omegaconf import OmegaConf
from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput
from skyrl_gym.tools.core import ToolGroup, tool

from tests.envs.helpers import environments, play, play_all, row
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError


class Arithmetic(ToolGroup):
    @tool
    def times(self, a, b):
        return str(int(a) * int(b))


class Calculator(BaseTextEnv):
    """Leaves `max_turns` at the base class's 1, and ends when it likes."""

    def __init__(self, env_config, extras, greeting="Hello"):
        super().__init__()
        assert "reward_spec" in extras, "no reward_spec"
        self.truth = extras["reward_spec"]["ground_truth"]
        self.greeting = greeting
        self.prize = env_config.prizes.right if OmegaConf.to_container(env_config) else 1
        self.init_tool_groups([Arithmetic("arithmetic")])

    def init(self, prompt):
        prompt.insert(0, {"role": "system", "content": self.greeting})
        return prompt, {}

    def step(self, action):
        self.turns += 1
        if "*" not in action:
            return BaseTextEnvStepOutput(
                observations=[], reward=self.prize * (action == self.truth), done=True
            )
        product = self._execute_tool("arithmetic", "times", action.split("*"))
        return BaseTextEnvStepOutput(
            observations=[{"role": "user", "content": product}], reward=0, done=False
        )

    def get_metrics(self):
        return {
            "turns": self.turns,
            "used_tools": self.turns > 1,
            "note": "text",
            "ratio": float("nan"),
        }


def scripted(**methods):
    """A class that has only the given methods."""
    return type("Scripted", (), {"__init__": lambda self, env_config, extras: None, **methods})


@pytest.fixture(autouse=True)
def _registry():
    before = dict(skyrl_gym.registry)
    yield
    skyrl_gym.registry.clear()
    skyrl_gym.registry.update(before)


@pytest.mark.parametrize("name", [Calculator, f"{__name__}:Calculator", "Calculator"])
def test_an_environment_with_tools_runs_unchanged(name):
    skyrl_gym.register("Calculator", Calculator)
    played = play(
        row(),
        "2*3",
        "6*7",
        "42",
        env_class=name,
        skyrl_gym={"Calculator": {"prizes": {"right": 3}}},
    )
    assert [message["content"] for message in played.episode.prompt] == ["Hello", "What is it?"]
    assert [[message["content"] for message in step.observations] for step in played.steps] == [
        ["6"],
        ["42"],
        [],
    ]
    assert played.rewards == [0, 0, 3]
    assert played.metrics == {"turns": 3, "used_tools": 1}


def test_imports_register_what_rows_name(tmp_path, monkeypatch):
    source = (
        f"import skyrl_gym; skyrl_gym.register('sums', '{__name__}:Calculator', "
        f"kwargs={{'greeting': 'Hi'}})"
    )
    (tmp_path / "my_envs.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    played = play(row(env_class="sums"), "42", imports=["my_envs"])
    del sys.modules["my_envs"]
    assert (played.episode.prompt[0]["content"], played.rewards) == ("Hi", [1])


def test_a_users_registration_comes_before_our_built_in_and_that_before_the_packages():
    one = row("70000", env_class="gsm8k")
    assert play(one, "#### $70,000").rewards == [1]
    assert play(one, "#### $70,000", env_class="skyrl_gym/gsm8k").rewards == [0]
    skyrl_gym.envs.deregister("gsm8k")
    skyrl_gym.register("gsm8k", Calculator)
    assert play(one, "70000").rewards == [1]


def test_max_turns_reaches_the_environment_and_is_enforced():
    class Patient(Calculator):
        def __init__(self, env_config, extras):
            super().__init__(env_config, extras, greeting=f"You have {extras['max_turns']} turns")

    played = play(row(), "1*1", "2*2", env_class=Patient, max_turns=2)
    assert played.episode.prompt[0]["content"] == "You have 2 turns"
    assert [step.done for step in played.steps] == [False, True]
    with pytest.raises(UserError, match=r"Set environment\.max_turns"):
        play_all([(row(),)], env_class=Patient)


def test_a_row_that_the_constructor_refuses_is_named_at_the_start():
    with pytest.raises(UserError, match=r"line 3: environment Calculator .* no reward_spec"):
        play_all([(row(), "2*x"), (row(None),)], env_class=Calculator)


def test_methods_may_be_async():
    async def step(self, action):
        return {"observations": None, "reward": True, "done": 1}

    assert play(row(), "", env_class=scripted(step=step)).rewards == [1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (([], 1.0, True, {}), "should return a dict"),
        ({"observations": [], "done": True}, "should return a dict"),
        (
            {"observations": "text", "reward": 0, "done": False},
            "observations should be a list of messages",
        ),
        (
            {"observations": [{"role": "user", "content": None}], "reward": 0, "done": False},
            "list of messages",
        ),
        ({"observations": [], "reward": float("nan"), "done": True}, "finite number"),
        ({"observations": [], "reward": 0, "done": "no"}, "true or false"),
    ],
)
def test_a_malformed_step_gives_its_cause(result, message):
    with pytest.raises(GraderError, match=message):
        play(row(), "", env_class=scripted(step=lambda self, action: result))


def test_an_environment_that_cannot_start_is_closed():
    events = []
    broken = scripted(
        init=lambda self, prompt: events.append("init"), close=lambda self: events.append("close")
    )
    with pytest.raises(GraderError, match=r"init should return \(messages, metadata\)"):
        play(row(), env_class=broken)
    assert events[-2:] == ["init", "close"]


def test_an_environment_that_is_abandoned_in_init_is_closed():
    closed = []

    async def run():
        entered = asyncio.Event()

        async def init(self, prompt):
            entered.set()
            await asyncio.Future()

        with environments(
            env_class=scripted(init=init, close=lambda self: closed.append(True))
        ) as envs:
            opening = asyncio.create_task(envs.open(row()))
            await entered.wait()
            opening.cancel()
            with pytest.raises(asyncio.CancelledError):
                await opening

    asyncio.run(run())
    assert closed == [True]


def test_what_is_not_used_is_said_once(caplog):
    class Tidy(Calculator):
        aggregate_metrics = staticmethod(lambda metrics: {})

        def step(self, action):
            return {**super().step(action), "postprocessed_action": action.strip()}

    play_all([(row(), "42")], env_class=Calculator)
    assert not caplog.records
    play_all([(row(), " 42")] * 3, env_class=Tidy)
    assert [caplog.text.count(name) for name in ("aggregate_metrics", "postprocessed_action")] == [
        1,
        1,
    ]
