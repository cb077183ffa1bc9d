"""The commands that take a run's config: `train`, `check` and `eval`."""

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
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SHOW_CURSOR = "\x1b[?25h"


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train by RL or SFT. The same command resumes a run that was stopped."""
    from tinsmith import api

    resolved = api.resolve_config(*_parse_arguments(config, overrides))
    for stop_signal in _STOP_SIGNALS:
        if signal.getsignal(stop_signal) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            signal.signal(stop_signal, _stop_gracefully)
    run = api.run_blocking(api.run_training(resolved))
    print(f"The trained weights are in {run.checkpoint}")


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
    memory: Annotated[
        str | None,
        typer.Option(
            help="Estimate for a GPU of this size, such as 24GB, and fail if the run does not fit.",
            metavar="SIZE",
            show_default="this machine's device",
        ),
    ] = None,
) -> None:
    """Find a run's problems, show its rows as the model will see them, and estimate its memory.

    No weights are loaded.
    """
    from tinsmith import api
    from tinsmith.core.error_collector import ErrorCollector
    from tinsmith.core.memory import parse_memory
    from tinsmith.trainer.check.output import describe_memory, json_lines, print_report
    from tinsmith.trainer.check.report import CheckRequest
    from tinsmith.trainer.tracking.display import Display

    if reply is not None and reply_column is not None:
        raise UserError("give --reply or --reply-column, not both")
    if reply is not None and rows == 0:
        raise UserError("--reply is graded for the rows that are shown, and --rows 0 shows none")
    if rows is None and not as_json:
        rows = _SHOWN_ROWS
    memory_bytes = None if memory is None else parse_memory(memory)
    errors = ErrorCollector()
    with contextlib.redirect_stdout(sys.stderr):  # The user's own code may print.
        resolved = api.resolve_config(*_parse_arguments(config, overrides), errors=errors)
        if memory_bytes and resolved.server:
            raise UserError("--memory has no effect with server, whose settings are not known")
        request = CheckRequest(rows, reply, reply_column, memory_bytes)
        report = api.run_blocking(api.run_check(resolved, request, errors))
    if as_json:
        print_lines(json_lines(report, resolved))
        if memory_bytes or report.lacks_memory:
            print(describe_memory(report, resolved), file=sys.stderr)
    else:
        print_report(report, resolved, Display().console)
    # Without --memory, the run may be meant for another machine than this one.
    if memory_bytes and report.lacks_memory:
        raise typer.Exit(1)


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
    """Evaluate the base model on eval.data, or with checkpoint=PATH a run or one of its
    checkpoints.
    """
    from tinsmith import api
    from tinsmith.formats.json_files import json_lines
    from tinsmith.trainer.tracking.display import Display, evaluation_table

    resolved = api.resolve_config(*_parse_arguments(config, overrides), evaluating=True)
    if trajectories and resolved.method == "sft":
        raise UserError('--trajectories has no effect when method is "sft", which samples nothing')
    if trajectories and (trajectories.exists() or not os.access(trajectories.parent, os.W_OK)):
        raise UserError(
            f"--trajectories {trajectories} must be a new file in a folder that you can write to"
        )
    with contextlib.redirect_stdout(sys.stderr):  # The user's own code may print.
        report = api.run_blocking(api.run_evaluation(resolved))
    if as_json:
        print(json.dumps(report.metrics))
    else:
        Display().console.print(evaluation_table(report.metrics, ""), soft_wrap=False)
    if trajectories:
        trajectories.write_bytes(json_lines(report.trajectories))


def _parse_arguments(
    config: str, overrides: list[str] | None
) -> tuple[str | dict[str, Any], dict[str, Any]]:
    """Returns the config's source and the overrides. The first argument may be an override too."""
    from tinsmith.trainer.config.loading import parse_overrides

    arguments = [config, *(overrides or ())]
    for argument in arguments:
        if argument.startswith("--"):
            flag = argument.partition("=")[0]
            raise UserError(
                f"there is no flag {flag}. "
                "Give a config, and then any key=value, as in run.toml steps=10"
            )
    if "=" in config and not os.path.exists(config):
        return {}, parse_overrides(arguments)
    return config, parse_overrides(arguments[1:])


def _stop_gracefully(*_: object) -> None:
    """Handles the first stop signal, after which the run saves. A second ends the process."""
    for stop_signal in _STOP_SIGNALS:
        # A closed terminal may send SIGHUP twice, which must not interrupt the save.
        handler = signal.SIG_IGN if stop_signal == signal.SIGHUP else signal.SIG_DFL
        signal.signal(stop_signal, handler)
    # The progress bar hides the cursor, and a second Ctrl-C would leave it hidden.
    cursor = _SHOW_CURSOR if os.isatty(2) else ""
    message = "Saving after this update. The same command resumes. Ctrl-C stops at once."
    with contextlib.suppress(OSError):
        os.write(2, f"{cursor}\n{message}\n".encode())
    raise KeyboardInterrupt
