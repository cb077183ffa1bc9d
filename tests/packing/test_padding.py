"""Padded batches, for a model that cannot follow a prefix tree."""

import numpy as np
import pytest

from tinsmith.packing.padding import plan_batches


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
            assert (
                row[: len(path)].tolist()
                == batch.tokens.ravel()[path].tolist()
                == sequences[member].tolist()
            )
