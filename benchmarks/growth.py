"""Time and peak memory at one and at ten times the load, through the SDK. It needs Linux.

The model is small, so that the work around it shows.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.measure.machine import timed
from benchmarks.measure.runner import Runner, Side
from benchmarks.models import Setup, vocabulary_of
from benchmarks.workloads import (
    Queued,
    Tenants,
    Tokens,
    Work,
    group,
    rollout,
    sft,
    warm_up,
    with_random_tokens,
)
from tinsmith.packing.prefix_tree import plan_packs

_TIMES = 10
_PACK_TOKENS = 1024

# What grows: its first count, and the work for a count.
_LOADS: dict[str, tuple[int, Callable[[int, Tokens], Work]]] = {
    "sequences": (400, lambda count, tokens: sft(tokens, count, 4, 16)),
    "samples": (100, lambda count, tokens: rollout(tokens, 1, 32, count, 8)),
    "tenants": (
        8,
        lambda count, tokens: Tenants([rollout(tokens, 1, 32, 4, 8) for _ in range(count)]),
    ),
    "queued-samples": (100, lambda count, tokens: rollout(tokens, count, 16, 1, 8)),
    "queued-steps": (
        20,
        lambda count, tokens: Queued([sft(tokens, 1, 13, 13) for _ in range(count)]),
    ),
}
_LONG = 8192
_PLANNED = 1000

_Measured = tuple[float, int, int]


def _measured(
    side: Side, makes: list[Callable[[Tokens], Work]], vocabulary: int, repeats: int
) -> Iterator[_Measured]:
    """Yields each workload's best time on one server, and the peak memory before and after it."""
    with contextlib.ExitStack() as stack:
        runner = Runner(side)
        stack.callback(runner.stop)
        for number, make in enumerate(makes):
            runner.time(warm_up(with_random_tokens(make, vocabulary)))
            before = runner.peak()
            seeds = range(1 + number * repeats, 1 + (number + 1) * repeats)
            yield (
                min(
                    runner.time(with_random_tokens(make, vocabulary, seed)).seconds
                    for seed in seeds
                ),
                before,
                runner.peak(),
            )


def _planning(datums: int, repeats: int) -> float:
    """Returns the seconds that it takes to pack this many datums, in groups of 8 to a prompt."""
    work = with_random_tokens(lambda tokens: group(tokens, datums // 8, 192, 8, 16, 96), 32768)
    sequences = [np.array(example.tokens) for example in work.examples]
    return min(timed(lambda: list(plan_packs(sequences, _PACK_TOKENS)))[0] for _ in range(repeats))


def _row(name: str, count: int, times: list[float], memory: str = " | ") -> str:
    counts = f"{count:,} to {count * _TIMES:,}"
    ratio = times[1] / times[0]
    return f"| `{name}`, {counts} | {times[0]:.2f} s | {times[1]:.2f} s | {ratio:.1f}x | {memory} |"


def main() -> None:
    cases = [*_LOADS, "planning", "long"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}")
    parser.add_argument("--model", default="random-small")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--direct", action="store_true", help="drive the engine in process, with no SDK or server"
    )
    parser.add_argument("--repeats", type=int, default=2, help="of all but long, which runs once")
    args = parser.parse_args()
    unknown = set(args.cases) - set(cases)
    if unknown:
        parser.error(f"unknown case {min(unknown)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    cases = args.cases or cases
    setup = Setup(args.model, args.device)
    side = Side("", "direct:Direct" if args.direct else "served:Served", setup)
    vocabulary = vocabulary_of(setup)

    if cases != ["long"]:
        print(
            "| Load | Time | At ten times | Growth | Memory | At ten times |\n"
            "|---|--:|--:|--:|--:|--:|"
        )
    for name in (each for each in cases if each in _LOADS):
        count, make = _LOADS[name]
        makes = [functools.partial(make, each) for each in (count, count * _TIMES)]
        times, _, peaks = zip(*_measured(side, makes, vocabulary, args.repeats), strict=True)
        print(
            _row(name, count, times, " | ".join(f"{peak / 1e9:.2f} GB" for peak in peaks)),
            flush=True,
        )
    if "planning" in cases:
        print(
            _row(
                "planning",
                _PLANNED,
                [_planning(each, args.repeats) for each in (_PLANNED, _PLANNED * _TIMES)],
            )
        )
    if "long" in cases:
        ((seconds, before, peak),) = _measured(
            side, [lambda tokens: sft(tokens, 1, _LONG, _LONG)], vocabulary, 1
        )
        print(
            f"\nOne sequence of {_LONG:,} tokens took {seconds:.1f} s, "
            f"and raised the peak from {before / 1e9:.2f} GB "
            f"to {peak / 1e9:.2f} GB. Its logits alone would take "
            f"{_LONG * vocabulary * 4 / 1e9:.2f} GB in fp32."
        )


if __name__ == "__main__":
    main()
