"""Times the workloads on Tinsmith and on its peers, alternately, and prints the table."""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure.limit import describe_model_and_machine, least_seconds
from benchmarks.measure.machine import measure_machine
from benchmarks.measure.rounds import Result, run_rounds
from benchmarks.measure.runner import Runner, Side, call_in_subprocess
from benchmarks.measure.table import Row, table
from benchmarks.models import DEFAULT_MODEL, RANDOM_SHAPES, Setup, available_model
from benchmarks.workloads import (
    OTHER_SHAPES,
    SLOW,
    STANDARD,
    WORKLOADS,
    Crowd,
    Episode,
    Grpo,
    Tenants,
    Work,
    with_random_tokens,
)

_CONCURRENCIES = (4, 6, 8)  # around the 6.4 whole episodes that the cache of `crowd` holds


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = f"any of {', '.join(WORKLOADS)}; or all, for all but {', '.join(SLOW)}"
    parser.add_argument("workloads", nargs="*", help=choices)
    parser.add_argument(
        "--model", help=f"{DEFAULT_MODEL}, another, or one of {', '.join(RANDOM_SHAPES)}"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--quantization", choices=["nf4"], help="for both sides")
    parser.add_argument(
        "--direct", action="store_true", help="drive the engine in process, with no SDK or server"
    )
    parser.add_argument(
        "--skyrl", metavar="VENV", help="make the peer SkyRL's JAX server, from this environment"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--keep-running", action="store_true", help="start each side only once, and show no memory"
    )
    several = parser.add_argument_group("give any of these more than once to compare").add_argument
    several("--backend", action="append", choices=["torch", "jax"])
    several("--backend-config", action="append", type=_json_object, metavar="JSON")
    several("--micro-batch", action="append", type=int, metavar="SEQUENCES", help="the peer's")
    several(
        "--concurrency", action="append", type=int, metavar="EPISODES", help="the peer's, for crowd"
    )
    args = parser.parse_args()
    asked = [
        name
        for each in args.workloads
        for name in (STANDARD | OTHER_SHAPES if each == "all" else [each])
    ]
    usual = [name for name in STANDARD if not (args.skyrl and name == "tenants")]
    args.workloads, args.backend = list(dict.fromkeys(asked or usual)), args.backend or ["torch"]
    unknown = set(args.workloads) - set(WORKLOADS)
    if unknown:
        parser.error(f"unknown workload {min(unknown)}")
    if args.direct and (args.skyrl or "jax" in args.backend or "grpo" in args.workloads):
        parser.error(
            "--direct drives the torch backend against transformers, and has no trainer for grpo"
        )
    if args.skyrl and {"tenants", "grpo", "episode", "crowd"} & set(args.workloads):
        parser.error("SkyRL is not the peer for tenants, grpo, episode or crowd, so leave them out")
    if args.skyrl and (not Path(args.skyrl, "bin/uv").exists() or args.model in RANDOM_SHAPES):
        parser.error(
            "--skyrl must be a virtual environment that has SkyRL and uv, "
            "and needs a model with a tokenizer"
        )
    if args.quantization and (
        args.skyrl or "grpo" in args.workloads or args.model in RANDOM_SHAPES
    ):
        parser.error("--quantization compares with transformers, on a model that has files")
    if "episode" in args.workloads and args.model in (None, DEFAULT_MODEL):
        parser.error(
            f"episode is longer than the context of {DEFAULT_MODEL}: add --model random-135m, "
            "its shape"
        )
    if "grpo" in args.workloads and not importlib.util.find_spec("trl"):
        parser.error(
            "grpo needs TRL: use make bench, or pip install -r benchmarks/requirements.txt"
        )
    if min([args.repeats, *(args.micro_batch or []), *(args.concurrency or [])]) < 1:
        parser.error("--repeats, --micro-batch and --concurrency must be at least 1")
    return args


def _json_object(text: str) -> str:
    with contextlib.suppress(ValueError):
        if isinstance(json.loads(text), dict):
            return text
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")


def _pairs(work: Work, setup: Setup, args: argparse.Namespace) -> list[tuple[Side, Side]]:
    """Returns the sides to compare on this work: each peer with each of ours."""
    if isinstance(work, Grpo):
        program = "trainer:Trainer"
    elif args.direct:
        program = "direct:Direct"
    else:
        program = "served:Served"
    ours = []
    for backend, config in itertools.product(args.backend, args.backend_config or ["{}"]):
        label = f"{backend} {config}".removesuffix(" {}")
        if isinstance(work, Crowd):
            config = json.dumps({"kv_cache_tokens": work.cache_tokens} | json.loads(config))
        ours.append(
            Side(label, program, dataclasses.replace(setup, backend=backend, backend_config=config))
        )
    # In these three, Tinsmith is its own peer.
    if isinstance(work, Tenants):
        return [
            (dataclasses.replace(side, label="one at a time", concurrency=1), side) for side in ours
        ]
    if isinstance(work, Episode):
        return [(dataclasses.replace(side, label="one sequence", flat=True), side) for side in ours]
    if isinstance(work, Crowd):
        return [
            (dataclasses.replace(side, label=f"{count} at a time", concurrency=count), side)
            for side, count in itertools.product(ours, args.concurrency or _CONCURRENCIES)
        ]
    if isinstance(work, Grpo):
        name = "TRL"
        program = "trl:Trl"
    elif args.skyrl:
        name = "SkyRL"
        program = "skyrl:SkyRL"
        setup = dataclasses.replace(setup, backend="jax", skyrl=args.skyrl)
    else:
        name = "transformers"
        program = "plain:Plain"
    peers = [
        Side(
            f"{name} in batches of {size}" if size else name,
            program,
            dataclasses.replace(setup, micro_batch=size),
        )
        for size in args.micro_batch or [None]
    ]
    return list(itertools.product(peers, ours))


def _rows(setup: Setup, vocabulary: int, on_gpu: bool, args: argparse.Namespace) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def runner(side: Side) -> Runner:
            started = Runner(side)
            stack.callback(started.stop)
            return started

        for name in args.workloads:
            work_of = functools.partial(with_random_tokens, WORKLOADS[name], vocabulary)
            pairs = _pairs(work_of(), setup, args)
            runners = list(map(runner, dict.fromkeys(itertools.chain(*pairs))))
            results: dict[Side, Result] = {}
            # A side keeps a GPU's memory between its rounds, so there each runs alone.
            run_alone = on_gpu and not args.keep_running
            groups = [[each] for each in runners] if run_alone else [runners]
            for group in groups:
                results |= run_rounds(name, group, work_of, args.repeats, on_gpu=on_gpu)
                for each in [] if args.keep_running else group:
                    results[each.side].peak = each.stop()
            yield from (
                Row(name, work_of(), (peer, ours), results[peer], results[ours])
                for peer, ours in pairs
            )


def main() -> None:
    args = _parse()
    model = args.model or (
        call_in_subprocess(available_model, args.device) if args.direct else DEFAULT_MODEL
    )
    setup = Setup(model, args.device, dtype=args.dtype, quantization=args.quantization)
    if not args.model and setup.model != DEFAULT_MODEL:
        print(f"{DEFAULT_MODEL} cannot be downloaded, so this run has random weights.")
    way = ", with no server" if args.direct else ""
    print(f"{setup.model} on {' and '.join(args.backend)}{way}, best of {args.repeats}", flush=True)

    vocabulary, shape, first = call_in_subprocess(describe_model_and_machine, setup)
    print(f"Before the run: {first}", file=sys.stderr)
    rows = list(_rows(setup, vocabulary, first.is_gpu, args))
    last = call_in_subprocess(measure_machine, setup)
    print(f"After the run: {last}", file=sys.stderr)
    best = dataclasses.replace(
        last, flops=max(first.flops, last.flops), bandwidth=max(first.bandwidth, last.bandwidth)
    )
    print(f"{best}.\n\n{table(rows, lambda work: shape and least_seconds(work, shape, best))}")
    sys.exit(
        0
        if all(row.is_sound for row in rows)
        else "A side failed, or the sides did different work."
    )


if __name__ == "__main__":
    main()
