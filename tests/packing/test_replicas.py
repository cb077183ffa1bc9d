"""Sharing a request among replicas."""

import itertools

import numpy as np
import pytest

from tests import tiny
from tinsmith.packing.replicas import split_by_tokens


def tokens_of(sequences, share):
    """The distinct prefixes, which is what a replica computes."""
    return len(
        {
            tuple(sequences[index][: end + 1])
            for index in share
            for end in range(len(sequences[index]))
        }
    )


def loads(sequences, replicas):
    return [tokens_of(sequences, share) for share in split_by_tokens(sequences, replicas)]


def group(first, prompt, replies):
    """Every group begins with the same token, as after a BOS."""
    return [
        np.array([1, *[first] * (prompt - 1), *[2 + at] * length])
        for at, length in enumerate(replies)
    ]


@pytest.mark.parametrize("seed", range(30))
def test_each_sequence_goes_to_one_replica_and_none_has_much_more_than_its_part(seed):
    rng = np.random.default_rng(seed)
    sequences = tiny.forest(rng, rng.integers(1, 40))
    replicas = int(rng.integers(1, 9))
    shares = split_by_tokens(sequences, replicas)
    assert len(shares) == replicas
    assert sorted(itertools.chain(*shares)) == list(range(len(sequences)))
    assert all(share == sorted(share) for share in shares)
    part = tokens_of(sequences, range(len(sequences))) / replicas
    assert max(loads(sequences, replicas)) <= 1.1 * (part + 2 * max(map(len, sequences)))


@pytest.mark.parametrize("seed", range(15))
def test_the_slowest_replica_is_near_the_best_of_all_splits(seed):
    sequences = tiny.forest(np.random.default_rng(seed), 7, longest=12)
    everyone = set(range(len(sequences)))
    halves = (set(half) for size in range(4) for half in itertools.combinations(everyone, size))
    best = min(
        max(tokens_of(sequences, half), tokens_of(sequences, everyone - half)) for half in halves
    )
    assert max(loads(sequences, 2)) <= 1.25 * best


def test_replicas_may_get_nothing():
    assert split_by_tokens([np.arange(5)], 4) == [[0], [], [], []]
    assert split_by_tokens([], 2) == [[], []]
    assert sorted(loads([np.arange(5)] * 3, 2)) == [0, 5]


def test_groups_stay_together_however_the_request_is_ordered():
    sequences = [each for first in range(50, 58) for each in group(first, 40, [5, 10, 15, 20])]
    sequences = [sequences[index] for index in np.random.default_rng(0).permutation(len(sequences))]
    shares = split_by_tokens(sequences, 4)
    assert [len({sequences[index][1] for index in share}) for share in shares] == [2] * 4
    assert loads(sequences, 4) == [1 + 2 * (39 + 50)] * 4


def test_tokens_are_balanced_and_not_sequences():
    sequences = [
        np.full(length, first) for first, length in enumerate([60, 50, 10, 10, 10, 10, 10])
    ]
    assert loads(sequences, 2) == [80, 80]


def test_one_large_group_spreads():
    assert loads(group(50, 20, [30] * 8), 4) == [20 + 2 * 30] * 4


def test_a_long_prompt_is_not_repeated_for_a_few_tokens():
    assert sorted(loads(group(50, 500, [1] * 8), 4)) == [0, 0, 0, 508]
