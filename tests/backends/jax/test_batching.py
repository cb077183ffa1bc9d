import numpy as np
import pytest

from tinsmith.backends.jax.inference.batching import Shape, Span, plan_calls

SHAPES = [Shape(4, 1, 4, 8), Shape(12, 5, 4, 8), Shape(64, 30, 32, 16)]


def visible(call, row):
    block, bit = divmod(row, call.shape.block)
    tiles = slice(*call.bounds[block : block + 2])
    return call.slots[tiles][call.seen_by[tiles] >> bit & 1 == 1].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_each_row_runs_once_and_sees_its_own_past_after_that_is_written(seed):
    rng = np.random.default_rng(seed)
    free, trunk = iter(rng.permutation(2000)), 2000 + np.arange(900)
    spans, expected, row = [], [], 0
    for count in rng.choice([1, 1, 1, 2, 9, 70], rng.integers(1, 20)):
        slots = np.array([*trunk[: rng.choice([0, 7, 900])], *(next(free) for _ in range(count))])
        spans.append(Span(row, count, slots))
        expected += [slots[: at + 1].tolist() for at in range(len(slots) - count, len(slots))]
        row += count
    capacity, written, ran = len(trunk) + row, set(trunk), []
    for call in plan_calls(spans, SHAPES, capacity):
        assert len(call.rows) <= call.shape.rows
        assert len(call.slots) <= call.shape.most_tiles(capacity)
        written.update(call.written)
        ran += call.rows.tolist()
        for place, index in enumerate(call.rows):
            assert sorted(visible(call, place)) == sorted(expected[index])
            assert (call.positions[place], call.written[place]) == (
                len(expected[index]) - 1,
                expected[index][-1],
            )
            assert written.issuperset(expected[index])
    assert sorted(ran) == list(range(row))


def test_a_group_reads_its_prompt_once_however_its_lanes_are_ordered():
    prompts = [np.arange(20), np.arange(20, 40)]
    spans = [Span(row, 1, np.append(prompts[row % 2], 40 + row)) for row in range(8)]
    (call,) = plan_calls(spans, SHAPES, 100)
    assert np.count_nonzero(call.seen_by) == 2 * 20 + 8
