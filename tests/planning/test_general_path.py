"""The plans for a model that has no prefix tree and keeps its own cache."""

import numpy as np
import pytest

from tinsmith.planning.cohorts import CohortScheduler
from tinsmith.planning.padding import plan_batches
from tinsmith.planning.scheduler import Lane


@pytest.mark.parametrize("seed", range(10))
def test_batches_hold_every_sequence_once_at_the_start_of_a_row_and_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(1, 50, rng.integers(1, 90)) for _ in range(30)]
    batches = list(plan_batches(sequences, budget=70))
    assert sorted(member for batch in batches for member in batch.members) == list(range(30))
    for batch in batches:
        assert batch.tokens.size <= 70 or len(batch.members) == 1
        assert 3 * np.count_nonzero(batch.tokens) >= 2 * batch.tokens.size
        for row, member, path in zip(batch.tokens, batch.members, batch.paths, strict=True):
            assert row[: len(path)].tolist() == batch.tokens.ravel()[path].tolist() == sequences[member].tolist()


def step(scheduler, rng):
    """Runs a plan on a cache that holds the tokens themselves."""
    chunks = scheduler.plan()
    cohort = scheduler.cohort_of(chunks[0].lane)
    cache = cohort.state or [[] for _ in chunks]
    cache = [cache[row] for row in cohort.rows_to_take(chunks) or range(len(cache))]
    cohort.record([[*row, *chunk.tokens] for row, chunk in zip(cache, chunks, strict=True)], chunks)
    for row, chunk in zip(cohort.state, chunks, strict=True):
        assert chunk.start == len(row) - len(chunk.tokens)
        for lane in chunk.drawing:
            assert row == lane.tokens().tolist()
            lane.generated.append(int(rng.integers(40)))
            if len(lane.generated) == lane.max_tokens or lane.generated[-1] == lane.owner:
                scheduler.remove(lane, reusable=True)


@pytest.mark.parametrize("seed", range(10))
def test_each_lane_draws_from_exactly_its_own_tokens_and_the_caches_stay_within_capacity(seed):
    rng, scheduler, requests = np.random.default_rng(seed), CohortScheduler(150, 12, 16), []
    while scheduler or len(requests) < 8:
        if len(requests) < 8 and (not scheduler or rng.random() < 0.1):
            prompt = rng.integers(40, size=rng.integers(1, 50))
            requests.append([Lane(0, 0, prompt, 60) for _ in range(rng.integers(1, 15))])
            scheduler.add(requests[-1])
        if rng.random() < 0.02:
            scheduler.move(requests[-1], 1)
        step(scheduler, rng)
        cohorts = set(scheduler._cohorts.values())
        assert sum(len(cohort.lanes) * cohort.computed for cohort in cohorts) <= 150
    assert all(lane.generated[-1] == 0 or len(lane.generated) == 60 for lanes in requests for lane in lanes)
    assert scheduler.preemptions


def test_a_short_request_overtakes_a_long_one_which_still_ends_under_a_stream_of_them():
    rng, scheduler, long = np.random.default_rng(0), CohortScheduler(500, 1, 16), Lane(None, 0, np.arange(4), 300)
    scheduler.add([long])
    while len(long.generated) < 70:
        step(scheduler, rng)
    served = 0
    while len(long.generated) < 300:
        scheduler.add([short := Lane(None, 0, np.arange(4), 4)])
        while len(short.generated) < 4:
            step(scheduler, rng)
        served += 1
        assert served < 1000
    assert served > 1


@pytest.mark.parametrize("samples", [1, 32])
def test_a_user_with_one_request_gets_every_other_step(samples):
    rng, scheduler = np.random.default_rng(0), CohortScheduler(10_000, 64, 16)
    for _ in range(100):
        scheduler.add([Lane(None, 0, np.arange(4), 8, "many") for _ in range(samples)])
    scheduler.add([single := Lane(None, 0, np.arange(4), 20, "one")])
    for _ in range(40):
        step(scheduler, rng)
    assert len(single.generated) == 20
