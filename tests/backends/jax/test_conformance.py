"""The JAX backend under the suite that every backend passes."""

import pytest

from tests import needs

needs.modules("jax", "flax", "optax")

from tests.backends.jax.helpers import open_jax_backend
from tests.conformance.backend import BackendSuite


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, model_folder):
    return open_jax_backend(model_folder, request.param, micro_batch_tokens=64, loss_chunk_size=16)


class TestBackend(BackendSuite):
    pass
