"""Shows the demo in the terminal: its accuracy at each step, and replies before and after."""

import statistics
import time

from rich.table import Table

from tinsmith.trainer.loop import MetricsReport
from tinsmith.trainer.tracking.display import Display

_SHOWN_EXAMPLES = 5


class DemoDisplay(Display):
    """A run's display with plainer figures, which ends by comparing the two evaluations."""

    def __init__(self) -> None:
        super().__init__()
        self._start_time = time.monotonic()
        self.console.print(
            "The task: read a note about a parcel, and answer a question on it in one word."
        )

    def format_metrics(self, report: MetricsReport) -> list[str]:
        return [
            f"reward {report.metrics['reward/mean']:.2f}",
            f"correct {_accuracy(report):4.0%}",
            f"{self._elapsed_seconds():4.0f} s",
        ]

    def on_evaluation(self, step: int, report: MetricsReport) -> None:
        if step == 0:
            self._first_report = report
            self.console.print(
                f"Before training, {_accuracy(report):.0%} of held-out answers are right."
            )
            return
        self.console.print(_comparison_table(self._first_report, report), soft_wrap=False)
        self.console.print(
            f"Held-out accuracy: {_accuracy(self._first_report):.0%} before, "
            f"{_accuracy(report):.0%} after "
            f"({len(report.trajectories)} questions, {self._elapsed_seconds():.0f} s in all)",
            style="bold",
        )

    def _elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time


def _comparison_table(first: MetricsReport, last: MetricsReport) -> Table:
    table = Table("Held-out question", "Before", "After", "Right answer", show_lines=True)
    for before, after in zip(first.trajectories[:_SHOWN_EXAMPLES], last.trajectories, strict=False):
        question = before["messages"][0]["content"]
        reply_before = before["messages"][-1]["content"]
        reply_after = after["messages"][-1]["content"]
        table.add_row(question, repr(reply_before), repr(reply_after), before["answer"])
    return table


def _accuracy(report: MetricsReport) -> float:
    return statistics.fmean(record.get("reward") == 1 for record in report.trajectories)
