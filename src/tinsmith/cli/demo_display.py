"""What the demo shows in the terminal."""

import statistics
import time
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from tinsmith.trainer.demo import accuracy
from tinsmith.trainer.grpo import Attempt

_EXAMPLES = 5


class DemoDisplay:
    def __init__(self, base_model: str, steps: int) -> None:
        self._steps = steps
        self._start = time.monotonic()
        self._before: Sequence[Attempt] = ()
        self._console = Console(markup=False, highlight=False, emoji=False)
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        self._progress = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
        self._task = self._progress.add_task(f"Loading and testing {base_model}", total=steps + 1)

    def __enter__(self) -> "DemoDisplay":
        self._console.print("The task: read a note about a parcel, and answer a question on it in one word.")
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.stop()

    def stepped(self, step: int, attempts: Sequence[Attempt]) -> None:
        reward = statistics.mean(attempt.reward for attempt in attempts)
        self._console.print(
            f"step {step:2}/{self._steps}  reward {reward:.2f}  correct {accuracy(attempts):4.0%}  "
            f"{time.monotonic() - self._start:4.0f} s"
        )
        self._progress.update(self._task, completed=step, description="Training" if step < self._steps else "Testing")

    def evaluated(self, attempts: Sequence[Attempt], *, trained: bool) -> None:
        if not trained:
            self._before = attempts
            self._console.print(f"Before training, {accuracy(attempts):.0%} of held-out answers are right.")
            self._progress.update(self._task, description="Training")
            return
        table = Table("Held-out question", "Before", "After", "Right answer", show_lines=True)
        for before, after in zip(self._before[:_EXAMPLES], attempts, strict=False):
            table.add_row(before.problem.question, repr(before.reply), repr(after.reply), before.problem.answer)
        self._console.print(table)
        self._console.print(
            f"Held-out accuracy: {accuracy(self._before):.0%} before, {accuracy(attempts):.0%} after "
            f"({len(attempts)} questions, {time.monotonic() - self._start:.0f} s in all)",
            style="bold",
        )
