"""These are `gpu` tests.

`make test-kernels` also runs them on the simulated device, under Triton's interpreter.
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
def unchecked_kernels(monkeypatch):
    """Every kernel is used, so that a faulty one fails the test and is not left out.

    It also saves the checks' time.
    """
    monkeypatch.setattr(kernels, "_CHECKS", dict.fromkeys(kernels._CHECKS, lambda _: None))
    if SIMULATES_CUDA:  # whose interpreter takes long over each split of the keys
        monkeypatch.setattr("tinsmith.backends.torch.kernels.paged_attention._MAX_SPLITS", 1)
