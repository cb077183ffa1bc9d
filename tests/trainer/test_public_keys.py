"""Every config key and its default is public.

A line of public_keys.txt may be added, but never changed or removed.
"""

from pathlib import Path

from tinsmith.agents.advisor.agent import AdvisorSettings
from tinsmith.agents.harbor.settings import HarborSettings
from tinsmith.agents.harness import HarnessSettings
from tinsmith.agents.miniswe.agent import MiniSweSettings
from tinsmith.agents.registry import BUILT_INS as AGENTS
from tinsmith.agents.tools.agent import ToolSettings
from tinsmith.core.settings import Settings
from tinsmith.data.sources import DataSource
from tinsmith.envs.base import InstructionSettings
from tinsmith.envs.builtin.code.environment import CodeSettings
from tinsmith.envs.builtin.judge import JudgeSettings
from tinsmith.envs.builtin.math.environment import MathSettings
from tinsmith.envs.builtin.search.environment import SearchSettings
from tinsmith.envs.builtin.text2sql.environment import Text2SqlSettings
from tinsmith.envs.registry import BUILT_INS as ENVIRONMENTS
from tinsmith.trainer.config.schema import Config

TABLES = {
    "": Config,
    "source.": DataSource,
    "answer.": InstructionSettings,
    "code.": CodeSettings,
    "llm_judge.": JudgeSettings,
    "math.": MathSettings,
    "search.": SearchSettings,
    "text2sql.": Text2SqlSettings,
    "advisor.": AdvisorSettings,
    "harbor.": HarborSettings,
    "harness.": HarnessSettings,
    "miniswe.": MiniSweSettings,
    "tools.": ToolSettings,
}


def keys(prefix, table):
    for name, field in table.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if isinstance(default, Settings):
            yield from keys(f"{prefix}{name}.", type(default))
        else:
            yield f"{prefix}{name}" + ("" if field.is_required() else f" = {default!r}")


def surface():
    names = [f"agent {name}" for name in AGENTS] + [f"environment {name}" for name in ENVIRONMENTS]
    return sorted([*names, *(line for each in TABLES.items() for line in keys(*each))])


def test_the_keys_and_their_defaults_are_those_that_were_promised():
    assert surface() == Path(__file__).with_name("public_keys.txt").read_text().splitlines()
