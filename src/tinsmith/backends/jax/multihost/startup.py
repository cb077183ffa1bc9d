"""The life of process 0 and of a follower: they meet, load the same model, work, and leave."""

import contextlib
import hashlib
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax

import tinsmith
from tinsmith.backends.common.pretrained import weight_files
from tinsmith.backends.jax import devices
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.multihost import internals
from tinsmith.backends.jax.multihost.broadcast import Follower, Leader
from tinsmith.backends.jax.multihost.connection import HostConnection
from tinsmith.backends.jax.settings import MESH_KEYS, JaxSettings
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import canonical_name

logger = logging.getLogger(__name__)

# A fingerprint reads this many evenly spaced blocks of each file, since a fine-tuned model may
# differ in only some layers.
_FINGERPRINT_BLOCKS = 256
_FINGERPRINT_BLOCK_BYTES = 4096


class _ModelToLoad(NamedTuple):
    """What process 0 tells the followers to load."""

    name: str
    device: str
    dtype: str
    backend_config: Mapping[str, Any]


@contextlib.contextmanager
def open_leader(options: ModelOptions, settings: JaxSettings) -> Iterator[ModelRunner]:
    """Runs process 0. Yields a runner whose calls every host repeats, once all have loaded."""
    if internals.has_run():
        raise UserError(
            "JAX has already run in this process, so it cannot join other hosts. "
            "Start a new process"
        )
    connection = HostConnection(str(settings.coordinator_address), settings.num_processes or 1, 0)
    name = canonical_name(options.base_model)
    model = _ModelToLoad(name, options.device, options.dtype, dict(options.backend_config))
    connection.put("versions", _versions().encode())
    connection.put("model", json.dumps(model).encode())
    with connection.abort_on_error():
        runner = _load(connection, model)
        connection.put("fingerprint", _fingerprint(runner))
        for process_id in range(1, connection.num_processes):
            connection.get(f"loaded/{process_id}")
    connection.all_loaded = True
    leader = Leader(connection, runner)
    failed = False
    try:
        yield cast(ModelRunner, leader)
    except Exception:
        failed = True
        raise
    finally:
        leader.stop(failed=failed)
        connection.close()


def run_follower(address: str, num_processes: int, process_id: int) -> None:
    """Loads the model of process 0, and repeats its calls until it stops."""
    connection = HostConnection(address, num_processes, process_id)
    with connection.abort_on_error():
        leader_versions = connection.get("versions").decode()
        if leader_versions != _versions():
            raise UserError(
                f"it has {_versions()}, but process 0 has {leader_versions}. "
                "Install the same on every host"
            )
        runner = _load(connection, _ModelToLoad(*json.loads(connection.get("model"))))
        if connection.get("fingerprint") != _fingerprint(runner):
            raise UserError(f"its files of {runner.info.name} differ from those of process 0")
    connection.put(f"loaded/{process_id}", b"yes")
    logger.info("Process %d of %d is ready", process_id, num_processes)
    leader_failed = Follower(connection, runner).follow()
    connection.close()
    if leader_failed:
        raise UserError("process 0 has stopped with an error, which its own output shows")
    logger.info("Process 0 has stopped")


def _versions() -> str:
    return f"Tinsmith {tinsmith.__version__} with JAX {jax.__version__}"


def _load(connection: HostConnection, model: _ModelToLoad) -> ModelRunner:
    settings = JaxSettings.from_mapping(model.backend_config)
    if settings.num_processes != connection.num_processes:
        raise UserError(
            f"--num-processes is {connection.num_processes}, "
            f"but process 0 has {settings.num_processes}"
        )
    devices.configure_jax()
    num_devices = jax.device_count(devices.choose_devices(model.device)[0].platform)
    mesh_size = math.prod(getattr(settings, key) for key in MESH_KEYS)
    if mesh_size != num_devices:
        raise UserError(
            f"{' x '.join(MESH_KEYS)} is {mesh_size}, "
            f"but it must be the {num_devices} devices of all the hosts"
        )
    return ModelRunner(model.name, model.device, model.dtype, settings)


def _fingerprint(runner: ModelRunner) -> bytes:
    """Returns a digest of this host's copy of the model.

    Each host reads its own files, and shards of two different models would train with no error.
    """
    digest = hashlib.blake2b(repr((runner.static.config, runner.static.dtype)).encode())
    for path in weight_files(runner.info.name):
        size = os.path.getsize(path)
        stride = max(size // _FINGERPRINT_BLOCKS, _FINGERPRINT_BLOCK_BYTES)
        with open(path, "rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(_FINGERPRINT_BLOCK_BYTES))
    return digest.digest()
