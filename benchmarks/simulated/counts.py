"""What the GPU path does at real sizes, counted on the simulated device."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.simulated.device import Counts
from benchmarks.simulated.engine import SimulatedEngine
from benchmarks.workloads import Example, LongGrpo
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.core.sampling import SamplerStats
from tinsmith.core.weights import Weights
from tinsmith.inference.sampler import Chunks, SamplerOutput
from tinsmith.packing.prefix_tree import sort_by_prefix

_MATMUL_OPERATIONS = ("mm", "addmm", "addmm_", "bmm")
_MATMUL_KERNEL_PREFIXES = ("grouped_matmul.", "tree_attention.", "paged_attention.")
_TIMED_STEPS = 40
_STEPS_PER_REPLAY = 256


class DecodingStep(NamedTuple):
    """The counts of one decoding step."""

    launches: int  # Nearly all of these kernels are inside the graph.
    graph_replays: int
    waits: int
    copied_cache_bytes: int
    host_seconds: float


def decoding_step(
    engine: SimulatedEngine, sequences: int, length: int, adapters: int = 1
) -> DecodingStep:
    """Counts a step at `length` tokens, for groups of 8 sequences with a prompt of 100 each."""
    sampler = engine.sampler
    rng = np.random.default_rng(0)
    versions = [engine.weights() for _ in range(adapters)]
    groups = range(sequences // 8)
    for group in groups:
        engine.add(
            group,
            versions[group % adapters],
            rng.integers(10**4, size=100),
            8,
            length + _TIMED_STEPS,
        )
    before = sampler.stats.prompt_tokens
    while sampler.stats.prompt_tokens - before < 100 * sequences:
        sampler.step()
    _skip_ahead(engine, length - 100)
    for _ in range(3):  # The first of these steps captures the graph.
        sampler.step()
    engine.device.watch(
        [tensor for tensors in sampler.paged.cache.layers.values() for tensor in tensors]
    )
    sampler.paged.graphs.clear()  # The graph is captured again, with the cache watched.
    for _ in range(2):
        sampler.step()
    seconds = []
    for _ in range(_TIMED_STEPS):
        counts = engine.device.reset()
        started = time.perf_counter()
        sampler.step()
        seconds.append(time.perf_counter() - started - counts.simulation_seconds)
    for group in groups:
        sampler.cancel(group)
    median = statistics.median(seconds)
    return DecodingStep(
        counts.launches.total(), counts.graph_replays, counts.waits, counts.watched_bytes, median
    )


def _skip_ahead(engine: SimulatedEngine, steps: int) -> None:
    """Advances the scheduler by some steps, without running the model."""
    with engine.sampler._exclusive():
        engine.sampler._drain()
        for _ in range(steps):
            chunks = engine.sampler.scheduler.plan()
            engine.sampler.scheduler.commit(chunks)
            for chunk in chunks:
                chunk.sequence.generated.append(0)


def rollout(engine: SimulatedEngine, work: LongGrpo, weights: Weights) -> SamplerStats:
    """Samples every reply to its own length, of which the sampler knows only `max_tokens`."""
    before = SamplerStats(**vars(engine.sampler.stats))
    with mock.patch.object(engine.sampler, "_launch", _QuickLaunch(engine)):
        _sample_replies(engine, work, weights)
    return engine.sampler.stats.since(before)


class _QuickLaunch:
    """Launches a sampler's steps, but skips most of those that would replay the last one's graph.

    Those allocate nothing, and the scheduler and the KV cache still see them. Each request samples
    a token of its own, since replies of nothing but zeros would share their cache.
    """

    def __init__(self, engine: SimulatedEngine) -> None:
        self._engine = engine
        self._launch = engine.sampler._launch
        self._replayed_rows = 0

    def __call__(self, chunks: Chunks[Adapter]) -> Callable[[], SamplerOutput]:
        sampler = self._engine.sampler
        counts = self._engine.device.counts
        is_repeat = len(chunks) == self._replayed_rows and all(chunk.decodes for chunk in chunks)
        if is_repeat and sampler.stats.steps % _STEPS_PER_REPLAY:
            sampler.scheduler.commit(chunks)
        else:
            replays = counts.graph_replays
            self._launch(chunks)
            self._replayed_rows = len(chunks) if counts.graph_replays > replays else 0
        tokens = [each.output.state.request_id for chunk in chunks for each in chunk.sampling]
        return lambda: SamplerOutput(tokens, [0.0] * len(tokens))


def _sample_replies(engine: SimulatedEngine, work: LongGrpo, weights: Weights) -> None:
    sampler = engine.sampler
    replies = work.replies()
    for request_id, (prompt, _) in enumerate(replies):
        engine.add(request_id, weights, prompt, 1, work.max_tokens)
    due = defaultdict(list, {0: list(range(len(replies)))})  # The replies to check at each step.
    step = 0
    while sampler._requests:
        engine.step()
        for request_id in due.pop(step, []):
            if request_id in sampler._requests:
                _, length = replies[request_id]
                [sequence] = sampler._requests[request_id].sequences
                tokens_left = length - len(sequence.generated)
                if tokens_left > 0:
                    due[step + tokens_left].append(request_id)
                else:
                    sampler.cancel(request_id)
        step += 1


def distinct_tokens(examples: Sequence[Example]) -> int:
    """Returns the number of input tokens, counting each shared prefix once."""
    _, lengths, shared = sort_by_prefix([np.array(example.tokens[:-1]) for example in examples])
    return sum(lengths) - sum(shared)


def other_traffic(counts: Counts) -> int:
    """Returns the bytes that are read and written outside matrix products and attention."""
    return sum(
        traffic
        for name, traffic in counts.traffic.items()
        if name not in _MATMUL_OPERATIONS and not name.startswith(_MATMUL_KERNEL_PREFIXES)
    )
