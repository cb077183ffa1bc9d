"""The order of rows is a function of a count."""

import random
from collections import Counter

import pytest

from tinsmith.core.errors import UserError
from tinsmith.data.order import RowOrder


def first(count, order):
    return [order.at(n) for n in range(count)]


def test_without_weights_each_row_comes_once_an_epoch():
    rows = [(0, 0), (0, 1), *((2, row) for row in range(8))]
    assert first(20, RowOrder([2, 0, 8], [None] * 3, seed=0, shuffle=False)) == rows * 2
    visited = first(20, RowOrder([2, 0, 8], [None] * 3, seed=0, shuffle=True))
    assert sorted(visited[:10]) == sorted(visited[10:]) == rows
    assert rows != visited[:10] != visited[10:]
    assert visited != first(20, RowOrder([2, 0, 8], [None] * 3, seed=1, shuffle=True))


def test_the_shuffled_order_of_a_seed_never_changes():
    """A run that resumes has stored only its position in this order."""
    order = RowOrder([3, 2], [None, None], seed=7, shuffle=True)
    assert first(5, order) == [(0, 2), (0, 1), (1, 1), (0, 0), (1, 0)]


def test_a_mixture_by_hand():
    # Source 0 is due at times 2, 6, ... and source 1 at 2/3, 2, 10/3, 14/3, 6, 22/3, ... The
    # earlier source wins a tie.
    order = RowOrder([5, 2], [1, 3], seed=0, shuffle=False)
    assert first(8, order) == [(1, 0), (0, 0), (1, 1), (1, 0), (1, 1), (0, 1), (1, 0), (1, 1)]
    assert order.at(4 * 10**15 + 1) == (0, 0)


@pytest.mark.parametrize("seed", range(10))
def test_each_source_keeps_its_share_and_its_own_epochs(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 9) for _ in range(rng.randint(1, 5))]
    weights = [rng.choice([0.1, 0.3, 1, 2.5]) for _ in sizes]
    visited = first(150, RowOrder(sizes, weights, seed=seed, shuffle=True))
    counts = Counter(source for source, _ in visited)
    for source, size in enumerate(sizes):
        assert abs(counts[source] - 150 * weights[source] / sum(weights)) <= (1 + len(sizes)) / 2
        rows = [row for each, row in visited if each == source]
        assert all(
            sorted(rows[at : at + size]) == list(range(size))
            for at in range(0, len(rows) - size, size)
        )
    resumed = RowOrder(sizes, weights, seed=seed, shuffle=True)
    assert all(resumed.at(n) == visited[n] for n in rng.sample(range(150), 30))


@pytest.mark.parametrize(
    ("sizes", "weights", "message"),
    [
        ([1, 1], [1, None], "source 2 has no weight"),
        ([1, 1], [1, 0], "should be above 0"),
        ([1, 0], [1, 1], "source 2 has a weight, but no rows"),
        ([0], [None], "no rows"),
    ],
)
def test_bad_weights_and_empty_sources_are_rejected(sizes, weights, message):
    with pytest.raises(UserError, match=message):
        RowOrder(sizes, weights, seed=0, shuffle=True)
