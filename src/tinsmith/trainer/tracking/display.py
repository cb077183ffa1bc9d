"""Shows a run as it goes, in a terminal, a notebook or a log file."""

import time
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Table

from tinsmith.system.terminal import printable
from tinsmith.trainer.evaluation import OVERALL
from tinsmith.trainer.loop import MetricsReport

_SECONDS_BETWEEN_LINES = 5
# The metrics on a step's line, each with its format.
_STEP_FORMATS = {
    "reward/mean": "reward {:.3f}",
    "loss": "loss {:.4f}",
    "kl/teacher": "teacher KL {:.3f}",
    "length/mean": "length {:.1f}",
    "entropy": "entropy {:.2f}",
    "grad_norm": "grad {:.2f}",
    "time/step": "{:.1f} s",
}


class Display:
    """An `Observer` that prints a line for each step, above a progress bar if it can."""

    def __init__(self, *, quiet: bool = False, stderr: bool = False) -> None:
        self.console = Console(
            markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet, stderr=stderr
        )
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description:10}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=quiet or not (self.console.is_terminal or self.console.is_jupyter),
        )
        self._task = self._progress.add_task("loading", total=None)
        self._last_line_time = time.monotonic()
        self._steps = 0

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def on_start(self, completed_steps: int, steps: int) -> None:
        self._steps = steps
        self._progress.reset(self._task, total=steps, completed=completed_steps)
        if 0 < completed_steps < steps:
            self.console.print(f"Resuming after step {completed_steps}.")

    def on_phase(self, phase: str) -> None:
        self._progress.update(self._task, description=phase)

    def on_progress(self, phase: str, done: int, total: int) -> None:
        """Moves the bar. Where there is none, as in a log file, it prints a line now and then."""
        self._progress.update(self._task, description=phase, completed=done, total=total)
        now = time.monotonic()
        if done == 0:
            self._last_line_time = now
        elif self._progress.disable and now - self._last_line_time > _SECONDS_BETWEEN_LINES:
            self._last_line_time = now
            self.console.print(f"{phase} {done:,} of {total:,} rows")

    def on_step(self, step: int, report: MetricsReport) -> None:
        self._progress.update(self._task, completed=step)
        width = len(str(self._steps))
        counter = f"step {step:{width}}/{self._steps}"
        self.console.print(counter, *self.format_metrics(report), sep="  ")

    def on_evaluation(self, step: int, report: MetricsReport) -> None:
        self.console.print(evaluation_table(report.metrics, f"step {step}"), soft_wrap=False)

    def format_metrics(self, report: MetricsReport) -> list[str]:
        """Returns the entries of a step's line."""
        entries = [
            template.format(report.metrics[name])
            for name, template in _STEP_FORMATS.items()
            if name in report.metrics
        ]
        failed = report.metrics.get("rollouts/failed")
        if failed:
            entries.append(f"{failed} failed")
        return entries


def evaluation_table(metrics: Mapping[str, float], heading: str) -> Table:
    """Returns a table with a row for each measure, and a column for each data source.

    With several sources, there is also a column for all of them together.
    """
    by_source = _group_by_source(metrics)
    if len(by_source) == 2:
        del by_source[OVERALL]
    table = Table(heading, *by_source)
    measures = dict.fromkeys(measure for values in by_source.values() for measure in values)
    for measure in measures:
        cells = [
            f"{values[measure]:.4g}" if measure in values else "" for values in by_source.values()
        ]
        table.add_row(measure, *cells)
    return table


def _group_by_source(metrics: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Returns the value of each `eval/SOURCE/MEASURE` metric, by source and then by measure."""
    values = {
        printable(name).removeprefix("eval/"): value
        for name, value in metrics.items()
        if name.startswith("eval/")
    }
    # A source and a measure may both have slashes. The overall metrics show which are measures.
    suffixes = [name.removeprefix(OVERALL) for name in values if name.startswith(f"{OVERALL}/")]
    by_source: dict[str, dict[str, float]] = {}
    for name, value in values.items():
        last_part = name[name.rfind("/") :]
        suffix = max(filter(name.endswith, suffixes), key=len, default=last_part)
        source = name.removesuffix(suffix)
        by_source.setdefault(source, {})[suffix[1:]] = value
    return by_source
