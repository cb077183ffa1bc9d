"""Times a workload on several sides alternately, and checks that they did the same work."""

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks.measure.runner import Runner, Side, SideError, Timing
from benchmarks.workloads import Episode, Train, Work, warm_up

OUT_OF_MEMORY = "out of memory"
_LOSS_TOLERANCE = (
    0.05  # the adapters start from different random matrices, and drift apart as they train
)
# fresh tokens are packed differently, and JAX compiles each size of pack when it first sees it
_MOST_WARM_UPS = 12


@dataclass
class Result:
    timings: list[Timing] = field(default_factory=list)  # of each round after the warm-up
    peak: int | None = None
    failure: str | None = None

    @property
    def counted(self) -> list[float]:
        return [each.seconds for each in self.timings if not each.compiled]


def run_rounds(
    name: str,
    runners: Sequence[Runner],
    work_of: Callable[[int], Work],
    repeats: int,
    *,
    on_gpu: bool,
) -> dict[Side, Result]:
    """Each side goes on until `repeats` of its rounds have counted, or it fails.

    `work_of` makes a round's work.
    """
    results = {runner.side: Result() for runner in runners}

    def run_round(runner: Runner, number: int = 0) -> None:
        side = runner.side
        result = results[runner.side]
        work = work_of(number)
        if result.failure or len(result.counted) == repeats:
            return
        knows_shapes = on_gpu or side.setup.backend == "jax"
        try:
            timing = runner.time(work if number or knows_shapes else warm_up(work))
        except SideError as error:
            result.failure = OUT_OF_MEMORY if error.is_out_of_memory else "failed"
            print(f"{name}, {side.label}: {error}", file=sys.stderr)
            return
        note = ""
        if not number:
            note = " (warm-up)"
        elif timing.compiled:
            note = " (compiled, so not counted)"
        print(
            f"{name}, {side.label}: {timing.seconds:.3f} s for {timing.done:g}{note}",
            file=sys.stderr,
        )
        if number:
            result.timings.append(timing)

    # No time counts yet, so the sides start and warm up at once.
    with ThreadPoolExecutor() as threads:
        list(threads.map(run_round, runners))
    for number in range(1, repeats + _MOST_WARM_UPS):
        for runner in runners:
            run_round(runner, number)
    for result in results.values():
        if len(result.counted) < repeats:
            result.failure = result.failure or "kept compiling"
    return results


def did_the_same(work: Work, peer: Result, ours: Result) -> bool:
    """Returns whether the sides had close losses, or equal token counts, in every round."""
    if isinstance(work, Episode):  # whose peer has other targets
        return all(math.isfinite(each.done) for each in (*peer.timings, *ours.timings))
    tolerance = _LOSS_TOLERANCE if isinstance(work, Train) else 0
    return all(
        math.isclose(a.done, b.done, rel_tol=tolerance)
        for a, b in zip(peer.timings, ours.timings, strict=False)
    )
