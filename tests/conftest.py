"""Shared fixtures.

The `gpu` tests must run without the server's libraries, with only those that docs/gpu.md lists.
"""

import atexit
import gc
import importlib.util
import logging
import os
import shutil
import signal
import sys
import tempfile

import pytest
import torch

from tests import tiny
from tests.paths import ROOT
from tinsmith.backends.torch.quantization.library import bitsandbytes

pytest_plugins = ["tests.durations"]

os.environ.update(
    TINKER_BASE_URL="http://127.0.0.1:1", TINKER_API_KEY="tml-test", TINKER_TELEMETRY="0"
)
# Ray gives its workers a low priority, so on a busy machine they would hardly run.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# The JAX tests spend most of their time in LLVM's optimiser, which tiny models do not need. One
# test, of a real server, turns it back on.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="tinsmith-jax-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)

# PEFT would import bitsandbytes plainly, which on some CPUs downloads code from the Hub.
if importlib.util.find_spec("bitsandbytes"):
    bitsandbytes()

# An SDK client whose server has gone keeps warning of it, into the captured log of whichever test
# is running.
logging.getLogger("tinker.lib.internal_client_holder").addFilter(
    lambda line: "heartbeat failed" not in str(line.msg)
)
# A shell's background job ignores Ctrl-C, and so would every process that a test starts and
# interrupts.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# A machine that lacks the server's libraries collects only what has `gpu` tests.
if importlib.util.find_spec("tinker") is None and os.environ.get("CI") != "true":
    collect_ignore = sorted(set(os.listdir(ROOT / "tests")) - {"backends", "test_benchmarks.py"})

SIMULATES_CUDA = "benchmarks.simulated" in sys.modules  # as under `make test-kernels`
collect_ignore_glob = [] if SIMULATES_CUDA else ["backends/torch/simulated/*"]


def pytest_collection_modifyitems(config, items):
    """The tests that start the real vLLM run only when `-m` names them."""
    if "vllm" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(
            items=[item for item in items if item.get_closest_marker("vllm")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("vllm")]


def pytest_collection_finish():
    """Each run ends with a full garbage collection, which would go through every library and test
    each time.
    """
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_simulated = SIMULATES_CUDA and "_cuda" in item.fixturenames
    if item.get_closest_marker("gpu") and not (is_simulated or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _rest_clients_start_afresh():
    """For the life of a process, the SDK keeps the address and key that its first `RestClient()`
    found.
    """
    yield
    holders = sys.modules.get("tinker.lib.internal_client_holder")
    if holders:
        holders.sessionless_holder_cache._holders.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny Llama with tied embeddings, and its tokenizer."""
    folder = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder.resolve()


@pytest.fixture(scope="session")
def long_context_model(tmp_path_factory):
    """Its tokens are bytes, so a schema takes many."""
    folder = tmp_path_factory.mktemp("long-context")
    tiny.model(max_position_embeddings=2048).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def encoded(monkeypatch):
    """Collects the length of each text that is tokenized, since Python cannot see the tokenizer's
    memory.
    """
    from tinsmith.backends.common.tokenizer import HuggingFaceTokenizer

    lengths = []
    encode = HuggingFaceTokenizer.encode

    def counting(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(HuggingFaceTokenizer, "encode", counting)
    return lengths
