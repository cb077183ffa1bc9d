"""Makes docs/settings.md from the code. Run it as `python -m manual.reference`."""

import inspect
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import typer.main

from manual.fields import REQUIRED, bounds, default_of, fields_of, listed, table_in, type_of
from manual.sections import FREE_TABLES, OF_A_RUN, OF_A_SERVER, Section
from tinsmith.backends.vllm.managed.settings import ManagedSettings
from tinsmith.cli.app import app
from tinsmith.trainer.config.schema import Config

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"

_OPENING = """\
<!-- Generated from the code by `make docs`. A meaning is the string under a field, or a flag's help. -->

# Settings

Every key and flag: [a run's config](#the-config), with its [environments](#environments) and [agents](#agents); the
[commands](#commands); a server's [limits](#limits); the [backends](#backends); and [vLLM](#vllm). A key with no default
is unset, or empty.
"""
_HEADINGS = {
    each.settings: each.heading.lstrip("# ") for each in (*OF_A_RUN, *OF_A_SERVER) if each.settings
}


class Row(NamedTuple):
    name: str
    type: str
    default: str
    meaning: str


def page() -> str:
    parts = [
        _OPENING,
        *map(_section, OF_A_RUN),
        "## Commands\n",
        *_commands(),
        *map(_section, OF_A_SERVER),
    ]
    return "\n".join(parts)


def _section(section: Section) -> str:
    rows = []
    intro = section.intro
    settings = section.settings
    if settings:
        rows = sorted(_rows(settings), key=lambda row: row.default != "required" or "." in row.name)
        homes = dict.fromkeys(_home(settings, field.owner) for field in fields_of(settings))
        others = [_link(home) for home in homes if home is not settings]
        if others:
            intro += f" It {'also ' if rows else ''}takes the keys under {listed(others, 'and')}."
    return _text(section.heading, intro, "Key", rows)


def _home(settings: type, owner: type) -> type:
    """The class whose section lists the fields that `owner` declares: the nearest to it that has a
    section.
    """
    return next(
        (
            each
            for each in reversed(settings.__mro__)
            if issubclass(each, owner) and each in _HEADINGS
        ),
        settings,
    )


def _rows(settings: type, prefix: str = "") -> Iterator[Row]:
    for field in fields_of(settings):
        table = table_in(field.hint)
        name = prefix + field.name
        if table is ManagedSettings or _home(settings, field.owner) is not settings:
            continue
        kind = type_of(field.hint, lambda each: _link(each) if each in _HEADINGS else "table")
        if settings is Config and name in FREE_TABLES:
            kind = f"[table]({FREE_TABLES[name]})"
        is_inline = table is not None and table not in _HEADINGS
        if not (is_inline and kind == "table"):
            default = default_of(field.default) + (
                f" ({_size(field.default)})" if name.endswith("_bytes") else ""
            )
            meaning = re.sub(
                r"the server's `--[a-z-]+`", r"[\g<0>](#tinsmith-serve)", field.meaning
            )
            yield Row(name, kind, default, meaning)
        if table and is_inline:
            yield from _rows(table, f"{name}.")


def _size(count: int) -> str:
    return f"{count / 2**30:g} GiB" if count >= 2**30 else f"{count / 2**20:g} MiB"


def _link(settings: type) -> str:
    heading = _HEADINGS[settings]
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading[0].lower()}{heading[1:]}](#{anchor})"


def _commands(group: Any = None, path: str = "tinsmith") -> Iterator[str]:
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{path} {name}")
            continue
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        rows = [_flag(each, hints[each.name]) for each in command.params]
        yield _text(f"### `{path} {name}`", command.help, "Argument", rows)


def _flag(parameter: Any, hint: Any) -> Row:
    name = parameter.opts[0]
    if parameter.param_type_name == "argument":
        name = parameter.metavar or name.upper()
    elif parameter.metavar:
        name += f" {parameter.metavar}"
    limits = bounds(SimpleNamespace(ge=parameter.min, le=parameter.max))
    kind = "switch" if hint is bool else f"{type_of(hint, lambda _: 'path')} {limits}".strip()
    default = default_of(REQUIRED if parameter.required else parameter.default)
    if hint is bool or parameter.default == "{}":
        default = ""
    if isinstance(parameter.show_default, str):
        default = parameter.show_default
    meaning = re.sub(
        r"--[a-z-]+( jax)?|TINKER_\w+|\S+(?:://|=)\S*[^\s,.]|\w+://",
        r"`\g<0>`",
        parameter.help or "",
    )
    if parameter.envvar:
        meaning += f" It may be given as the variable `{parameter.envvar}`."
    return Row(name, kind, default, meaning)


def _text(heading: str, intro: str, label: str, rows: Iterable[Row]) -> str:
    lines = []
    for row in rows:
        if not row.meaning:
            raise ValueError(f"{row.name}, in {heading.lstrip('# ')}, has no description")
        lines.append(f"| `{row.name}` | {' | '.join(row[1:])} |".replace("|  |", "| |"))
    table = (
        "\n".join([f"| {label} | Type | Default | Meaning |", "|---|---|---|---|", *lines])
        if lines
        else ""
    )
    return "\n\n".join(filter(None, [heading, intro.strip(), table])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
