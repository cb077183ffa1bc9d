"""Draws a metric of some runs against their steps."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curves", description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("run_dirs", nargs="+", type=Path)
    parser.add_argument("--metric", default="reward/mean")
    args = parser.parse_args()
    figure = Figure((6.4, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel=args.metric)
    for folder in args.run_dirs:
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
        axes.plot(
            [row["step"] for row in rows],
            [row[args.metric] for row in rows],
            marker=".",
            label=folder.name,
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(args.picture)


if __name__ == "__main__":
    main()
