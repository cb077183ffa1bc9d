"""The life of process 0 and of a worker: meet, load the same model, work, and part."""

import contextlib
import hashlib
import json
import logging
import math
import os
from collections.abc import Iterator
from typing import Any, cast

import jax
from jax._src import xla_bridge

import tinsmith
from tinsmith.backends.common.pretrained import weight_files
from tinsmith.backends.jax import devices
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.multihost.broadcast import Follower, Leader
from tinsmith.backends.jax.multihost.connection import Link
from tinsmith.backends.jax.settings import MESH_KEYS, JaxSettings
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import canonical_name

logger = logging.getLogger(__name__)

_SPOTS, _SPOT_BYTES = 256, 4096  # of each file, for its fingerprint


@contextlib.contextmanager
def lead(options: ModelOptions, settings: JaxSettings) -> Iterator[ModelRunner]:
    if xla_bridge.backends_are_initialized():
        raise UserError(
            "JAX has already run in this process, so it cannot join other hosts. "
            "Start a new process"
        )
    link = Link(str(settings.coordinator_address), settings.num_processes or 1, 0)
    model = [
        canonical_name(options.base_model),
        options.device,
        options.dtype,
        dict(options.backend_config),
    ]
    link.put("versions", _versions().encode())
    link.put("model", json.dumps(model).encode())
    with link.vital():
        machine = _load(link, *model)
        link.put("fingerprint", _fingerprint(machine))
        for index in range(1, link.count):
            link.get(f"loaded/{index}")
    link.is_loaded = True
    leader, failed = Leader(link, machine), False
    try:
        yield cast(ModelRunner, leader)
    except Exception:
        failed = True
        raise
    finally:
        leader.stop(failed=failed)
        link.close()


def work(address: str, count: int, index: int) -> None:
    link = Link(address, count, index)
    with link.vital():
        if (theirs := link.get("versions").decode()) != _versions():
            raise UserError(
                f"it has {_versions()}, but process 0 has {theirs}. Install the same on every host"
            )
        machine = _load(link, *json.loads(link.get("model")))
        if link.get("fingerprint") != _fingerprint(machine):
            raise UserError(f"its files of {machine.info.name} differ from those of process 0")
    link.put(f"loaded/{index}", b"yes")
    logger.info("Process %d of %d is ready", index, count)
    failed = Follower(link, machine).follow()
    link.close()
    if failed:
        raise UserError("process 0 has stopped with an error, which its own output shows")
    logger.info("Process 0 has stopped")


def _versions() -> str:
    return f"Tinsmith {tinsmith.__version__} with JAX {jax.__version__}"


def _load(link: Link, *model: Any) -> ModelRunner:
    name, device, dtype, config = model
    settings = JaxSettings.from_mapping(config)
    if settings.num_processes != link.count:
        raise UserError(
            f"--num-processes is {link.count}, but process 0 has {settings.num_processes}"
        )
    devices.configure()
    found = jax.device_count(devices.choose_devices(device)[0].platform)
    if (size := math.prod(getattr(settings, key) for key in MESH_KEYS)) != found:
        raise UserError(
            f"{' x '.join(MESH_KEYS)} is {size}, "
            f"but it must be the {found} devices of all the hosts"
        )
    return ModelRunner(name, device, dtype, settings)


def _fingerprint(machine: ModelRunner) -> bytes:
    """Each host reads its own copy, and shards of two models would train with no error."""
    digest = hashlib.blake2b(repr((machine.plan.model, machine.plan.dtype)).encode())
    for path in weight_files(machine.info.name):
        with open(path, "rb") as file:
            size = os.path.getsize(path)
            for start in range(
                0, size, max(size // _SPOTS, _SPOT_BYTES)
            ):  # a fine-tune may change only some layers
                file.seek(start)
                digest.update(file.read(_SPOT_BYTES))
    return digest.digest()
