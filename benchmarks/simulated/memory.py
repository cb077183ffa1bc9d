"""The memory of whole training steps, counted on the simulated device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.simulated import counts
from benchmarks.simulated.engine import SimulatedEngine
from benchmarks.workloads import Example, LongGrpo
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.core.sampling import PromptScoring, SampleRequest, SamplerStats, SamplingParams
from tinsmith.inference.sampler import Chunks, SamplerOutput

_STEPS_PER_REPLAY = 256


class TrainingPass(NamedTuple):
    """The counts of one `forward_backward` and its optimizer step. Sizes are in bytes."""

    peak: int  # Of the whole device.
    # What the pass needs beside the weights, the KV cache and the train state's four buffers.
    activations: int
    offloaded: int  # What the pass copied to the host.
    computed_tokens: int
    recomputed_layers: float  # As a fraction.


class GrpoStep(NamedTuple):
    """The counts of one step of GRPO."""

    peak: int  # The KV cache grows into free memory, so this is more than the step could do with.
    sampling: SamplerStats
    training: TrainingPass


def training_pass(engine: SimulatedEngine, examples: list[Example]) -> TrainingPass:
    """Trains on the examples. Raises `UserError` if one of them does not fit."""
    device = engine.device
    result, device_counts = engine.train(examples)
    # The step has freed the gradient. A pass that shrinks the cache does so before it allocates.
    lasting = device.live_bytes + engine.backend._states[""].buffer_bytes
    launches = device_counts.launches
    recomputed = launches["tree_attention.forward"] / launches["tree_attention.backward_q"] - 1
    return TrainingPass(
        peak=device.peak_bytes,
        activations=device.peak_bytes - lasting,
        offloaded=device_counts.downloaded_bytes,
        computed_tokens=result.computed_tokens,
        recomputed_layers=recomputed,
    )


def grpo_step(engine: SimulatedEngine, work: LongGrpo) -> GrpoStep:
    """Publishes the adapter, samples from it, scores with the reference, and trains."""
    engine.device.reset()
    weights = engine.backend.export("", optimizer=False).weights
    # With no values, every sampled token is 0. So a reply's first token is given, to set it apart.
    examples = work.examples()
    starts = [example.tokens[: example.reply_start + 1] for example in examples]
    lengths = [[length - 1] for _, length in work.replies()]
    with _skipping_replays(engine):
        sampling = counts.rollout(engine, LongGrpo(starts, lengths, work.max_tokens - 1), weights)
    _score_with_base_model(engine, examples)
    sampling_peak = engine.device.peak_bytes
    training = training_pass(engine, examples)
    return GrpoStep(max(sampling_peak, training.peak), sampling, training)


@contextlib.contextmanager
def _skipping_replays(engine: SimulatedEngine) -> Iterator[None]:
    """Saves simulating most steps that replay the last step's graph, and so allocate nothing.

    The scheduler and the KV cache still see every step.
    """
    sampler = engine.sampler
    launch = sampler._launch
    replayed_rows = 0

    def launch_or_skip(chunks: Chunks[Adapter]) -> Callable[[], SamplerOutput]:
        nonlocal replayed_rows
        is_repeat = len(chunks) == replayed_rows and all(chunk.decodes for chunk in chunks)
        if is_repeat and sampler.stats.steps % _STEPS_PER_REPLAY:
            sampler.scheduler.commit(chunks)
            return lambda: SamplerOutput([0] * len(chunks), [0.0] * len(chunks))
        replays = engine.device.counts.graph_replays
        read_output = launch(chunks)
        replayed_rows = len(chunks) if engine.device.counts.graph_replays > replays else 0
        return read_output

    with mock.patch.object(sampler, "_launch", launch_or_skip):
        yield


def _score_with_base_model(engine: SimulatedEngine, examples: list[Example]) -> None:
    """Gets the examples' log-probabilities from the sampler, as a run with a KL term does."""
    for request_id, example in enumerate(examples):
        scoring = PromptScoring(logprobs=True)
        request = SampleRequest(np.array(example.tokens), SamplingParams(1), scoring=scoring)
        engine.sampler.add(request_id, None, request)
    num_scored = 0
    while num_scored < len(examples):
        num_scored += len(engine.step())
