"""Which edits of a user's code change its digest."""

import functools
import importlib
import sys

import pytest

from tinsmith.core.rows import Row
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.stream import Splits
from tinsmith.trainer.resume.changes import take_digests
from tinsmith.trainer.resume.code_digests import code_digests, is_edited

MAIN = '''
"""Rewards."""
import functools
import re
import sys
import own_helpers
from own_package import inner

sys.modules.pop("old/place", None)
LIMIT = 10
WORDS = {"yes": 1}
WORDS["no"] = 0
GRADERS = {}
config = {"steps": 10}

def register(function):
    GRADERS[function.__name__] = function
    return function

@register
def exact(reply):
    return reply == "18"

def unused():
    return 111

def reward(reply, row, config=None):
    """Counts words."""
    from own_late import bonus
    # a comment
    score = WORDS.get(reply, 0.5) + own_helpers.length(reply) + inner.scale()
    score += bonus + GRADERS["exact"](reply)
    return min(score, LIMIT) if config is None else sys.maxsize

def make(scale):
    return lambda reply, row: scale * reward(reply, row)

class Base:
    def step(self, action):
        return reward(action, None) + 222

class Env(Base):
    turns = 3

made = make(0.25)
partial = functools.partial(reward, config=0.75)

if __name__ == "__main__":
    print("main block", config)
'''
FILES = {
    "own_main.py": MAIN,
    "own_helpers.py": "def length(text):\n    return len(text) / 6\n\ndef other():\n"
    "    return 333\n",
    "own_late.py": "bonus = 444\n",
    "own_package/__init__.py": "from . import inner\n",
    "own_package/inner.py": "from .deep import FACTOR\n\ndef scale():\n    return FACTOR\n",
    "own_package/deep.py": "FACTOR = 555\n",
    "run.sh": "# a comment\necho 666\n",
}
REWARD = {"environment": {"reward": "own_main:reward"}}
TOOLS = {"agent": {"name": "tools", "tools": ["finish", "own_main:reward"]}}
IMPORTS = {"environment": {"imports": ["own_main"]}}
SCRIPT = {"agent": {"name": "harness", "command": ["python", "own_main.py"]}}
SHELL = {"agent": {"name": "harness", "command": ["sh", "run.sh"]}}


def digests(**tables):
    result = code_digests(Config.parse({"model": "m", **tables}), ())
    assert result
    return result


@pytest.fixture
def after_edit(tmp_path_factory, monkeypatch):
    """Gives the digests of a config, with one replacement made in a new copy of the files."""

    def digests_after(tables, old="", new=""):
        folder = tmp_path_factory.mktemp("code")
        (folder / "own_package").mkdir()
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(folder)
        monkeypatch.chdir(folder)
        try:
            return digests(
                **(tables(importlib.import_module("own_main")) if callable(tables) else tables)
            )
        finally:
            for name in [name for name in sys.modules if name.startswith("own_")]:
                del sys.modules[name]

    return digests_after


@pytest.mark.parametrize(
    ("tables", "old", "new"),
    [
        *[(REWARD, old, "7") for old in ("0.5", "444", "555", '"18"')],
        (REWARD, "LIMIT = 10", "LIMIT = 9"),
        (REWARD, '["no"] = 0', '["no"] = -1'),
        (REWARD, "/ 6", "/ 7"),
        (REWARD, "min(", "max("),
        ({"environment": {"reward": "own_main:made"}}, "0.25", "7"),
        ({"environment": {"reward": "own_main:made"}}, "scale * ", "scale + "),
        ({"environment": {"reward": "own_main:made"}}, "555", "7"),
        ({"environment": {"reward": "own_main:partial"}}, "0.75", "7"),
        ({"environment": {"env_class": "own_main:Env"}}, "222", "7"),
        (
            {"data": {"train": {"source": "a.csv", "env_class": "own_main:Env"}}},
            "turns = 3",
            "turns = 4",
        ),
        ({"algorithm": {"advantage_estimator": "own_main:reward"}}, "0.5", "7"),
        ({"algorithm": {"policy_loss_type": "own_main:reward"}}, "0.5", "7"),
        ({"agent": {"name": "harness", "function": "own_main:reward"}}, "0.5", "7"),
        (TOOLS, "Counts words", "Counts letters"),
        (IMPORTS, "111", "7"),
        (IMPORTS, "555", "7"),
        (SCRIPT, "main block", "edited"),
        (SCRIPT, "/ 6", "/ 7"),
        (SHELL, "666", "7"),
    ],
)
def test_an_edit_that_bears_on_the_code_is_noticed(after_edit, tables, old, new):
    assert after_edit(tables) != after_edit(tables, old, new)


