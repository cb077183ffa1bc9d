"""Every command, flag and key in a "Tinsmith" column of docs/from-skyrl.md exists."""

import re

import typer

from tests.manual.pages import PAGES
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.backends.vllm.managed.settings import ManagedSettings
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.cli.app import app
from tinsmith.core.settings import Settings
from tinsmith.trainer.config.schema import Config

FREE_TABLES = {
    "backend_config": [MegatronSettings],
    "inference_config": [InferenceSettings, ManagedSettings],
}


def named():
    for table in re.findall(
        r"(?:^\|.*\n)+", PAGES["from-skyrl"].read_text(encoding="utf-8"), re.MULTILINE
    ):
        header, _, *rows = (
            [cell.strip() for cell in line.split("|")] for line in table.splitlines()
        )
        for row in rows if "Tinsmith" in header else ():
            yield from (
                code.partition(" = ")[0]
                for code in re.findall("`(.+?)`", row[header.index("Tinsmith")])
            )


def keys(table, prefix=""):
    for name, field in table.model_fields.items():
        yield prefix + name
        if isinstance(field.default, Settings):
            yield from keys(type(field.default), f"{prefix}{name}.")


def test_what_stands_beside_skyrls_names_exists():
    commands = typer.main.get_command(app).commands
    ours = {*keys(Config), *(f"tinsmith {name}" for name in commands)}
    ours |= {flag for each in commands["serve"].params for flag in each.opts}
    for table, kinds in FREE_TABLES.items():
        ours |= {f"{table}.{name}" for kind in kinds for name in kind.model_fields}
    names = set(named())
    assert {"tinsmith serve", "--host", "backend_config.workers", "lora.rank"} <= names
    assert names - ours == set()
