"""What only the in-process `Service` does. tests/remote/test_conformance.py has what both do."""

import asyncio

import numpy as np
import pytest

from tests import tiny
from tests.local import local_service
from tinsmith.core.training import AdamParams, LossSpec
from tinsmith.core.weights import ModelSpec

SPEC = ModelSpec(rank=4, train_unembed=False)
TOKENS = tiny.tokens(np.random.default_rng(0), 12)


@pytest.fixture(scope="module")
def service(model_folder):
    with local_service(model_folder) as service:
        yield service


async def trained(service, folder):
    """Saves an adapter that does something, and returns its scores."""
    learner = await service.learner(SPEC)
    data = tiny.supervised(np.random.default_rng(1), [TOKENS])
    await learner.run_pass(data, LossSpec("cross_entropy"), backward=True)
    await learner.optim_step(AdamParams(0.01))
    await learner.save(folder)
    return await (await learner.publish(in_flight=False)).score(TOKENS, 11)


def test_a_checkpoint_comes_back(service, tmp_path):
    async def run():
        expected = await trained(service, tmp_path / "a")
        learner = await service.learner(SPEC, str(tmp_path / "a"), optimizer=True)
        for source in (await learner.publish(in_flight=True), await service.frozen(str(tmp_path / "a"))):
            np.testing.assert_allclose(await source.score(TOKENS, 11), expected, atol=1e-5)

    asyncio.run(run())
