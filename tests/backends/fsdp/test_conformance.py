"""The fsdp backend passes the suite that every backend does, in each kind of layout."""

import pytest
import torch

from tests.backends.fsdp.helpers import open_fsdp, save_tiny_model
from tests.conformance.backend import BackendSuite


class TestThreeWorkers(BackendSuite):
    """No width of the model divides by three, and its embeddings are tied."""

    @pytest.fixture(scope="class")
    @staticmethod
    def backend(model_folder):
        with open_fsdp(model_folder, workers=3, micro_batch_tokens=64) as backend:
            yield backend


class TestTwoReplicasWithTensorParallelismExpertsAndRecomputation(BackendSuite):
    @pytest.fixture(scope="class", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
    @staticmethod
    def backend(request, tmp_path_factory):
        """Six experts leave the last worker with none, and the first layer is dense."""
        folder = save_tiny_model(
            tmp_path_factory.mktemp("experts"), "qwen3_moe", mlp_only_layers=[0]
        )
        config = {
            "workers": 4,
            "tensor_parallel_size": 2,
            "gradient_checkpointing": True,
            "micro_batch_tokens": 64,
        }
        with open_fsdp(folder, request.param, **config) as backend:
            yield backend


@pytest.mark.gpu
class TestOneWorkerForEachGpuOverNccl(BackendSuite):
    @pytest.fixture(scope="class")
    @staticmethod
    def backend(model_folder):
        with open_fsdp(
            model_folder, "cuda", workers=torch.cuda.device_count(), micro_batch_tokens=64
        ) as backend:
            yield backend
