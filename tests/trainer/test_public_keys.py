"""Every config key and its default is public.

A line of public_keys.txt may be added, but never changed or removed.
"""

from pathlib import Path

from tinsmith.agents import advisor, harbor_settings, harness, miniswe, tool_agent
from tinsmith.agents.catalog import BUILT_INS as AGENTS
from tinsmith.core.settings import Settings
from tinsmith.data.sources import DataSource
from tinsmith.envs import base, code, judge, mathematics, search, text2sql
from tinsmith.envs.catalog import BUILT_INS as ENVIRONMENTS
from tinsmith.trainer.config import Config

TABLES = {
    "": Config,
    "source.": DataSource,
    "answer.": base.Instructions,
    "code.": code.CodeSettings,
    "llm_judge.": judge.JudgeSettings,
    "math.": mathematics.MathSettings,
    "search.": search.SearchSettings,
    "text2sql.": text2sql.Text2SqlSettings,
    "advisor.": advisor.AdvisorSettings,
    "harbor.": harbor_settings.HarborSettings,
    "harness.": harness.HarnessSettings,
    "miniswe.": miniswe.MiniSweSettings,
    "tools.": tool_agent.ToolSettings,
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
