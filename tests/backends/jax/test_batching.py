import numpy as np
import pytest

from tinsmith.backends.jax.inference.batching import BatchShape, SequenceRows, plan_step_batches

SHAPES = [BatchShape(4, 1, 4, 8), BatchShape(12, 5, 4, 8), BatchShape(64, 30, 32, 16)]


def visible(batch, row):
    block, bit = divmod(row, batch.shape.block_size)
    tiles = slice(*batch.tile_bounds[block : block + 2])
    return batch.read_slots[tiles][batch.row_masks[tiles] >> bit & 1 == 1].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_each_row_runs_once_and_sees_its_own_past_after_that_is_written(seed):
    rng = np.random.default_rng(seed)
    free = iter(rng.permutation(2000))
    trunk = 2000 + np.arange(900)
    sequences = []
    expected = []
    row = 0
    for count in rng.choice([1, 1, 1, 2, 9, 70], rng.integers(1, 20)):
        slots = np.array([*trunk[: rng.choice([0, 7, 900])], *(next(free) for _ in range(count))])
        sequences.append(SequenceRows(row, count, slots))
        expected += [slots[: at + 1].tolist() for at in range(len(slots) - count, len(slots))]
        row += count
    capacity = len(trunk) + row
    written = set(trunk)
    ran = []
    for batch in plan_step_batches(sequences, SHAPES, capacity):
        assert len(batch.rows) <= batch.shape.num_rows
        assert len(batch.read_slots) <= batch.shape.max_tiles(capacity)
        written.update(batch.write_slots)
        ran += batch.rows.tolist()
        for place, index in enumerate(batch.rows):
            assert sorted(visible(batch, place)) == sorted(expected[index])
            assert (batch.positions[place], batch.write_slots[place]) == (
                len(expected[index]) - 1,
                expected[index][-1],
            )
            assert written.issuperset(expected[index])
    assert sorted(ran) == list(range(row))


def test_a_group_reads_its_prompt_once_however_its_sequences_are_ordered():
    prompts = [np.arange(20), np.arange(20, 40)]
    sequences = [SequenceRows(row, 1, np.append(prompts[row % 2], 40 + row)) for row in range(8)]
    (batch,) = plan_step_batches(sequences, SHAPES, 100)
    assert np.count_nonzero(batch.row_masks) == 2 * 20 + 8
