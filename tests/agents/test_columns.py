"""Which of a row's columns an agent says that it reads."""

import contextlib

import pytest

from tests.envs.helpers import row
from tinsmith.agents.registry import BUILT_INS
from tinsmith.envs.registry import EnvironmentRegistry, EnvironmentSettings
from tinsmith.system import plugins


def lookup(word: str) -> str:
    """Finds a word."""
    return word


@pytest.mark.parametrize(
    ("name", "config", "columns"),
    [
        ("tools", {"tools": ["finish"]}, ("max_turns",)),
        ("tools", {"tools": ["finish", lookup]}, None),
        ("harness", {"function": "operator:eq"}, None),
        ("harbor", {}, ("task_path",)),
        ("advisor", {"sandbox": "unsafe", "task": "binary_search"}, ("program", "n")),
    ],
)
def test_an_agent_names_its_columns_unless_the_users_code_has_the_row(name, config, columns):
    with contextlib.closing(
        EnvironmentRegistry(EnvironmentSettings(env_class="gsm8k_multi_turn"))
    ) as environments:
        agent = plugins.load(BUILT_INS[name], name)(config, environments)
        assert agent.columns(row()) == columns
