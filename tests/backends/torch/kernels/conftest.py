"""Fixtures for the `gpu` tests of the kernels.

`make test-kernels` also runs these tests on the simulated device, under Triton's interpreter.
"""

import pytest

from tests.conftest import SIMULATES_CUDA
from tinsmith.backends.torch.self_check import kernels


@pytest.fixture(autouse=True)
def _cuda():
    if not SIMULATES_CUDA:
        yield
        return
    from benchmarks.simulated.runtime import simulating

    with simulating(20e9, has_values=True):
        yield


@pytest.fixture
def limit_splits(monkeypatch):
    """Returns a function that caps paged attention's splits, which the interpreter runs slowly."""

    def limit(count):
        if SIMULATES_CUDA:
            monkeypatch.setattr(
                "tinsmith.backends.torch.kernels.paged_attention._MAX_SPLITS", count
            )

    return limit


@pytest.fixture
def unchecked_kernels(monkeypatch, limit_splits):
    """Skips the start-up checks, so that a faulty kernel fails the test and is not left out."""
    monkeypatch.setattr(kernels, "_CHECKS", dict.fromkeys(kernels._CHECKS, lambda _: None))
    limit_splits(1)
