"""A state moves in buckets of bounded size, and a large one is kept on disk."""

import errno
import os

import numpy as np
import pytest

from tinsmith.backends.ray import state_transfer
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.weights import ModelSpec, ModelState, Weights
from tinsmith.formats.parameter_layout import ParameterLayout, Shard

FULL = ModelSpec(rank=0)
SHAPES = {"matrix": (11, 6), "stack": (4, 3, 2), "vector": (50,), "scalar": ()}
LAYOUT = ParameterLayout(FULL, ModelMetadata([], SHAPES, 6, frozenset()))
STATE = ModelState(Weights(FULL, LAYOUT.arrays(np.arange(LAYOUT.size, dtype=np.float32))))


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("matrix", ()),
        ("matrix", (slice(3, 10),)),
        ("matrix", (slice(11, 11),)),
        ("matrix", (np.array([9, 0, 4, 5, 1]), slice(2, None))),
        ("matrix", (slice(None), np.array([5, 1]))),
        ("stack", (slice(1, None, 2), slice(None), slice(1))),
        ("vector", (slice(7, 45),)),
        ("scalar", ()),
    ],
)
def test_buckets_are_small_and_add_up_to_the_shard(monkeypatch, name, index):
    monkeypatch.setattr(state_transfer, "_BUCKET_BYTES", 50)
    full_tensor = STATE.weights.tensors[name]
    shard = Shard(index)
    received = np.full(full_tensor[index].shape, -1.0)
    for bucket in state_transfer.plan_buckets(STATE, {name: shard}):
        arrays = [
            full_tensor[state_transfer.index_in_full_tensor(chunk, shard, full_tensor)]
            for chunk in bucket
        ]
        assert sum(array.nbytes for array in arrays) <= 50
        for chunk, array in zip(bucket, arrays, strict=True):
            received[chunk.rows] = array
    np.testing.assert_array_equal(received, full_tensor[index])


def test_a_large_state_lies_in_a_file_that_has_no_name(monkeypatch, tmp_path):
    monkeypatch.setattr(state_transfer, "_MAX_MEMORY_FRACTION", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    copy = state_transfer.checked_copy(STATE, LAYOUT).weights.tensors
    for name, array in STATE.weights.tensors.items():
        np.testing.assert_array_equal(copy[name], array)
    owner = copy["matrix"]
    while not isinstance(owner, np.memmap):
        owner = owner.base
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_an_error_with_a_remedy(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(state_transfer, "_MAX_MEMORY_FRACTION", 0)
    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(UserError, match=r"No space left.*TMPDIR"):
        state_transfer.checked_copy(STATE, LAYOUT)