@pytest.mark.parametrize(
    ("tables", "old", "new"),
    [
        *[
            (tables, "# a comment", "# another\n\n    # comment")
            for tables in (REWARD, TOOLS, IMPORTS, SCRIPT, SHELL)
        ],
        *[(tables, "Counts words.", "Says more.") for tables in (REWARD, IMPORTS)],
        *[(tables, "main block", "edited") for tables in (REWARD, IMPORTS)],
        *[(REWARD, old, "7") for old in ("111", "222", "333", "0.25")],
        (REWARD, "old/place", "new/place"),
        (REWARD, '"steps": 10', '"steps": 20'),
        (REWARD, "min(score, LIMIT)", "min(\n        score,\n        LIMIT,\n    )"),
        (REWARD, "import re\n", "import os, json\n"),
        ({"environment": {"reward": "own_main:made"}}, "def make", "# a comment\n\ndef make"),
    ],
)
def test_a_move_a_comment_or_an_edit_of_other_code_is_not(after_edit, tables, old, new):
    assert after_edit(tables) == after_edit(tables, old, new)


def test_a_function_is_the_same_by_name_and_as_an_object(after_edit):
    assert after_edit(REWARD) == after_edit(
        lambda module: {"environment": {"reward": module.reward}}
    )


def reward_digest(reward):
    return digests(environment={"reward": reward})["environment.reward"]


def test_a_notebooks_function_is_known_by_its_code_and_its_globals():
    cell = (
        "SCALE = 2\ndef helper(text):\n    return SCALE * len(text)\ndef reward(reply, row):\n"
        "    return helper(reply)"
    )

    def digest(text):
        return reward_digest(from_notebook(text))

    assert digest(cell) == digest(
        cell.replace("    return", '    """Text."""\n    # more\n    return')
    )
    assert len({digest(cell), digest(cell.replace("2", "3")), digest(cell.replace("*", "+"))}) == 3


def from_notebook(cell):
    namespace = {"__name__": "__main__"}
    exec(cell, namespace)
    return namespace["reward"]


@pytest.mark.parametrize(
    "cell",
    [
        "W = {'a': 1.5}\ndef reward(reply, row):\n parts = []\n parts.append(W['a'])\n"
        " return sum(parts)",
        "W = [1.5]\ndef reward(reply, row):\n parts = {}\n parts[W[0]] = 1\n return sum(parts)",
        "import numpy\nW = numpy.array([1.5])\nreward = lambda reply, row: W[0]",
        "import decimal\nW = decimal.Decimal('1.5')\nreward = lambda reply, row: float(W)",
        "import types\nW = types.SimpleNamespace(a=1.5)\nreward = lambda reply, row: W.a",
        "class G:\n __slots__ = ['w']\n def __call__(self, reply, row): return self.w\n"
        "reward = G()\nreward.w = 1.5",
        "import functools\ndef f(w, seen, reply, row): seen.append(w[0])\n"
        "reward = functools.partial(f, [1.5], [])",
    ],
)
def test_a_setting_counts_whatever_holds_it_and_whatever_else_the_code_changes(cell):
    assert reward_digest(from_notebook(cell)) != reward_digest(
        from_notebook(cell.replace("1.5", "2.5"))
    )


