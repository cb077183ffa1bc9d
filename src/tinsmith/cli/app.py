"""Assembles the commands, and turns a user's error into a message and an exit status."""

import sys
from typing import Annotated

import typer

from tinsmith import __version__
from tinsmith.cli import data, keys, log, train
from tinsmith.cli.copy_database import copy_database
from tinsmith.cli.dashboard import dashboard
from tinsmith.cli.export import export
from tinsmith.cli.serve import demo, serve
from tinsmith.cli.worker import worker
from tinsmith.core.errors import UserError
from tinsmith.system.terminal import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command(context_settings={"ignore_unknown_options": True})(
    train.train
)  # so that it can say how a key is set
app.command(context_settings={"ignore_unknown_options": True})(train.check)
app.command("eval")(train.evaluate)
app.command()(demo)
app.command()(dashboard)
app.command()(export)
app.command()(worker)
app.command()(copy_database)
app.add_typer(data.app, name="data")
app.add_typer(keys.app, name="keys")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tinsmith {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Reinforcement learning and fine-tuning for language models on your own hardware."""


def main() -> None:
    log.configure()
    try:
        app(prog_name="tinsmith")
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
