"""The results as a Markdown table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.measure.rounds import OUT_OF_MEMORY, Result, did_the_same
from benchmarks.measure.runner import Side
from benchmarks.workloads import Work

_HEADINGS = [
    "Workload",
    "Peer",
    "Its time",
    "Ours",
    "Speed-up",
    "Share of the limit",
    "Its memory",
    "Ours",
]


@dataclass(frozen=True)
class Row:
    name: str
    work: Work
    sides: tuple[Side, Side]  # the peer's, and ours
    peer: Result
    ours: Result

    @property
    def is_sound(self) -> bool:
        """That a peer ran out of memory is a result. Any other failure is a fault."""
        ran = not self.ours.failure and self.peer.failure in (None, OUT_OF_MEMORY)
        return ran and did_the_same(self.work, self.peer, self.ours)


def table(rows: Sequence[Row], least_seconds: Callable[[Work], float | None]) -> str:
    """Our side is named only if there are several."""
    named = len({row.sides[1].label for row in rows}) > 1
    lines = [_HEADINGS]
    for row in rows:
        name = f"`{row.name}`" + (f" on {row.sides[1].label}" if named else "")
        speed_up = share = ""
        if not (row.peer.failure or row.ours.failure):
            speed_up = (
                f"{min(row.peer.counted) / min(row.ours.counted):.2f}x"
                if row.is_sound
                else "different work"
            )
        if not row.ours.failure and (least := least_seconds(row.work)):
            share = f"{least / min(row.ours.counted):.0%}"
        both = row.peer, row.ours
        lines.append(
            [name, row.sides[0].label, *map(_time, both), speed_up, share, *map(_memory, both)]
        )
    heading, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([heading, "|---|---|" + "--:|" * (len(_HEADINGS) - 2), *body])


def _time(result: Result) -> str:
    return result.failure or f"{(best := min(result.counted)):.{2 if best >= 1 else 3}f} s"


def _memory(result: Result) -> str:
    return f"{result.peak / 1e9:.1f} GB" if result.peak else ""
