"""What the demo shows in the terminal."""

import statistics
import time

from rich.table import Table

from tinsmith.trainer.loop import MetricsReport
from tinsmith.trainer.tracking.display import Display

_EXAMPLES = 5


class DemoDisplay(Display):
    def __init__(self) -> None:
        super().__init__()
        self._start = time.monotonic()
        self.console.print(
            "The task: read a note about a parcel, and answer a question on it in one word."
        )

    def figures(self, report: MetricsReport) -> list[str]:
        reward, seconds = report.metrics["reward/mean"], time.monotonic() - self._start
        return [f"reward {reward:.2f}", f"correct {_accuracy(report):4.0%}", f"{seconds:4.0f} s"]

    def evaluated(self, step: int, report: MetricsReport) -> None:
        if not step:
            self._before = report
            self.console.print(
                f"Before training, {_accuracy(report):.0%} of held-out answers are right."
            )
            return
        table = Table("Held-out question", "Before", "After", "Right answer", show_lines=True)
        for before, after in zip(
            self._before.trajectories[:_EXAMPLES], report.trajectories, strict=False
        ):
            replies = (repr(each["messages"][-1]["content"]) for each in (before, after))
            table.add_row(before["messages"][0]["content"], *replies, before["answer"])
        self.console.print(table, soft_wrap=False)
        self.console.print(
            f"Held-out accuracy: {_accuracy(self._before):.0%} before, "
            f"{_accuracy(report):.0%} after "
            f"({len(report.trajectories)} questions, "
            f"{time.monotonic() - self._start:.0f} s in all)",
            style="bold",
        )


def _accuracy(report: MetricsReport) -> float:
    return statistics.fmean(each.get("reward") == 1 for each in report.trajectories)
