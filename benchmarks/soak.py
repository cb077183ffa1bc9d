"""A long RL run through the official SDK, with the server's memory, open files and disk shown at
intervals.

Run it with `python -m benchmarks.soak`. Every column should level off.
"""

import argparse
import asyncio
import contextlib
import os
import random
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tinker

from benchmarks.models import Setup
from benchmarks.sides.server import Server, running

_PROMPTS = 2
_GROUP = 4
_PROMPT_TOKENS = 16
_REPLY_TOKENS = 8
_VOCABULARY = 256
_STEPS_PER_SAVE = 50


async def step(trainer: tinker.TrainingClient, rng: random.Random) -> None:
    """Publishes, samples groups, and rewards even tokens."""
    sampler = await trainer.save_weights_and_get_sampling_client()
    prompts = [rng.choices(range(_VOCABULARY), k=_PROMPT_TOKENS) for _ in range(_PROMPTS)]
    params = tinker.SamplingParams(max_tokens=_REPLY_TOKENS, stop=[])
    groups = await asyncio.gather(
        *(sampler.sample(tinker.ModelInput.from_ints(each), _GROUP, params) for each in prompts)
    )
    data = []
    unscored = [0.0] * (_PROMPT_TOKENS - 1)
    for prompt, group in zip(prompts, groups, strict=True):
        rewards = np.array([np.mean(np.array(each.tokens) % 2 == 0) for each in group.sequences])
        for sequence, advantage in zip(
            group.sequences, (rewards - rewards.mean()).tolist(), strict=True
        ):
            tokens = [*prompt, *sequence.tokens]
            inputs = {
                "target_tokens": tokens[1:],
                "logprobs": [*unscored, *sequence.logprobs],
                "advantages": unscored + [advantage] * _REPLY_TOKENS,
            }
            data.append(
                tinker.Datum(
                    model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs
                )
            )
    await asyncio.gather(
        trainer.forward_backward(data, "importance_sampling"),
        trainer.optim_step(tinker.AdamParams()),
    )


def _megabytes(files: Iterable[Path]) -> str:
    size = 0
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # the server may be deleting it
            size += file.stat().st_size if file.is_file() else 0
    return f"{size / 1e6:.2f} MB"


def _database_size(file: Path) -> str:
    """With the pages that are still in its log, which SQLite moves to the file at about 4 MB."""
    with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as database:
        (size,) = database.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()
    return f"{size / 1e3:.0f} kB"


async def soak(server: Server, steps: int, every: int) -> None:
    service = tinker.ServiceClient(base_url=server.url, api_key=server.keys[0])
    rng = random.Random(0)
    trainer = await service.create_lora_training_client(server.model, rank=8)
    print(
        "| Step | Each step | Memory | Open files | Database | Its log | Data folder |\n"
        "|---|---|---|---|---|---|---|"
    )
    start = time.perf_counter()
    for number in range(1, steps + 1):
        await step(trainer, rng)
        if number % _STEPS_PER_SAVE == 0:
            await trainer.save_state("latest", overwrite=True)
        if number % every == 0:
            pace = (time.perf_counter() - start) / every
            start = time.perf_counter()
            process = server.process
            disk = [server.data.glob(each) for each in ("*.db-wal", "**/*")]
            usage = [f"{process.memory_info().rss / 1e6:.0f} MB", str(process.num_fds())]
            usage += [_database_size(server.data / "tinsmith.db"), *map(_megabytes, disk)]
            print(f"| {number} | {pace * 1000:.0f} ms | {' | '.join(usage)} |", flush=True)
    await service.close("success")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--model", default="random-tiny", help="a Hub name, a folder, or random-tiny and the like"
    )
    parser.add_argument("--device", default="auto", help="as for `tinsmith serve`")
    parser.add_argument(
        "--steps", type=int, default=2000, help=f"with a save over the last every {_STEPS_PER_SAVE}"
    )
    parser.add_argument("--every", type=int, default=200, help="steps between two rows")
    arguments = parser.parse_args()
    with running(Setup(arguments.model, arguments.device), users=1) as server:
        os.environ.update(TINKER_BASE_URL=server.url, TINKER_TELEMETRY="0")
        asyncio.run(soak(server, arguments.steps, arguments.every))


if __name__ == "__main__":
    main()
