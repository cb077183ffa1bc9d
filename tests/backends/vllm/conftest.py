"""Servers that stand in for vLLM, and samplers on them."""

import contextlib

import pytest

from tests.backends.vllm.fake_server import FakeVllm
from tests.conformance.models import Models
from tinsmith.backends.common.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def models(model_folder):
    return Models(model_folder)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def servers(model_folder, stack):
    return [stack.enter_context(contextlib.closing(FakeVllm(model_folder))) for _ in range(2)]


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture
def connect(models, stack, tmp_path):
    """Returns a function that opens a `VllmSampler` on some servers."""
    # These imports wait until now, because the tests that need them skip without httpx.
    from tinsmith.backends.vllm.replica import Timeouts
    from tinsmith.backends.vllm.sampler import VllmSampler
    from tinsmith.backends.vllm.settings import InferenceSettings

    tokenizer = load_tokenizer(models.folder, None)
    quick = Timeouts(poll=0.02)

    def connect(*servers, timeouts=quick, **settings):
        settings = InferenceSettings(
            urls=[each.url for each in servers], lora_base=str(tmp_path), **settings
        )
        sampler = VllmSampler(
            settings, models.single.info, models.single.metadata, tokenizer, timeouts=timeouts
        )
        return stack.enter_context(contextlib.closing(sampler))

    return connect
