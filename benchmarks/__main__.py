"""Runs the workloads on both sides, alternately, and prints the table."""

import argparse
import math
import sys
from pathlib import Path

import numpy as np

from benchmarks import runner
from benchmarks.models import RANDOM_SHAPES, Setup
from benchmarks.workloads import OTHER_SHAPES, STANDARD, Tenants, warm_up

_WORKLOADS = STANDARD | OTHER_SHAPES
_LOSS_TOLERANCE = 0.05  # the adapters start from different random matrices, and drift apart as they train
_MOST_WARM_UPS = 4


def _has_tenants(name: str) -> bool:
    return isinstance(_WORKLOADS[name](lambda count: [0] * count), Tenants)


def compare(name: str, ours: str, setup: Setup, repeats: int) -> str:
    make, rng = _WORKLOADS[name], np.random.default_rng(0)
    # The peer has no tenants. There, the comparison is with our own running them one after another.
    other = "benchmarks.skyrl:SkyRL" if setup.skyrl else ours if _has_tenants(name) else "benchmarks.peer:Peer"
    compiles = setup.backend == "jax" or setup.skyrl
    with runner.start(other, setup) as peer, runner.start(ours, setup) as us:
        times = []
        for repeat in range(repeats + _MOST_WARM_UPS):
            work = make(lambda count: rng.integers(us.vocabulary, size=count).tolist())
            work = work if repeat or compiles else warm_up(work)
            (theirs, expected), (mine, done) = peer.time(work, together=False), us.time(work, together=True)
            if not math.isclose(done, expected, rel_tol=_LOSS_TOLERANCE):
                raise RuntimeError(f"{name}: the two sides did different work: {done} against {expected}")
            compiled = [label for label, side in (("the peer", peer), ("Tinsmith", us)) if side.has_compiled()]
            if compiles:
                note = f", not counted: {' and '.join(compiled)} compiled" if compiled else ""
                print(f"{name}: {theirs:.2f} s, {mine:.2f} s; work {expected:g}, {done:g}{note}", file=sys.stderr)
            if repeat and not compiled:
                times.append((theirs, mine))
            if len(times) == repeats:
                break
        else:
            raise RuntimeError(f"{name}: a side was still compiling after {_MOST_WARM_UPS} rounds")
    theirs, mine = np.min(times, axis=0)
    memory = f"{peer.peak_bytes / 1e9:.1f} GB | {us.peak_bytes / 1e9:.1f} GB"
    return f"| `{name}` | {theirs:.2f} s | {mine:.2f} s | {theirs / mine:.2f}x | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(_WORKLOADS)}; or all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"or {', '.join(RANDOM_SHAPES)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backend", choices=["torch", "jax"], default="torch")
    parser.add_argument("--skyrl", metavar="VENV", help="make the peer SkyRL's JAX server, from this environment")
    parser.add_argument("--direct", action="store_true", help="drive the engine in process, with no SDK or server")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    names = list(_WORKLOADS) if args.workloads == ["all"] else args.workloads or list(STANDARD)
    if unknown := set(names) - set(_WORKLOADS):
        parser.error(f"unknown workload {min(unknown)}")
    if args.model in RANDOM_SHAPES and not args.direct:
        parser.error("random weights need --direct")
    if args.direct and (args.skyrl or args.backend != "torch"):
        parser.error("--direct drives the torch backend, against transformers")
    if args.skyrl and not Path(args.skyrl, "bin/uv").exists():
        parser.error("--skyrl must be a virtual environment that has SkyRL and uv")
    if args.skyrl and any(map(_has_tenants, names)):
        parser.error("SkyRL is set up for one tenant, so name the workloads, and leave out tenants")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    way, peer = "in process" if args.direct else "through the SDK", "SkyRL" if args.skyrl else "transformers"
    print(f"{args.model} on {args.backend}, {way}, against {peer}, best of {args.repeats}\n")
    print("| Workload | Peer | Tinsmith | Speed-up | Peer's memory | Tinsmith's memory |\n|---|--:|--:|--:|--:|--:|")
    ours = "benchmarks.direct:Direct" if args.direct else "benchmarks.served:Served"
    for name in names:
        print(compare(name, ours, Setup(args.model, args.device, args.backend, args.skyrl), args.repeats), flush=True)


if __name__ == "__main__":
    main()
