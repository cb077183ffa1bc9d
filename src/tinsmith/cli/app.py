"""Assembles the commands into one Typer application."""

from typing import Annotated

import typer

from tinsmith import __version__
from tinsmith.cli import data, keys, train
from tinsmith.cli.copy_database import copy_database
from tinsmith.cli.dashboard import dashboard
from tinsmith.cli.demo import demo
from tinsmith.cli.export import export, push
from tinsmith.cli.serve import serve
from tinsmith.cli.worker import worker

# These commands take unknown flags, so that they can answer that a key is set with `key=value`.
_TAKES_UNKNOWN_FLAGS = {"ignore_unknown_options": True}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command(context_settings=_TAKES_UNKNOWN_FLAGS)(train.train)
app.command(context_settings=_TAKES_UNKNOWN_FLAGS)(train.check)
app.command("eval")(train.evaluate)
app.command()(demo)
app.command()(dashboard)
app.command()(export)
app.command()(push)
app.command()(worker)
app.command()(copy_database)
app.add_typer(data.app, name="data")
app.add_typer(keys.app, name="keys")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"tinsmith {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Reinforcement learning and fine-tuning for language models on your own hardware."""
