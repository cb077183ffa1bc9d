"""The suite that every backend passes, with each kind of parallelism in one of two combinations."""

import pytest

from tests.backends.megatron.helpers import (
    EXPERT,
    ODD_VOCABULARY,
    PIPELINE,
    TENSOR,
    open_megatron,
    save_tiny_model,
)
from tests.conformance.backend import BackendSuite


class TestMegatron(BackendSuite):
    @pytest.fixture(
        scope="class",
        params=[("llama", TENSOR | PIPELINE), ("qwen3_moe", TENSOR | EXPERT)],
        ids=["tensor-pipeline", "tensor-expert"],
    )
    @staticmethod
    def backend(request, group_device, tmp_path_factory):
        family, sizes = request.param
        folder = save_tiny_model(tmp_path_factory.mktemp(family), family, **ODD_VOCABULARY)
        with open_megatron(folder, group_device, micro_batch_tokens=64, **sizes) as backend:
            yield backend
