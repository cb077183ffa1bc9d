"""The regular shapes that a sampling step is padded to."""

import numpy as np
import pytest

from tinsmith.planning.fixed_step import fixed_step, grid_of
from tinsmith.planning.reads import Span


def spans_of(*lengths):
    return [Span(row, 1, 1000 * row + np.arange(length)) for row, length in enumerate(lengths)]


def test_each_padded_row_sees_exactly_the_keys_of_the_row_that_it_repeats():
    spans = spans_of(3, 129, 1)
    rows, _, read = fixed_step(spans)
    assert (rows.tolist(), read.slots.shape) == ([0, 1, 2, 0], (4, 256))
    for row, slots, (distance,) in zip(rows, read.slots, read.distance, strict=True):
        assert slots[distance >= 0].tolist() == spans[row].slots.tolist()


def test_a_step_with_a_prompt_or_too_many_keys_has_no_fixed_shape():
    assert fixed_step(spans_of(*[512] * 128))
    assert fixed_step(spans_of(*[512] * 127, 513)) is None
    assert fixed_step([Span(0, 2, np.arange(5))]) is None


@pytest.mark.parametrize(("fixed", "width"), [(False, 3), (True, 4)])
def test_each_row_has_a_cell_among_those_of_its_adapter(fixed, width):
    groups = np.array([1, 0, 1, 2, 1])
    grid, cells = grid_of(groups, fixed=fixed)
    assert grid.shape == (3, width)
    assert grid.ravel()[cells].tolist() == [0, 1, 2, 3, 4]
    assert (cells // width).tolist() == groups.tolist()
