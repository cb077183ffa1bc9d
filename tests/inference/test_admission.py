"""Sequences and episodes are admitted by the memory that they will need."""

import heapq

import numpy as np
import pytest

from tests.inference.simulation import Simulation


def groups(run, prompts, lengths, max_tokens):
    rng = np.random.default_rng(0)
    sequences = []
    for _ in range(prompts):
        sequences += run.add(
            rng.integers(10**5, size=50), max_tokens, stops_at=lengths(rng).tolist()
        )
    run.drain()
    return sum(len(sequence.generated) for sequence in sequences)


@pytest.mark.parametrize(
    ("lengths", "max_tokens"),
    [
        (lambda rng: rng.integers(200, 800, 8), 800),
        (lambda rng: np.full(8, 800), 800),
        (lambda rng: rng.lognormal(5, 1, 8).astype(int) + 1, 3200),
    ],
    ids=["spread evenly", "all run to the limit", "a long tail"],
)
def test_replies_of_unknown_length_keep_the_cache_busy_and_are_seldom_computed_again(
    lengths, max_tokens
):
    run = Simulation(40_000, 512, 400, checked=False)
    generated = groups(run, 64, lengths, max_tokens)
    own = [len(sequence.generated) for sequence in run.finished]
    slot_steps = sum(length * (length / 2 + 50 / 8) for length in own)
    assert run.scheduler.stats.recomputed_tokens < 0.05 * generated
    assert run.steps < 2 * slot_steps / 40_000 + max(own)


def test_short_replies_fill_the_batch_however_large_max_tokens_is():
    run = Simulation(40_000, 256, 4000, checked=False)
    generated = groups(run, 256, lambda rng: rng.integers(5, 40, 8), 30_000)
    assert generated / run.steps > 128


def episodes(run, count, concurrency, *, pause, keeps_replies=True, system=0):
    """Runs episodes of 30 turns, each of 20 observed and 6 sampled tokens.

    Up to `pause` steps pass between one turn and the next.
    """
    rng = np.random.default_rng(0)
    running = {}
    started = concurrency
    due = [(0, index, 0, np.arange(system)) for index in range(concurrency)]
    while due or running:
        while due and due[0][0] <= run.steps:
            _, index, turn, history = heapq.heappop(due)
            (sequence,) = run.add(np.r_[history, rng.integers(10**5, size=20)], 6)
            running[sequence] = index, turn + 1
        run.step()
        for sequence in [each for each in running if each in run.finished]:
            index, turn = running.pop(sequence)
            if turn < 30:
                history = sequence.tokens() if keeps_replies else sequence.prompt
                heapq.heappush(
                    due, (run.steps + int(rng.integers(pause + 1)), index, turn, history)
                )
            elif started < count:
                heapq.heappush(due, (run.steps, started, 0, np.arange(system)))
                started += 1
    return run


@pytest.mark.parametrize(
    "shape",
    [
        {"pause": 1},
        {"pause": 20},
        {"pause": 3, "keeps_replies": False},
        {"pause": 3, "system": 900},
    ],
    ids=str,
)
def test_episodes_that_overflow_the_cache_wait_for_each_other_and_seldom_compute_a_history_again(
    shape,
):
    bounded = episodes(Simulation(5000, checked=False), 32, 5, **shape)
    crowded = episodes(Simulation(5000, checked=False), 32, 32, **shape)
    assert crowded.computed < 1.6 * bounded.computed
    assert crowded.steps < bounded.steps


def test_one_users_episodes_do_not_hold_up_another_user():
    run = episodes(Simulation(3000, checked=False), 4, 4, pause=1)
    (own,) = run.add(np.arange(10**6, 10**6 + 2000), 1)
    run.step()
    assert not own.admitted
    run.scheduler.remove(own, reusable=True)
    (other,) = run.add(np.arange(10**6, 10**6 + 2000), 1, user="other")
    run.step()
    assert other.admitted
