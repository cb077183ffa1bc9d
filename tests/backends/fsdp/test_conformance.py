"""The fsdp backend passes the suite that every backend does, in each kind of layout."""

import pytest
import torch

from tests import needs
from tests.backends.fsdp.helpers import saved, sharded
from tests.conformance.backend import BackendSuite
from tinsmith.backends.fsdp.factory import open_backend
from tinsmith.core.options import ModelOptions


class TestThreeWorkers(BackendSuite):
    """No width of the model divides by three, and its embeddings are tied."""

    @pytest.fixture(scope="class")
    @staticmethod
    def backend(model_folder):
        with sharded(model_folder, workers=3, micro_batch_tokens=64) as backend:
            yield backend


class TestTwoReplicasOfTwoPartsWithExpertsAndRecomputation(BackendSuite):
    @pytest.fixture(scope="class", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
    @staticmethod
    def backend(request, tmp_path_factory):
        """Six experts leave the last worker with none, and the first layer is dense."""
        folder = saved(tmp_path_factory.mktemp("experts"), "qwen3_moe", mlp_only_layers=[0])
        config = {
            "workers": 4,
            "tensor_parallel_size": 2,
            "gradient_checkpointing": True,
            "micro_batch_tokens": 64,
        }
        with sharded(folder, request.param, **config) as backend:
            yield backend


class TestTensorParallelismAloneOnRay(BackendSuite):
    @pytest.fixture(scope="class")
    @staticmethod
    def backend(tmp_path_factory):
        """It has biases, and an MLP that the parts share unequally."""
        needs.modules("ray")
        folder = saved(tmp_path_factory.mktemp("biases"), "qwen2", intermediate_size=95)
        config = {"tensor_parallel_size": 2, "micro_batch_tokens": 64}
        with open_backend(
            ModelOptions(str(folder), "cpu", "float32", config, backend="fsdp")
        ) as opened:
            yield opened.backend


@pytest.mark.gpu
class TestOneWorkerForEachGpuOverNccl(BackendSuite):
    @pytest.fixture(scope="class")
    @staticmethod
    def backend(model_folder):
        with sharded(
            model_folder, "cuda", workers=torch.cuda.device_count(), micro_batch_tokens=64
        ) as backend:
            yield backend
