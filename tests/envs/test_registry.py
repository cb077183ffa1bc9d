"""How rows find their environments, reward functions, and what is refused at the start."""

import asyncio
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.data.sample_rows import load_rows
from tests.envs.helpers import environments, play, play_all, play_in, row
from tests.manual import pages
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError
from tinsmith.data.sources import DataSource


def length(reply, row):
    return len(reply) * row.extras["scale"]


async def length_later(reply, row):
    await asyncio.sleep(0)
    return np.float32(length(reply, row))


@pytest.mark.parametrize("reward", [length, length_later, f"{__name__}:length"])
def test_a_function_is_a_single_turn_environment(reward):
    one = row(None, scale=0.5)
    played = play(one, "abc", reward=reward)
    assert (played.rewards, played.steps[0].done, played.episode.prompt) == (
        [1.5],
        True,
        one.prompt,
    )


def test_a_rows_own_environment_comes_before_the_default():
    games = [(row(None), "#### 42"), (row(env_class="gsm8k"), "#### 42")]
    assert [played.rewards for played in play_all(games, reward="none")] == [[0], [1]]


@pytest.mark.parametrize(
    "reward", [float("nan"), float("inf"), None, "1", [1.0], np.ones(2), 1j, 10**400], ids=type
)
def test_a_reward_that_is_no_finite_number_is_rejected(reward):
    with pytest.raises(GraderError, match="reward should be a finite number"):
        play(row(), "", reward=lambda reply, row: reward)


def test_a_graders_exception_is_not_a_wrong_answer():
    with pytest.raises(ZeroDivisionError):
        play(row(), "", reward=lambda reply, row: 1 / 0)


def test_a_sleeping_grader_can_be_abandoned():
    woken = threading.Event()

    async def run():
        with environments(reward=lambda reply, row: reply == "quick" or woken.wait()) as envs:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(play_in(envs, row(), "slow"), 0.05)
            return await play_in(envs, row(), "quick")

    assert asyncio.run(run()).rewards == [1]
    woken.set()


def test_each_episode_has_its_own_copy_of_the_row():
    one = row(cards=[1, 2])
    games = play_all([(one, ""), (one, "")], reward=lambda reply, row: row.extras["cards"].pop())
    assert [played.rewards for played in games] == [[2], [2]]


def test_max_turns_comes_from_the_config_and_then_from_the_row():
    def limit(one, **settings):
        return play(one, env_class="gsm8k_multi_turn", **settings).episode.max_turns

    assert limit(row()) == 5
    assert limit(row(extra_info={"max_turns": 3})) == limit(row(max_turns="3")) == 3
    assert limit(row(max_turns=3), max_turns=2) == 2


@pytest.mark.parametrize(
    ("one", "settings", "message"),
    [
        (
            row(),
            {"env_class": "gsm8"},
            "environment.env_class: unknown environment 'gsm8'. Did you mean 'gsm8k'",
        ),
        (row(env_class="chess"), {}, "line 3: unknown environment 'chess'.*environment.imports"),
        (row(env_class="environment.reward"), {}, "line 3: unknown environment"),
        (row(env_class="skyrl_gym/math"), {}, "line 3: unknown environment 'math'"),
        (row(env_class="searchcode"), {}, "line 3: .*no sandbox"),
        (row(), {"env_class": "nowhere:Env"}, "environment.env_class: cannot load"),
        (row(), {"env_class": length}, "belongs in environment.reward"),
        (row(), {"reward": lambda reply: 0}, r"should take \(reply, row\)"),
        (row(), {"reward": "gsm8k"}, 'should be "module:name"'),
        (row(), {"reward": "none", "env_class": "gsm8k"}, "not both"),
        (row(), {"imports": ["nowhere"]}, "environment.imports: cannot import 'nowhere'"),
        (row(), {"config": {"search": {}}}, "environment.config.search has no effect"),
        (
            row(),
            {"skyrl_gym": {"answer": {"instructions": ""}}},
            "config.answer: unknown key.*'instruction'",
        ),
        (row(), {"max_turns": 3}, "max_turns has no effect"),
        (row(env_class="gsm8k"), {"reward": length}, "environment.reward has no effect"),
        (row(env_class="gsm8k"), {"env_class": "math"}, "environment.env_class has no effect"),
        (row(max_turns=0), {"env_class": "gsm8k_multi_turn"}, "line 3: max_turns should be"),
    ],
)
def test_a_mistake_is_refused_at_the_start(one, settings, message):
    with pytest.raises(UserError, match=message):
        play_all([(one,)], **settings)


