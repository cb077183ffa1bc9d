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
_SHOWN = {
    "reward/mean": "reward {:.3f}",
    "loss": "loss {:.4f}",
    "kl/teacher": "teacher KL {:.3f}",
    "length/mean": "length {:.1f}",
    "entropy": "entropy {:.2f}",
    "grad_norm": "grad {:.2f}",
    "time/step": "{:.1f} s",
}


class Display:
    def __init__(self, *, quiet: bool = False, stderr: bool = False) -> None:
        self.console = Console(
            markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet, stderr=stderr
        )
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description:10}"),
            BarColumn(),
            MofNCompleteColumn(),
        )
        self._progress = Progress(
            *columns,
            TimeRemainingColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=quiet or not (self.console.is_terminal or self.console.is_jupyter),
        )
        self._task = self._progress.add_task("loading", total=None)
        self._last_line = time.monotonic()
        self.steps = 0

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def began(self, done: int, steps: int) -> None:
        self.steps = steps
        self._progress.reset(self._task, total=steps, completed=done)
        if 0 < done < steps:
            self.console.print(f"Resuming after step {done}.")

    def entered(self, phase: str) -> None:
        self._progress.update(self._task, description=phase)

    def counted(self, phase: str, done: int, total: int) -> None:
        """Where no bar can be drawn, as in a log file, work that takes long gets a line now and then."""
        self._progress.update(self._task, description=phase, completed=done, total=total)
        if done == 0:
            self._last_line = time.monotonic()
        elif self._progress.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.console.print(f"{phase} {done:,} of {total:,} rows")

    def stepped(self, step: int, report: MetricsReport) -> None:
        self._progress.update(self._task, completed=step)
        self.console.print(
            f"step {step:{len(str(self.steps))}}/{self.steps}", *self.figures(report), sep="  "
        )

    def evaluated(self, step: int, report: MetricsReport) -> None:
        self.console.print(evaluation_table(report.metrics, f"step {step}"), soft_wrap=False)

    def figures(self, report: MetricsReport) -> list[str]:
        shown = [
            form.format(report.metrics[name])
            for name, form in _SHOWN.items()
            if name in report.metrics
        ]
        return (
            [*shown, f"{failed} failed"]
            if (failed := report.metrics.get("rollouts/failed"))
            else shown
        )


def evaluation_table(metrics: Mapping[str, float], heading: str) -> Table:
    """A row for each measure, and a column for each data source if there are several."""
    named = {
        printable(key).removeprefix("eval/"): value
        for key, value in metrics.items()
        if key.startswith("eval/")
    }
    # A source and a measure may both have slashes, so the overall measures show where a source's name ends.
    endings = [name.removeprefix(OVERALL) for name in named if name.startswith(f"{OVERALL}/")]
    by_source: dict[str, dict[str, float]] = {}
    for name, value in named.items():
        ending = max(filter(name.endswith, endings), key=len, default=name[name.rfind("/") :])
        by_source.setdefault(name.removesuffix(ending), {})[ending[1:]] = value
    if len(by_source) == 2:
        del by_source[OVERALL]
    table = Table(heading, *by_source)
    for measure in dict.fromkeys(measure for each in by_source.values() for measure in each):
        table.add_row(
            measure,
            *(f"{each[measure]:.4g}" if measure in each else "" for each in by_source.values()),
        )
    return table
