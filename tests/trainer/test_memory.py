"""A run leaves no memory behind for the next one in its process."""

import gc
import platform
import subprocess
import sys
import weakref

import pytest

import tinsmith
from tests.trainer import user_code
from tinsmith.backends.torch import factory

_FREE_IN_A_THREAD = """
import threading, psutil
from tinsmith.backends.common.host_memory import keep_freed_memory, return_freed_memory

keep_freed_memory()
thread = threading.Thread(target=lambda: pins.extend([b"x" * 2**20 for _ in range(200)][::20]))
pins = []
thread.start()
thread.join()
kept = psutil.Process().memory_info().rss
return_freed_memory()
print(kept - psutil.Process().memory_info().rss)
"""


@pytest.mark.parametrize("call", [tinsmith.train, tinsmith.evaluate])
def test_the_model_is_gone_when_the_call_returns(call, config, monkeypatch):
    loaded = weakref.WeakSet()
    load = factory.load_model

    def recording_load(*args, **kwargs):
        model = load(*args, **kwargs)
        loaded.update(model.decoder.parameters())
        counts.append(len(loaded))
        return model

    counts = []
    monkeypatch.setattr(factory, "load_model", recording_load)
    gc.disable()
    try:
        call(config, steps=1, eval={"data": [{"source": user_code.ROWS[:1]}]})
    finally:
        gc.enable()
    assert counts[0] > 0
    assert not loaded


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory"
)
def test_what_a_finished_thread_freed_goes_back_to_the_system():
    assert (
        int(subprocess.check_output([sys.executable, "-c", _FREE_IN_A_THREAD], timeout=60))
        > 150 * 2**20
    )
