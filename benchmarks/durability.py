"""What the journal costs on the `group` workload, and how long the longest replay takes.

The cost is the time from start to end of every append and every snapshot, as a share of the run.
Snapshots are written beside training, so that is an upper bound. Unlike a comparison of two runs,
it does not drown in a machine's noise.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np
import tinker

from benchmarks.models import DEFAULT_MODEL
from benchmarks.sides.sdk import datum
from benchmarks.workloads import LEARNING_RATE, RANK, STANDARD, Train

_TIMED_SERVER = """
import sys, time
from tinsmith.cli import main
from tinsmith.engine.journal.model_journal import ModelJournal

def timed(name, log):
    method = getattr(ModelJournal, name)
    async def wrapper(*arguments):
        begun = time.monotonic()
        result = await method(*arguments)
        print(name, time.monotonic() - begun, file=log, flush=True)
        return result
    setattr(ModelJournal, name, wrapper)

log = open(sys.argv.pop(1), "a")
timed("_write", log), timed("_write_snapshot", log)
main()
"""


@contextlib.contextmanager
def _server(model: str, folder: Path) -> Iterator[str]:
    """It is killed at the end."""
    flags = ["serve", "--base-model", model, "--port", "0", "--data-dir", str(folder / "data")]
    command = [sys.executable, "-c", _TIMED_SERVER, str(folder / "times"), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(
                line.split("=")[1].strip() for line in process.stdout if "TINKER_BASE_URL=" in line
            )
        finally:
            process.kill()


def _step(trainer: tinker.TrainingClient, rng: np.random.Generator) -> None:
    work = STANDARD["group"](lambda count: rng.integers(1, 256, count).tolist())
    assert isinstance(work, Train)
    data = list(map(datum, work.examples))
    for future in [
        trainer.forward_backward(data, "cross_entropy"),
        trainer.optim_step(tinker.AdamParams(learning_rate=LEARNING_RATE)),
    ]:
        future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--snapshots", type=int, default=3, help="how many intervals to run for")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    os.environ.update(TINKER_API_KEY="tml-benchmark", TINKER_TELEMETRY="0")

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)

        def times() -> list[list[str]]:
            return [line.split() for line in (folder / "times").read_text().splitlines()]

        with _server(options.model, folder) as url:
            service = tinker.ServiceClient(base_url=url)
            trainer = service.create_lora_training_client(
                options.model, rank=RANK, train_unembed=False
            ).result()
            begun = time.monotonic()
            steps = 0
            while sum(name == "_write_snapshot" for name, _ in times()) < options.snapshots:
                _step(trainer, rng)
                steps += 1
            elapsed = time.monotonic() - begun
            spent = sum(float(seconds) for _, seconds in times())
            print(
                f"{steps} steps in {elapsed:.0f} s, {spent:.2f} s in the journal: "
                f"{spent / elapsed:.1%}"
            )
            # And on, until just before the next snapshot.
            for _ in range(steps // options.snapshots - 2):
                _step(trainer, rng)
        waiting = sum(
            log.read_bytes().count(b'"forward_backward"')
            for log in folder.glob("data/journal/*/*/log")
        )

        with _server(options.model, folder) as url:
            begun = time.monotonic()
            headers = {"X-API-Key": "tml-benchmark"}
            asked = httpx.post(
                f"{url}/api/v1/get_info",
                json={"model_id": trainer.model_id},
                headers=headers,
                timeout=None,
            )
            asked.raise_for_status()
            print(f"Replaying {waiting} steps took {time.monotonic() - begun:.0f} s")


if __name__ == "__main__":
    main()
