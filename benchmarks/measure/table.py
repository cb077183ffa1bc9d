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
        """Whether both sides did the same work. A peer that ran out of memory is no fault."""
        ran = not self.ours.failure and self.peer.failure in (None, OUT_OF_MEMORY)
        return ran and did_the_same(self.work, self.peer, self.ours)


def table(rows: Sequence[Row], least_seconds: Callable[[Work], float | None]) -> str:
    """Returns the rows as Markdown. Our side is named only if there are several."""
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
        least = least_seconds(row.work)
        if least and not row.ours.failure:
            share = f"{least / min(row.ours.counted):.0%}"
        both = row.peer, row.ours
        lines.append(
            [name, row.sides[0].label, *map(_time, both), speed_up, share, *map(_memory, both)]
        )
    heading, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([heading, "|---|---|" + "--:|" * (len(_HEADINGS) - 2), *body])


def _time(result: Result) -> str:
    if result.failure:
        return result.failure
    best = min(result.counted)
    return f"{best:.2f} s" if best >= 1 else f"{best:.3f} s"


def _memory(result: Result) -> str:
    return f"{result.peak / 1e9:.1f} GB" if result.peak else ""
