"""Times episodes with slow set-up and grading: a bound on each stage, against one bound on whole
episodes.
"""

import argparse
import asyncio
import time
from dataclasses import dataclass

import numpy as np

from tinsmith.core.options import ModelOptions
from tinsmith.core.rows import Row
from tinsmith.core.service import Service
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.local_service import LocalService
from tinsmith.launch.engines import open_engine
from tinsmith.rollout.groups import RolloutRunner
from tinsmith.rollout.recorder import Recorder
from tinsmith.rollout.settings import RolloutSettings
from tinsmith.rollout.trajectory import Trajectory

_TURNS = 2
_TOKENS = 16
_SPREAD = 0.5  # each wait is its mean times a number from 1 - this to 1 + this


@dataclass(frozen=True)
class Workload:
    episodes: int
    wait: float  # mean seconds of a set-up, and of a grading
    seed: int

    async def run(
        self, service: Service, *, whole_episodes: int, each_stage: int
    ) -> tuple[float, int]:
        """Seconds, and the tokens that were sampled."""
        rng = np.random.default_rng(self.seed)
        slots = asyncio.Semaphore(whole_episodes)
        waits = self.wait * rng.uniform(1 - _SPREAD, 1 + _SPREAD, (self.episodes, 2))
        asked = (f"Tell a long story about the number {rng.integers(10**6)}." for _ in waits)
        rows = [
            Row([{"role": "user", "content": text}], {"waits": own})
            for text, own in zip(asked, waits, strict=True)
        ]
        # A new version of the same weights, so that no side finds another's prefixes in the KV
        # cache.
        source = await (
            await service.create_training_client(ModelSpec(rank=1, train_unembed=False))
        ).publish(in_flight=False)
        settings = RolloutSettings(
            n_samples_per_prompt=1, max_tokens=_TOKENS, concurrency=each_stage
        )
        rollouts = RolloutRunner(
            settings, _episode, service.tokenizer, service.info.context_length, source
        )

        async def sampled(number: int) -> int:
            async with slots:
                (trajectory,) = (
                    await rollouts.group(rows[number], source, [self.seed, number])
                ).trajectories
                return len(trajectory)

        begun = time.perf_counter()
        tokens = sum(await asyncio.gather(*map(sampled, range(self.episodes))))
        return time.perf_counter() - begun, tokens


async def _episode(row: Row, policy: Recorder) -> Trajectory:
    setup, grading = row.extras["waits"]
    await asyncio.sleep(setup)
    messages = list(row.prompt)
    for _ in range(_TURNS):
        messages += [(await policy(messages)).message, {"role": "user", "content": "Go on."}]
    await policy.attempt.enter_grading()
    await asyncio.sleep(grading)
    return Trajectory(policy.turns)


async def compare(service: Service, episodes: int, bound: int, wait: float, repeats: int) -> str:
    sides = [(bound, bound), (episodes, bound), (episodes, episodes)]
    times = []
    for seed in range(repeats):
        work = Workload(episodes, wait, seed)
        seconds, tokens = zip(
            *[await work.run(service, whole_episodes=a, each_stage=b) for a, b in sides],
            strict=True,
        )
        if max(tokens) > 1.05 * min(tokens):
            raise RuntimeError(f"the sides did different work: {tokens} tokens")
        times.append(seconds)
    batched, staged, unbounded = np.min(times, axis=0)
    return (
        f"| {wait:g} s | {batched:.1f} s | {staged:.1f} s | {batched / staged:.2f}x | "
        f"{unbounded:.1f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dispatch", description=__doc__)
    parser.add_argument(
        "waits", nargs="*", type=float, default=[0, 1, 3], help="seconds of set-up, and of grading"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=48)
    parser.add_argument("--bound", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()

    async def table(service: Service) -> None:
        await Workload(8, 0, args.repeats).run(service, whole_episodes=8, each_stage=8)  # warm-up
        print(
            "| Set-up, and grading | Async batching | Stages | Speed-up | No bounds |\n"
            "|--:|--:|--:|--:|--:|"
        )
        for wait in args.waits:
            print(await compare(service, args.episodes, args.bound, wait, args.repeats), flush=True)

    with open_engine(ModelOptions(args.model)) as (engine, _):
        asyncio.run(table(LocalService(engine)))


if __name__ == "__main__":
    main()
