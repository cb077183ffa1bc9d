"""The single-process backend and the built-in sampler, under the suites that the others pass."""

import contextlib

import pytest

from tests.conformance.backend import BackendSuite
from tests.conformance.reference_backend import ReferenceBackend
from tests.conformance.sampler import SamplerSuite
from tinsmith.backends.common.tokenizer import load_tokenizer
from tinsmith.backends.torch.factory import open_backend
from tinsmith.backends.torch.inference.lazy_sampler import LazySampler
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.options import ModelOptions
from tinsmith.engine.engine import Engine


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def options(request, model_folder):
    return ModelOptions(str(model_folder), request.param, "float32", {"micro_batch_tokens": 64})


@pytest.fixture(scope="module")
def backend(options):
    with open_backend(options) as opened:
        yield opened.backend


@pytest.fixture(scope="module")
def engine(options, backend):
    """An engine whose sampler is loaded lazily, as it is beside a group of workers."""
    tokenizer = load_tokenizer(options.base_model)
    sampler = LazySampler(options, TorchSettings(kv_cache_tokens=4096), backend.info, tokenizer)
    with contextlib.closing(Engine(backend, sampler, tokenizer=tokenizer)) as engine:
        yield engine


class TestBackend(BackendSuite):
    @pytest.fixture(scope="class")
    @staticmethod
    def baseline(models):
        """The default baseline would be this very backend."""
        return ReferenceBackend(models.plain)


class TestSampler(SamplerSuite):
    pass