@pytest.mark.parametrize(
    "cell",
    [
        "n = 0\ndef count():\n global n\n n += 1\ndef reward(reply, row):\n count()\n return n",
        "C = {}\ndef put(key): C[key] = 1\ndef reward(reply, row):\n put(reply)\n return C[reply]",
        "C = {'all': []}\ndef reward(reply, row): C['all'].append(reply)",
        "import collections\nC = collections.defaultdict(int)\nreward = lambda reply, row: "
        "C[reply]",
        "class Stats: pass\nstats = Stats()\nstats.n = 0\ndef reward(reply, row): stats.n += 1",
        "def reward(reply, row, cache={}): cache[reply] = 1",
        "import functools\ndef f(seen, reply, row): seen.append(reply)\n"
        "reward = functools.partial(f, [])",
        "import functools\nclass G:\n w = functools.cached_property(lambda self: 1)\n"
        " def __call__(self, reply, row): return self.w\nreward = G()",
    ],
)
def test_a_notebooks_reward_is_the_same_once_it_has_run(cell):
    reward = from_notebook(cell)
    before = reward_digest(reward)
    reward("a", None)
    assert reward_digest(reward) == before


def test_captured_settings_count_and_state_does_not():
    def closure(words):
        return lambda reply, row: reply in words

    def counting():
        calls = []
        count = 0

        def reward(reply, row):
            nonlocal count
            count += 1
            calls.append(reply)

        return reward

    class Grader:
        def __init__(self, scale):
            self.scale = scale
            self.calls = 0

        def __call__(self, reply, row):
            self.calls += 1

    for make in (
        closure,
        Grader,
        lambda value: Grader(value).__call__,
        lambda value: functools.cache(closure(value)),
    ):
        assert (
            reward_digest(make(["a"])) == reward_digest(make(["a"])) != reward_digest(make(["b"]))
        )
    for reward in (counting(), Grader(1)):
        before = reward_digest(reward)
        reward("a", None)
        assert reward_digest(reward) == before


def test_an_environment_that_a_script_registers_is_known_by_its_code(monkeypatch):
    import skyrl_gym

    def digest(entry_point):
        monkeypatch.setitem(
            skyrl_gym.registry, "own", skyrl_gym.envs.registration.EnvSpec("own", entry_point)
        )
        return code_digests(Config.parse({"model": "m"}), ["own", "gsm8k"])

    assert list(digest(lambda **_: 1)) == ["the environment own"]
    assert digest(lambda **_: 1) != digest(lambda **_: 2)


def test_built_ins_have_no_digest_and_bytecode_is_compared_within_one_python():
    assert (
        code_digests(Config.parse({"model": "m", "environment": {"env_class": "math"}}), ()) == {}
    )
    assert is_edited("a cpython-311", "b cpython-311")
    assert is_edited("a", "b cpython-311")
    assert not is_edited("a cpython-311", "b cpython-312")


def test_a_harbor_task_is_known_by_its_files_but_for_its_solution(tmp_path):
    def digest_with(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        config = Config.parse({"model": "m", "agent": {"name": "harbor"}})
        return take_digests(config, Splits([[Row([], {"task_path": str(tmp_path)})]], [])).code

    (tmp_path / "task.toml").touch()
    first = digest_with("tests/test.sh", "echo 1")
    assert (
        digest_with("solution/solve.sh", "true") == first != digest_with("tests/test.sh", "echo 0")
    )


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        (REWARD, "7427ddd2d2cbc905b89f5d1bcf70ee33280640ebcd5005ea3d129fbd42c6e093"),
        (IMPORTS, "cdf62fd3c81750e45646490fbdc46934e56c65de16c8a9f15b59d97e2396de13"),
        (SHELL, "16884a7b330bb2cd88ef31a351d4b9b44269111ea7bc1dc34c5ce9d05beaafa1"),
    ],
    ids=["reward", "imports", "shell"],
)
def test_the_digests_that_run_folders_store_stay_the_same(after_edit, tables, expected):
    assert list(after_edit(tables).values()) == [expected]
