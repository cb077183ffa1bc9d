"""The scheduler for a model that keeps its own cache."""

import numpy as np
import pytest

from tinsmith.inference.sequence import Sequence
from tinsmith.inference.static_batch import StaticBatchScheduler


def step(scheduler, rng):
    """Runs a plan on caches that hold the tokens themselves, and uses those caches up."""
    chunks = scheduler.plan()
    rows = []
    assert len({(chunk.sequence.version, len(chunk.tokens)) for chunk in chunks}) == 1
    for cache, taken in scheduler.source_caches(chunks):
        rows += [cache.state[row] for row in taken]
        cache.state.clear()
    state = [
        [*row, *chunk.tokens] for row, chunk in zip(rows or [[]] * len(chunks), chunks, strict=True)
    ]
    scheduler.record(state, chunks)
    for row, chunk in zip(state, chunks, strict=True):
        assert chunk.start == len(row) - len(chunk.tokens)
        for sequence in chunk.sampling:
            assert (row, chunk.sequence.version) == (sequence.tokens().tolist(), sequence.version)
            sequence.generated.append(int(rng.integers(40)))
            if (
                len(sequence.generated) == sequence.max_tokens
                or sequence.generated[-1] == sequence.output
            ):
                scheduler.remove(sequence, reusable=True)
    return chunks


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_each_sequence_samples_from_exactly_its_own_tokens_and_the_caches_stay_within_capacity(
    seed, joins
):
    rng = np.random.default_rng(seed)
    requests = []
    capacity = 150 * (1 + seed % 3)
    scheduler = StaticBatchScheduler(capacity, 12, 16, fixed_state_tokens=9, can_join_caches=joins)
    prompts = [rng.integers(40, size=rng.integers(1, 50)) for _ in range(4)]
    while scheduler or len(requests) < 20:
        while len(requests) < 20 and (not scheduler or rng.random() < 0.3):
            prompt = prompts[rng.integers(4)]
            user = "ab"[rng.integers(2)]
            requests.append(
                [Sequence(0, 0, prompt, 60, user) for _ in range(rng.choice([1, 1, 2, 14]))]
            )
            scheduler.add(requests[-1])
        if rng.random() < 0.05:
            scheduler.move(requests[rng.integers(len(requests))], int(rng.integers(2)))
        if rng.random() < 0.01:
            scheduler.undo(scheduler.plan())
        step(scheduler, rng)
        cached = [batch for batch in set(scheduler._batches.values()) if batch.cache]
        assert sum(len(batch.sequences) * (batch.cache.width + 9) for batch in cached) <= capacity
    assert all(
        sequence.generated[-1] == 0 or len(sequence.generated) == 60
        for sequences in requests
        for sequence in sequences
    )
    assert scheduler.stats.preemptions


def steps_for(scheduler, sequences):
    for sequence in sequences:
        scheduler.add([sequence])
    rng = np.random.default_rng(0)
    steps = []
    while scheduler:
        steps.append(step(scheduler, rng))
    return steps


def test_requests_of_one_version_decode_together_unless_padding_would_fill_the_cache():
    sequences = [Sequence(None, 0, np.arange(length), 10) for length in [*range(1, 21), 2000]]
    steps = steps_for(StaticBatchScheduler(10**6, 64, 2000, can_join_caches=True), sequences)
    assert sorted(map(len, steps)) == [1] * (21 + 9) + [20] * 9


def test_waiting_requests_share_only_an_unscored_prompt_of_the_same_user_and_version():
    sequences = [Sequence(None, 0, np.arange(5), 1) for _ in range(8)]
    sequences[1].user = "other"
    sequences[2].version = 1
    sequences[7].score_from = 0
    steps = steps_for(StaticBatchScheduler(1000, 64, 16), sequences)
    assert sorted(len(chunk.sampling) for (chunk,) in steps) == [1, 1, 1, 5]


def test_a_short_request_overtakes_a_long_one_which_still_ends_under_a_stream_of_them():
    rng = np.random.default_rng(0)
    scheduler = StaticBatchScheduler(500, 1, 16)
    long = Sequence(None, 0, np.arange(4), 300)
    scheduler.add([long])
    while len(long.generated) < 70:
        step(scheduler, rng)
    served = 0
    while len(long.generated) < 300:
        short = Sequence(None, 0, np.arange(4), 4)
        scheduler.add([short])
        while len(short.generated) < 4:
            step(scheduler, rng)
        served += 1
        assert served < 1000
    assert served > 1


@pytest.mark.parametrize("samples", [1, 32])
@pytest.mark.parametrize("joins", [False, True])
def test_a_user_with_one_request_gets_every_other_step(samples, joins):
    rng = np.random.default_rng(0)
    scheduler = StaticBatchScheduler(10_000, 64, 16, can_join_caches=joins)
    for index in range(100):
        scheduler.add([Sequence(None, 0, np.arange(4) + index, 8, "many") for _ in range(samples)])
    single = Sequence(None, 0, np.arange(4), 20, "one")
    scheduler.add([single])
    for _ in range(40):
        step(scheduler, rng)
    assert len(single.generated) == 20
