"""The paged scheduler: correct keys, prefix reuse, and fairness among requests and users."""

import numpy as np
import pytest

from tests import tiny
from tests.inference.simulation import Simulation


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_finishes_on_its_own_keys_and_no_slot_leaks(seed):
    users = "abc" if seed % 2 else "a"
    rng = np.random.default_rng(seed)
    run = Simulation(rng.choice([100, 150, 1000]), rng.choice([1, 4, 64]), rng.choice([1, 7, 64]))
    sequences = []
    cancelled = set()
    for prompt in tiny.forest(rng, 10, longest=25):
        user = users[len(sequences) % len(users)]
        sequences += run.add(
            prompt[:60], rng.integers(1, 40), rng.integers(1, 5), rng.integers(2), user
        )
        for _ in range(rng.integers(6)):
            if len(run.scheduler):
                run.step()
        if rng.random() < 0.2:
            victim = sequences[rng.integers(len(sequences))]
            cancelled.add(victim)
            run.scheduler.remove(victim, reusable=True)
        if rng.random() < 0.3:
            run.lend(int(rng.integers(run.cache.capacity + 1)), steps=int(rng.integers(4)))
    run.drain()

    assert set(run.finished) | cancelled == set(sequences)
    run.cache.drop_version(0)
    run.cache.drop_version(1)
    assert run.cache.num_referenced == 0
    assert run.cache.num_free == run.cache.capacity


def test_a_group_computes_its_prompt_once_and_a_later_request_reuses_it():
    run = Simulation()
    prompt = np.arange(100)
    run.add(prompt, length=5, samples=8)
    run.drain()
    assert run.computed == 100 + 8 * 4

    (later,) = run.add(np.r_[prompt, 7, 7, 7], length=1)
    (other_weights,) = run.add(prompt, length=1, version=2)
    (other_user,) = run.add(prompt, length=1, user="b")
    run.drain()
    assert (later.cached_tokens, other_weights.cached_tokens, other_user.cached_tokens) == (
        100,
        0,
        0,
    )


@pytest.mark.parametrize(
    "limits", [{"max_sequences": 4}, {"capacity": 330}], ids=["batch is full", "cache is full"]
)
def test_a_short_request_overtakes_long_ones(limits):
    run = Simulation(**limits)
    long = [sequence for index in range(4) for sequence in run.add(np.full(10, index), length=300)]
    for _ in range(70):
        run.step()
    (short,) = run.add(np.arange(20, 60), length=5)
    run.drain()
    assert run.finished[short] <= 70 + 5
    assert min(run.finished[sequence] for sequence in long) >= 300


def test_a_short_request_passes_a_backlog():
    run = Simulation(capacity=600, prefill_tokens=50)
    for index in range(30):
        run.add(np.full(50, index), length=100)
    for _ in range(20):
        run.step()
    (short,) = run.add(np.arange(10), length=1)
    run.step()
    assert short in run.finished


def test_a_batch_too_large_for_the_cache_takes_turns_without_computing_much_twice():
    run = Simulation(capacity=1024, max_sequences=32)
    for index in range(8):
        run.add(np.full(60, index), length=64, samples=8)
    run.drain()
    assert run.computed < 1.1 * 8 * (60 + 8 * 63)


@pytest.mark.parametrize(
    "limits", [{"max_sequences": 1}, {"capacity": 110}], ids=["batch is full", "cache is full"]
)
def test_a_stream_of_short_requests_does_not_starve_a_long_one(limits):
    run = Simulation(**limits)
    run.add(np.arange(10, 15), length=4)
    (long,) = run.add(np.arange(60), length=50)
    while long not in run.finished and run.steps < 2000:
        if len(run.scheduler) < 6:
            run.add(np.full(20, run.steps + 1), length=4)
        run.step()
    assert long in run.finished


def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode():
    run = Simulation(prefill_tokens=16)
    (decoding,) = run.add(np.arange(4), length=10)
    run.step()
    (prefilling,) = run.add(np.arange(100, 260), length=1)
    run.drain()
    assert (run.finished[decoding], run.finished[prefilling]) == (10, 11)


@pytest.mark.parametrize(
    ("limits", "prompt", "length", "wait"),
    [
        ({"max_sequences": 8}, 4, 12, 0),
        ({"prefill_tokens": 32}, 100, 1, 1),
        ({"capacity": 200}, 20, 12, 12),
        ({"capacity": 200}, 20, 2, 2),
    ],
    ids=["rows", "prompt tokens", "cache", "cache, against far shorter samples"],
)
def test_a_user_with_a_thousand_samples_does_not_hold_up_a_user_with_one(
    limits, prompt, length, wait
):
    run = Simulation(**limits)
    for index in range(1000):
        run.add(np.full(prompt, index), length, user="many")
    for _ in range(5):
        run.step()
    (single,) = run.add(np.arange(20), length=40, user="one")
    for _ in range(40 + wait):
        run.step()
    assert single in run.finished


@pytest.mark.parametrize(
    "limits", [{"max_sequences": 8}, {"capacity": 400}], ids=["batch is full", "cache is full"]
)
def test_busy_users_get_as_many_tokens_as_each_other_however_many_each_has_queued(limits):
    run = Simulation(**limits)
    queued = [
        [run.add(np.full(10, index), length=24, user=user)[0] for index in range(count)]
        for user, count in (("first", 600), ("second", 100))
    ]
    for _ in range(200):
        run.step()
    first, second = (sum(len(sequence.generated) for sequence in sequences) for sequences in queued)
    assert 0.8 < first / second < 1.25


def test_a_far_shorter_request_is_seen_behind_any_number_that_wait_for_the_cache():
    run = Simulation(capacity=600, max_sequences=4)
    for index in range(200):
        run.add(np.full(200, index), length=300)
    run.step()
    (short,) = run.add(np.arange(200), length=16)
    for _ in range(40):
        run.step()
    assert short in run.finished
