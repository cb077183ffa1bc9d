"""Several hosts, as real processes on loopback."""

import contextlib
import json
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests import forking, needs

needs.modules("jax", "flax", "optax", "tinker", "psutil")

import psutil
from jax.errors import JaxRuntimeError

from tests.engine.journal.restarting import until
from tests.ports import free_port
from tests.server import sdk
from tests.serving import TINSMITH, serve
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.multihost import broadcast, startup
from tinsmith.backends.jax.multihost.serialization import CallSerializer
from tinsmith.core.training import AdamParams
from tinsmith.packing.static_shapes import HeadChunk

# With steps this small, the sampler compiles only one shape.
SMALL = {"max_batch_sequences": 4, "prefill_tokens": 4, "kv_cache_tokens": 256}


def config_of(port, **mesh):
    return json.dumps(
        {"coordinator_address": f"127.0.0.1:{port}", "num_processes": 2, **SMALL, **mesh}
    )


@contextlib.contextmanager
def worker(port, command=TINSMITH):
    """Yields `tinsmith worker` as process 1 of 2. Its `log` is the path of its output."""
    flags = f"--coordinator-address 127.0.0.1:{port} --num-processes 2 --process-id 1".split()
    with (
        tempfile.NamedTemporaryFile() as log,
        forking.Process([*command, "worker", *flags], stdout=log, stderr=log) as process,
    ):
        process.log = Path(log.name)
        try:
            yield process
        finally:
            process.kill()


# The command line, in a process that looks for its model in a folder that does not exist.
_WITHOUT_THE_MODEL = """
import runpy
from tinsmith.backends.jax.multihost import startup

load = startup._load
startup._load = lambda connection, model: load(connection, model._replace(name=model.name + "-no"))
runpy.run_module("tinsmith", run_name="__main__")
"""


def listening(*processes):
    sockets = [
        each for process in processes for each in psutil.Process(process.pid).net_connections()
    ]
    return {
        each.laddr.ip.removeprefix("::ffff:")
        for each in sockets
        if each.status == psutil.CONN_LISTEN
    }


def start(service, model):
    # Weights of this rank are too large for the key-value store, so the devices broadcast them.
    trainer = service.create_lora_training_client(model, rank=128, seed=1).result()
    sdk.train(trainer)
    return trainer


def finish(trainer, pending):
    sampler = trainer.save_weights_and_get_sampling_client().result()
    sampled = sdk.sample(sampler, count=2, seed=3, stop=[])
    sdk.train(trainer)  # while it samples
    sequences = sampled.result().sequences
    numbers = (
        pending.result().loss_fn_outputs[0]["logprobs"].to_numpy(),
        *(each.logprobs for each in sequences),
    )
    return [list(each.tokens) for each in sequences], np.concatenate(
        [*numbers, sdk.trainer_logprobs(trainer)]
    )


def on_one_host(model, data):
    """Returns the expected results, from PyTorch, which has nothing to compile."""
    with serve(model, data) as server, server.connect() as service:
        trainer = start(service, server.model)
        return finish(trainer, trainer.forward_backward([sdk.datum()], "cross_entropy"))


