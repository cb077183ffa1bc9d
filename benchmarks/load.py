"""Many users sample and train at once, while another process times health checks and heartbeats.

Run it with `python -m benchmarks.load`. Each user has a key and a client of the official SDK.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

import httpx
import numpy as np
import tinker
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.models import Setup
from benchmarks.sides.server import running

TARGET_SECONDS = 0.25
_PROBE_SECONDS = 0.05
_PROMPT_TOKENS = 32
_VOCABULARY = 256


@dataclass(frozen=True)
class Load:
    in_flight: int = (
        2000  # requests of one sample each. When one is answered, another takes its place.
    )
    rounds: int = 3
    max_tokens: int = 64


@dataclass(frozen=True)
class Outcome:
    answered: int
    training_steps: list[int]  # of each user
    statuses: Counter[int]  # of every response, by the server's own count
    most_queued: int  # samples that the server held at one time

    @property
    def faults(self) -> int:
        """The server answers a fault of its own with 424, so that counts too."""
        return sum(
            count for status, count in self.statuses.items() if status >= 500 or status == 424
        )


async def apply(
    url: str, model: str, keys: list[str], load: Load, begin: Callable[[], object] = lambda: 0
) -> Outcome:
    """Calls `begin` when every user has a model, just before the load starts."""
    services = [tinker.ServiceClient(base_url=url, api_key=key) for key in keys]
    trainers = [await service.create_lora_training_client(model, rank=8) for service in services]
    samplers = [await trainer.save_weights_and_get_sampling_client() for trainer in trainers]
    params = tinker.SamplingParams(max_tokens=load.max_tokens, stop=[])
    rng = random.Random(0)

    def tokens() -> list[int]:
        return rng.choices(range(_VOCABULARY), k=_PROMPT_TOKENS)

    async def sample(sampler: tinker.SamplingClient) -> int:
        replies = [
            await sampler.sample(tinker.ModelInput.from_ints(tokens()), 1, params)
            for _ in range(load.rounds)
        ]
        return sum(len(reply.sequences[0].tokens) == load.max_tokens for reply in replies)

    async def train(trainer: tinker.TrainingClient) -> int:
        steps = 0
        while not (steps and sampling.done()):
            inputs = {"target_tokens": tokens(), "weights": [1.0] * _PROMPT_TOKENS}
            data = [
                tinker.Datum(
                    model_input=tinker.ModelInput.from_ints(tokens()), loss_fn_inputs=inputs
                )
                for _ in range(8)
            ]
            await asyncio.gather(
                trainer.forward_backward(data, "cross_entropy"),
                trainer.optim_step(tinker.AdamParams()),
            )
            steps += 1
        return steps

    async def watch_queue() -> int:
        most = 0
        while not sampling.done():
            most = max(most, (await _metric(http, "tinsmith_queued", "kind"))["sampling"])
            await asyncio.wait([sampling], timeout=1)
        return most

    async with httpx.AsyncClient(
        base_url=url, headers={"X-API-Key": keys[0]}, timeout=None
    ) as http:
        begin()
        sampling = asyncio.gather(
            *(sample(samplers[index % len(keys)]) for index in range(load.in_flight))
        )
        answered, most_queued, *steps = await asyncio.gather(
            sampling, watch_queue(), *map(train, trainers)
        )
        for service in services:
            await service.close("success")
        statuses = await _metric(http, "tinsmith_requests_total", "status")
    return Outcome(
        sum(answered),
        steps,
        Counter({int(key): count for key, count in statuses.items()}),
        most_queued,
    )


async def _metric(http: httpx.AsyncClient, name: str, label: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families(
        (await http.get("/metrics")).raise_for_status().text
    ):
        for sample in family.samples:
            if sample.name == name:
                totals[sample.labels[label]] += int(sample.value)
    return totals


def _probe(url: str, key: str, pipe: Connection) -> None:
    """Times requests on a fixed schedule, so that a stall counts once for each that it delays."""

    async def run() -> dict[str, list[float]]:
        seconds: dict[str, list[float]] = {"healthz": [], "session_heartbeat": []}

        async def timed(route: str, body: object) -> None:
            start = time.perf_counter()
            (await http.request("POST" if body else "GET", route, json=body)).raise_for_status()
            seconds[route].append(time.perf_counter() - start)

        async with httpx.AsyncClient(
            base_url=f"{url}/api/v1", headers={"X-API-Key": key}, timeout=None
        ) as http:
            beat = {"session_id": (await http.post("create_session", json={})).json()["session_id"]}
            pipe.send("ready")
            await asyncio.to_thread(pipe.recv)
            async with asyncio.TaskGroup() as probes:
                while not pipe.poll():
                    probes.create_task(timed("healthz", None))
                    probes.create_task(timed("session_heartbeat", beat))
                    await asyncio.sleep(_PROBE_SECONDS)
        return seconds

    pipe.send(asyncio.run(run()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--model", default="random-tiny", help="a Hub name, a folder, or random-tiny and the like"
    )
    parser.add_argument("--device", default="auto", help="as for `tinsmith serve`")
    parser.add_argument(
        "--users", type=int, default=16, help="each trains one model, and samples from it"
    )
    parser.add_argument(
        "--in-flight", type=int, default=Load.in_flight, help="sampling requests, over all users"
    )
    parser.add_argument("--rounds", type=int, default=Load.rounds, help="times that each is sent")
    parser.add_argument("--max-tokens", type=int, default=Load.max_tokens, help="of each sample")
    arguments = parser.parse_args()
    load = Load(arguments.in_flight, arguments.rounds, arguments.max_tokens)

    with running(Setup(arguments.model, arguments.device), arguments.users) as server:
        os.environ.update(TINKER_BASE_URL=server.url, TINKER_TELEMETRY="0")
        pipe, far_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(
            target=_probe, args=(server.url, server.keys[0], far_end), daemon=True
        ).start()
        far_end.close()
        pipe.recv()
        start = time.perf_counter()
        outcome = asyncio.run(
            apply(server.url, server.model, server.keys, load, lambda: pipe.send("start"))
        )
        elapsed = time.perf_counter() - start
        pipe.send("stop")
        latencies = pipe.recv()
        memory = server.process.memory_info().rss

    steps = outcome.training_steps
    sent = load.in_flight * load.rounds
    print(f"{outcome.answered} of {sent} samples answered in {elapsed:.0f} s")
    print(f"The most that the server held at once: {outcome.most_queued}")
    print(f"Training steps for each of {len(steps)} users: {min(steps)} to {max(steps)}")
    print(
        f"5xx responses and faults: {outcome.faults}. All statuses: "
        f"{dict(sorted(outcome.statuses.items()))}"
    )
    print(
        f"The server's memory at the end: {memory / 1e6:.0f} MB\n\n"
        "| Route | Probes | Median | 99th | Longest |"
    )
    print("|---|---|---|---|---|")
    for route, seconds in latencies.items():
        figures = " | ".join(
            f"{each * 1000:.0f} ms" for each in np.percentile(seconds, [50, 99, 100])
        )
        print(f"| {route} | {len(seconds)} | {figures} |")
    slow = any(np.percentile(seconds, 99) > TARGET_SECONDS for seconds in latencies.values())
    if outcome.faults or outcome.answered != sent or slow:
        sys.exit(
            "The target is missed: every sample answered, no fault, "
            f"and {TARGET_SECONDS} s at the 99th percentile"
        )


if __name__ == "__main__":
    main()
