"""The memory of whole training steps, counted on the simulated device."""

import bisect
import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.simulated import counts
from benchmarks.simulated.engine import SimulatedEngine
from benchmarks.workloads import Example, LongGrpo
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.sampling import PromptScoring, SampleRequest, SamplerStats, SamplingParams

_LENGTH_STEP = 256
_LENGTH_PRECISION = 0.005


class TrainingPass(NamedTuple):
    """The counts of one `forward_backward` and its optimizer step. Sizes are in bytes."""

    peak: int  # Of the whole device.
    activations: int  # The most that a micro-batch allocated, which `DeviceMemory` estimates.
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
    pool = engine.model.memory_pool
    using_loan = pool.using_loan
    activations = []

    @contextlib.contextmanager
    def measuring_loan(pause: Pause | None) -> Iterator[None]:
        earlier_peak = device.peak_bytes
        start_bytes = device.peak_bytes = device.live_bytes
        try:
            with using_loan(pause):
                yield
            activations.append(device.peak_bytes - start_bytes)
        finally:
            device.peak_bytes = max(device.peak_bytes, earlier_peak)

    with mock.patch.object(pool, "using_loan", measuring_loan):
        result, device_counts = engine.train(examples)
    launches = device_counts.launches
    recomputed = launches["tree_attention.forward"] / launches["tree_attention.backward_q"] - 1
    return TrainingPass(
        peak=device.peak_bytes,
        activations=max(activations),
        offloaded=device_counts.downloaded_bytes,
        computed_tokens=result.computed_tokens,
        recomputed_layers=recomputed,
    )


def longest_sequence(engine: SimulatedEngine) -> TrainingPass:
    """Returns the pass over the longest sequence that trains, to within about 1%.

    That is at most the model's context. Raises `UserError` if not even a short one fits.
    """
    memory = engine.backend._memory
    smallest = memory.choices(engine.backend._settings.gradient_checkpointing)[-1]
    lengths = range(0, engine.model.info.context_length + 1, _LENGTH_STEP)

    def longest_within(max_bytes: float) -> int:
        count = bisect.bisect(lengths, max_bytes, key=lambda n: memory.needed(n, smallest))
        return lengths[max(count - 1, 1)]

    engine.train([Example([0, 0])])  # The first step allocates the optimizer's moments.

    def train(length: int) -> TrainingPass:
        engine.sampler.limit_slots(0)
        with mock.patch.object(DeviceMemory, "choices", return_value=[smallest]):
            return training_pass(engine, [Example([0] * (length + 1))])

    # The estimate only proposes lengths. Each pass shows what memory is left for a longer one.
    best = train(longest_within(memory.spare(engine.backend._reserved_bytes())))
    too_long = math.inf
    while True:
        unused = engine.device.total_bytes - best.peak
        length = longest_within(memory.needed(best.computed_tokens, smallest) + unused)
        length = int(min(length, (best.computed_tokens + too_long) / 2))
        if length <= (1 + _LENGTH_PRECISION) * best.computed_tokens:
            return best
        try:
            best = train(length)
        except UserError:
            too_long = length


def grpo_step(engine: SimulatedEngine, work: LongGrpo) -> GrpoStep:
    """Publishes the adapter, samples from it, scores with the reference, and trains."""
    engine.device.reset()
    weights = engine.backend.export("", optimizer=False).weights
    sampling = counts.rollout(engine, work, weights)
    examples = work.examples()
    _score_with_base_model(engine, examples)
    sampling_peak = engine.device.peak_bytes
    training = training_pass(engine, examples)
    return GrpoStep(max(sampling_peak, training.peak), sampling, training)


def _score_with_base_model(engine: SimulatedEngine, examples: list[Example]) -> None:
    """Gets the examples' log-probabilities from the sampler, as a run with a KL term does."""
    for request_id, example in enumerate(examples):
        scoring = PromptScoring(logprobs=True)
        request = SampleRequest(np.array(example.tokens), SamplingParams(1), scoring=scoring)
        engine.sampler.add(request_id, None, request)
    num_scored = 0
    while num_scored < len(examples):
        num_scored += len(engine.step())