def test_part_of_the_rows_need_not_use_every_setting():
    with environments(
        env_class="search", max_turns=3, config={"search": {"corpus_path": "unread"}}
    ) as envs:
        asyncio.run(envs.check([row(env_class="gsm8k")], has_every_row=False))
        assert asyncio.run(play_in(envs, row(env_class="gsm8k"), "#### 42")).rewards == [1]


@pytest.mark.parametrize("name", ["planted:Env", "skyrl_gym/planted:Env"])
def test_a_data_file_cannot_import_code(name, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("Env = dict")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="line 3: a data file cannot name code"):
        play(row(env_class=name))
    assert "planted" not in sys.modules


class Prize:
    def __init__(self, env_config, extras):
        self.prize = env_config.get("prize", 7)

    def step(self, action):
        return {"observations": [], "reward": self.prize, "done": True}


class OtherPrize(Prize):
    pass


def loaded(own=None, **source):
    return load_rows(DataSource.parse({"source": [{"prompt": "hi", "env_class": own}], **source}))[
        0
    ]


def test_the_config_can_name_a_class_for_each_source_and_a_file_cannot():
    games = [(loaded(env_class=f"{__name__}:{name}"), "") for name in ("Prize", "OtherPrize")]
    assert [played.rewards for played in play_all(games, config={"Prize": {"prize": 2}})] == [
        [2],
        [7],
    ]
    with pytest.raises(UserError, match="a data file cannot name code"):
        play_all([games[0], (loaded(f"{__name__}:OtherPrize"),)])


def test_a_source_can_set_its_rows_environment_aside_for_a_reward():
    with pytest.raises(UserError, match='env_class = "default"'):
        play(loaded("gsm8k"), reward=lambda reply, row: 3)
    assert play(loaded("gsm8k", env_class="default"), "", reward=lambda reply, row: 3).rewards == [
        3
    ]


def test_a_prompt_is_known_without_running_the_users_code():
    with environments(env_class=lambda env_config, extras: 1 / 0) as envs:
        assert asyncio.run(envs.prompt(row())) == row().prompt


def test_skyrl_gym_is_optional():
    script = """
import sys; sys.modules["skyrl_gym"] = sys.modules["omegaconf"] = None
from tests.envs.helpers import play, row
class Plain:
    def __init__(self, env_config, extras): self.prize = env_config["prize"]
    def step(self, action): return {"observations": [], "reward": self.prize, "done": True}
print(play(row(), "#### 42", env_class="gsm8k").rewards)
print(play(row(), "", env_class=Plain, config={"Plain": {"prize": 2}}).rewards)
play(row(), env_class="skyrl_gym/gsm8k")
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert ran.stdout == "[1.0]\n[2.0]\n"
    assert ran.stderr.endswith("needs skyrl_gym: pip install skyrl-gym\n")


def test_the_examples_in_the_docs_run():
    code = {}
    exec(pages.script("environments"), code)
    assert play(row(), "It is 42.", reward=code["brevity"]).rewards == [pytest.approx(0.991)]
    assert play(row(), "50", "what?", "42", env_class=code["Guess"]).rewards == [0, 0, 1]


def test_every_bad_row_of_every_environment_is_reported_at_once():
    rows = [
        row("many", env_class="gsm8k"),
        row("few", env_class="gsm8k"),
        row(None),
        row({"a": 1}),
        row("1", env_class="gsm8k_multi_turn", max_turns="lots"),
        row("1", env_class="nosuch"),
        row("1", env_class="reasoning_gym"),
    ]
    with pytest.raises(UserError) as caught:
        play_all([(each,) for each in rows])
    causes = (
        "'many'",
        "'few'",
        "no answer",
        "{'a': 1}",
        "'lots'",
        "nosuch",
        "reasoning_gym scores only",
    )
    assert [cause for cause in causes if cause not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("settings", "extras", "columns"),
    [
        ({}, {"max_turns": 2}, ()),
        ({"reward": "none"}, {}, ()),
        ({"reward": "operator:eq"}, {}, None),
        ({"env_class": "skyrl_gym/gsm8k"}, {}, None),
        ({"env_class": "reasoning_gym"}, {}, ("extra_info",)),
        ({"env_class": "gsm8k_multi_turn"}, {"extra_info": {"split": "a"}}, ("max_turns",)),
        (
            {"env_class": "gsm8k_multi_turn"},
            {"extra_info": {"max_turns": 2}},
            ("max_turns", "extra_info"),
        ),
        (
            {"env_class": "text2sql", "max_turns": 2, "config": {"text2sql": {"db_path": "."}}},
            {},
            ("db_id", "data"),
        ),
    ],
)
def test_an_environment_names_the_columns_that_it_reads(settings, extras, columns):
    with environments(**settings) as envs:
        assert envs.columns(row(**extras)) == columns