@pytest.fixture(autouse=True)
def one_device_each(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def test_two_hosts_do_as_one_does_and_lose_nothing_with_a_worker(model_folder, tmp_path):
    port = free_port()
    config = config_of(port, fully_sharded_data_parallel_size=2)
    same = (
        model_folder,
        tmp_path / "two",
        "--backend",
        "jax",
        "--backend-config",
        config,
        "--port",
        str(free_port()),
    )
    with ThreadPoolExecutor() as pool:
        expected = pool.submit(on_one_host, model_folder, tmp_path / "one")
        with worker(port) as other, serve(*same) as server:
            service = server.connect()
            trainer = start(service, server.model)
            assert listening(server.process, other) == {"127.0.0.1"}
            other.kill()
            pending = trainer.forward_backward([sdk.datum()], "cross_entropy")
            assert server.process.wait(60) == 1
            log = server.log.read_text()
            assert "started again: process 0 has lost" in log, log
        with worker(port) as other, serve(*same) as server:
            tokens, numbers = finish(trainer, pending)
            service.close("success").result()
            server.process.terminate()
            assert (server.process.wait(60), other.wait(60)) == (0, 0), server.log.read_text()
    assert tokens == expected.result()[0]
    np.testing.assert_allclose(numbers, expected.result()[1], atol=1e-4)


def test_a_worker_that_cannot_read_the_model_stops_both(model_folder, tmp_path):
    port = free_port()
    folder = shutil.copytree(model_folder, tmp_path / "model")
    command = sys.executable, "-c", _WITHOUT_THE_MODEL
    flags = "--backend", "jax", "--backend-config", config_of(port, tensor_parallel_size=2)
    with worker(port, command) as other:
        with pytest.raises(AssertionError, match=r"process 1 on .*: cannot load base model"):
            serve(folder, tmp_path / "data", *flags).__enter__()
        assert other.wait(60) == 1
        assert "cannot load base model" in other.log.read_text()


def test_files_that_differ_only_far_from_their_ends_are_told_apart(tmp_path):
    runner = SimpleNamespace(
        info=SimpleNamespace(name=str(tmp_path)), static=SimpleNamespace(config=None, dtype=None)
    )

    def fingerprint(middle):
        (tmp_path / "model.safetensors").write_bytes(bytes(2**21) + middle * 2**16 + bytes(2**21))
        return startup._fingerprint(runner)

    assert fingerprint(b"a") == fingerprint(b"a") != fingerprint(b"b")


def test_arguments_are_encoded_and_decoded_unchanged():
    serializer = CallSerializer(ModelRunner)
    array = np.arange(6, dtype=np.int32).reshape(2, 3).T
    sent = (
        "backward_head",
        [(HeadChunk(array, array[:0], array[0]), {"a": np.float32(0.1)})],
        AdamParams(eps=float("inf")),
        None,
    )
    assert repr(serializer.decode(*serializer.encode(sent))) == repr(sent)


def test_decoding_builds_no_type_that_the_runner_does_not_take():
    serializer = CallSerializer(ModelRunner)
    with pytest.raises(TypeError, match="cannot be sent"):
        serializer.encode({1})
    with pytest.raises(KeyError):
        serializer.decode(b'["record", "pathlib.Path", "a"]', b"")
    with pytest.raises(ValueError, match="OBJECT"):
        serializer.decode(b'["array", "object", [1], 0]', bytes(8))


class Aborted(BaseException):
    pass


class FakeConnection:
    num_processes = 2

    def __init__(self, index, store):
        self.process_id = index
        self.put = store.__setitem__
        self._store = store

    def get(self, key, seconds=None):
        until(lambda: key in self._store)
        return self._store[key]

    def delete_folder(self, folder):
        for key in [key for key in list(self._store) if key.startswith(f"{folder}/")]:
            del self._store[key]

    def abort_on_error(self):
        return contextlib.nullcontext()

    def abort_with(self, error):
        raise Aborted


class FakeRunner:
    def __init__(self, free, error=None):
        self.calls = []
        self.free_memory = lambda: free
        self._error = error

    def wait(self, key):
        self.calls.append(key)
        if key == "large":
            raise self._error

    def drop(self, *keys):
        self.calls += keys


@contextlib.contextmanager
def leader_and_follower(first, second):
    store = {}

    def follow():
        with contextlib.suppress(Aborted):
            broadcast.Follower(FakeConnection(1, store), second).follow()

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    leader = broadcast.Leader(FakeConnection(0, store), first)
    yield leader, store
    leader.stop(failed=False)
    thread.join()


def test_calls_from_any_thread_are_repeated_in_one_order_and_then_forgotten():
    first = FakeRunner(9)
    second = FakeRunner(7)
    with leader_and_follower(first, second) as (leader, store), ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda number: (leader.wait if number % 3 else leader.drop)(str(number)),
                range(1000),
            )
        )
        assert len(store) <= broadcast._MAX_ROUND_CALLS + 1
        assert leader.free_memory() == 7
    assert (first.calls, len(set(first.calls))) == (second.calls, 1000)


@pytest.mark.parametrize(
    ("errors", "outcome"),
    [
        ((MemoryError("8 GB"), MemoryError("8 GB")), MemoryError),
        ((MemoryError("8 GB"), MemoryError("2 GB")), Aborted),
        ((KeyError("a fault of ours"), KeyError("a fault of ours")), KeyError),
        ((KeyError("the same words"), IndexError("'the same words'")), Aborted),
        ((ValueError("UNKNOWN: Gloo was reset"), ValueError("UNKNOWN: Gloo was reset")), Aborted),
        ((JaxRuntimeError("halted"), JaxRuntimeError("halted")), Aborted),
    ],
)
def test_only_an_error_that_all_share_and_that_leaves_the_devices_sound_reaches_the_caller(
    errors, outcome
):
    first, second = (FakeRunner(0, error) for error in errors)
    with leader_and_follower(first, second) as (leader, _):
        with pytest.raises(outcome):
            leader.wait("large")
        leader.wait("small")
    assert second.calls == (["large"] if outcome is Aborted else ["large", "small"])
