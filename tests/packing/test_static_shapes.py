"""Buckets, attention's tiles and the head's chunks."""

import numpy as np
import pytest

from tests import tiny
from tinsmith.packing.prefix_tree import plan_packs
from tinsmith.packing.static_shapes import bucket_size, pad_packs, plan_head_chunks


def test_buckets_are_few_and_waste_little():
    sizes = np.array([bucket_size(count) for count in range(1, 16385)])
    counts = np.arange(1, 16385)
    assert (sizes >= counts).all()
    assert (sizes < np.maximum(1.25 * counts, counts + 64)).all()
    assert len(set(sizes)) == 30


@pytest.mark.parametrize("seed", range(20))
def test_a_tile_visits_exactly_the_tiles_that_hold_its_ancestors(seed):
    (pack,) = plan_packs(tiny.forest(np.random.default_rng(seed), 12), 1000)
    padded = pad_packs([None, pack], 8)
    count = len(padded.num_key_tiles) // 2
    expected = {(tile, tile) for tile in range(count)}
    expected |= {
        (node // 8, other // 8)
        for path in pack.paths
        for node in path
        for other in path
        if other <= node
    }
    visits = [
        set(row[:used]) for row, used in zip(padded.key_tiles, padded.num_key_tiles, strict=True)
    ]
    assert visits[:count] == [{tile} for tile in range(count)]
    assert {
        (tile, other) for tile, others in enumerate(visits[count:]) for other in others
    } == expected


@pytest.mark.parametrize("seed", range(20))
def test_chunks_take_every_target_once(seed):
    rng = np.random.default_rng(seed)
    pairs = [
        np.sort(rng.integers([[rng.integers(1, 40)], [99]], size=(2, count)))
        for count in (60, 0, 7)
    ]
    covered = [np.full_like(each, -1) for each in pairs]
    for chunk, spans in plan_head_chunks(pairs, 4, 9):
        assert (chunk.nodes.shape, chunk.targets.shape) == ((3, 4), (3, 9))
        for own, part, nodes, rows, targets in zip(covered, spans, *chunk, strict=True):
            assert (own[:, part] == -1).all()
            own[:, part] = np.stack([nodes[rows], targets])[:, : part.stop - part.start]
    for own, expected in zip(covered, pairs, strict=True):
        np.testing.assert_array_equal(own, expected)
