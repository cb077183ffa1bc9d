"""The suite that every backend passes, with each kind of parallelism in one of two combinations."""

import pytest

from tests.backends.megatron.helpers import EXPERT, ODD, PIPELINE, TENSOR, opened, save
from tests.conformance.backend import BackendSuite


class TestMegatron(BackendSuite):
    @pytest.fixture(
        scope="class",
        params=[("llama", TENSOR | PIPELINE), ("qwen3_moe", TENSOR | EXPERT | {"on_ray": True})],
        ids=["tensor-pipeline", "tensor-expert-on-ray"],
    )
    @staticmethod
    def backend(request, group_device, tmp_path_factory):
        family, sizes = request.param
        folder = save(tmp_path_factory.mktemp(family), family, **ODD)
        with opened(folder, group_device, micro_batch_tokens=64, **sizes) as found:
            yield found
