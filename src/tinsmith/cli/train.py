"""The commands that take a run's config."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tinsmith.core.errors import UserError
from tinsmith.system.terminal import print_lines

ConfigFile = Annotated[
    str,
    typer.Argument(help="A TOML file or a run's folder. Or give every key here.", metavar="CONFIG"),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        help="Such as steps=10 or optimizer.learning_rate=1e-4.", metavar="[KEY=VALUE]..."
    ),
]

_SHOWN_ROWS = 3
_STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train by RL or SFT. The same command resumes a run that was stopped."""
    from tinsmith import api

    resolved = api.resolve_config(*_parse(config, overrides))
    for each in _STOPS:
        if signal.getsignal(each) != signal.SIG_IGN:  # as under nohup
            signal.signal(each, _stop)
    print(f"The trained weights are in {api.run_blocking(api.run_training(resolved)).checkpoint}")


def check(
    config: ConfigFile,
    overrides: Overrides = None,
    reply: Annotated[
        str | None, typer.Option(help="Grade this reply to each row that is shown.", metavar="TEXT")
    ] = None,
    reply_column: Annotated[
        str | None,
        typer.Option(help="Grade this column as the reply, for every row.", metavar="NAME"),
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(min=0, help="Show this many rows. Unset, 3, or with --json all.", metavar="N"),
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="Print a line of JSON for each training row, and nothing else."
        ),
    ] = False,
) -> None:
    """Find a run's problems, and show its rows as the model will see them. No weights are loaded."""
    from tinsmith import api
    from tinsmith.core.error_collector import ErrorCollector
    from tinsmith.trainer.check.output import json_lines, print_report
    from tinsmith.trainer.check.report import CheckRequest
    from tinsmith.trainer.tracking.display import Display

    if reply is not None and reply_column is not None:
        raise UserError("give --reply or --reply-column, not both")
    if reply is not None and rows == 0:
        raise UserError("--reply is graded for the rows that are shown, and --rows 0 shows none")
    if rows is None and not as_json:
        rows = _SHOWN_ROWS
    problems = ErrorCollector()
    with contextlib.redirect_stdout(sys.stderr):  # the user's own code may print
        resolved = api.resolve_config(*_parse(config, overrides), errors=problems)
        report = api.run_blocking(
            api.run_check(resolved, CheckRequest(rows, reply, reply_column), problems)
        )
    if as_json:
        print_lines(json_lines(report, resolved))
    else:
        print_report(report, resolved, Display().console)


def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the metrics as one JSON object.")
    ] = False,
    trajectories: Annotated[
        Path | None, typer.Option(help="A new file for the replies, as JSON Lines.", metavar="FILE")
    ] = None,
) -> None:
    """Evaluate the base model on eval.data, or with checkpoint=PATH a run or one of its checkpoints."""
    from tinsmith import api
    from tinsmith.formats.json_files import json_lines
    from tinsmith.trainer.tracking.display import Display, evaluation_table

    resolved = api.resolve_config(*_parse(config, overrides), evaluating=True)
    if trajectories and resolved.method == "sft":
        raise UserError('--trajectories has no effect when method is "sft", which samples nothing')
    if trajectories and (trajectories.exists() or not os.access(trajectories.parent, os.W_OK)):
        raise UserError(
            f"--trajectories {trajectories} must be a new file in a folder that you can write to"
        )
    with contextlib.redirect_stdout(sys.stderr):  # the user's own code may print
        report = api.run_blocking(api.run_evaluation(resolved))
    if as_json:
        print(json.dumps(report.metrics))
    else:
        Display().console.print(evaluation_table(report.metrics, ""), soft_wrap=False)
    if trajectories:
        trajectories.write_bytes(json_lines(report.trajectories))


def _parse(config: str, overrides: list[str] | None) -> tuple[str | dict[str, Any], dict[str, Any]]:
    from tinsmith.trainer.config.loading import parse_overrides

    if flags := [word for word in (config, *(overrides or ())) if word.startswith("--")]:
        flag = flags[0].partition("=")[0]
        raise UserError(
            f"there is no flag {flag}. Give a config, and then any key=value, "
            "as in run.toml steps=10"
        )
    if "=" in config and not os.path.exists(config):
        return {}, parse_overrides([config, *(overrides or ())])
    return config, parse_overrides(overrides or ())


def _stop(*_: object) -> None:
    for each in _STOPS:
        signal.signal(each, signal.SIG_IGN if each == signal.SIGHUP else signal.SIG_DFL)
    cursor = (
        "\x1b[?25h" if os.isatty(2) else ""
    )  # the display hides it, and a second Ctrl-C would leave it so
    with contextlib.suppress(OSError):
        os.write(
            2,
            f"{cursor}\nSaving after this update. The same command resumes. "
            "Ctrl-C stops at once.\n".encode(),
        )
    raise KeyboardInterrupt
