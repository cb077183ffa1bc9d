"""Times how long a long run takes to open in the dashboard: python -m benchmarks.dashboard RUN_DIR
[--steps N].
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

_REPEATS = 5
_EVAL_INTERVAL = 100
_PAINTED = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def lengthen(source: Path, folder: Path, steps: int) -> None:
    """The source's logs, stretched and with noise, and its first trajectory file for every step."""
    (folder / "trajectories").mkdir(parents=True)
    for name in ("run.json", "config.toml"):
        shutil.copy(source / name, folder)
    stretch(source / "metrics.jsonl", folder, range(1, steps + 1))
    if (source / "eval.jsonl").exists():
        stretch(source / "eval.jsonl", folder, range(0, steps + 1, _EVAL_INTERVAL))
    first = Path(
        shutil.copy(source / "trajectories" / "step-000001.jsonl", folder / "trajectories")
    )
    for step in range(2, steps + 1):
        first.with_name(f"step-{step:06}.jsonl").hardlink_to(first)


def stretch(log: Path, folder: Path, steps: range) -> None:
    rows = [json.loads(line) for line in log.read_bytes().splitlines()]
    noise = random.Random(0)
    with (folder / log.name).open("w") as file:
        for index, step in enumerate(steps):
            row = rows[index * len(rows) // len(steps)]
            noisy = {name: value * noise.uniform(0.8, 1.2) for name, value in row.items()}
            print(json.dumps(noisy | {"step": step}), file=file)


def seconds_to_open(browser: Browser, folder: Path, view: str, drawn: str) -> float:
    """With a new server and a new tab, so that neither has anything cached."""
    command = [sys.executable, "-m", "tinsmith", "dashboard", "--port", "0", str(folder)]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        browser.new_context() as context,
    ):
        try:
            url = server.stdout.readline().split()[-1]
            page = context.new_page()
            begun = time.perf_counter()
            page.goto(f"{url}/#{view}")
            page.evaluate(
                "css => new Promise(done => setInterval(() => document.querySelector(css) && "
                "done(), 5))",
                drawn,
            )
            page.evaluate(_PAINTED)
            return time.perf_counter() - begun
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path, help="an RL run to stretch")
    parser.add_argument("--steps", type=int, default=10_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        lengthen(given.run_dir, folder := Path(scratch, "long"), given.steps)
        print(
            f"{given.steps:,} steps, {(folder / 'metrics.jsonl').stat().st_size / 1e6:.1f} MB of "
            "metrics"
        )
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        for view, drawn in {
            "runs": ".chart:nth-child(7) canvas",
            "trajectories": ".attempt",
        }.items():
            times = [seconds_to_open(browser, folder, view, drawn) for _ in range(_REPEATS)]
            print(
                f"{view}: median {statistics.median(times):.2f} s, "
                f"from {min(times):.2f} to {max(times):.2f}"
            )


if __name__ == "__main__":
    main()
