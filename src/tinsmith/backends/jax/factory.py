"""Opens `--backend jax`, and its workers."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator

from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.core.errors import UserError
from tinsmith.core.options import DevicePlacement, LoadedBackend, ModelOptions
from tinsmith.core.weights import BaseModelInfo, canonical_name


def describe_model(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config and no weights, and refuses what the backend could not run."""
    JaxSettings.from_mapping(options.backend_config)
    _check_installed()
    from tinsmith.backends.jax.model.config import read_config

    info, _ = read_config(canonical_name(options.base_model))
    return info


@contextlib.contextmanager
def open_backend(options: ModelOptions) -> Iterator[LoadedBackend]:
    settings = JaxSettings.from_mapping(options.backend_config)
    _check_installed()
    from tinsmith.backends.jax.backend import JaxBackend
    from tinsmith.backends.jax.inference.sampler import JaxSampler
    from tinsmith.backends.jax.model_runner import ModelRunner

    with contextlib.ExitStack() as stack:
        if options.spans_hosts:
            from tinsmith.backends.jax.multihost import startup

            machine = stack.enter_context(startup.lead(options, settings))
        else:
            machine = ModelRunner(options.base_model, options.device, options.dtype, settings)
        grid = machine.plan.grid
        if grid.platform == "gpu" and options.inference_config.get("colocate"):
            raise UserError(
                "colocate is not offered with --backend jax, "
                "which cannot give a GPU's memory back to vLLM"
            )
        gpus = (
            [device.local_hardware_id for device in grid.mesh.local_devices]
            if grid.platform == "gpu"
            else [None]
        )
        sampler = functools.partial(JaxSampler, machine, settings)
        yield LoadedBackend(
            JaxBackend(machine, settings), sampler, list(map(DevicePlacement.local, gpus))
        )


def work(address: str, count: int, index: int) -> None:
    """Runs `tinsmith worker`, until process 0 stops."""
    JaxSettings.from_mapping(
        {"coordinator_address": address, "num_processes": count}
    )  # checks them
    if index >= count:
        raise UserError(
            f"--process-id must be from 1 to {count - 1} with --num-processes {count}, not {index}"
        )
    _check_installed()
    from tinsmith.backends.jax.multihost import startup

    startup.work(address, count, index)


def _check_installed() -> None:
    if not all(map(importlib.util.find_spec, ("jax", "flax", "optax"))):
        raise UserError(
            "--backend jax needs pip install '.[jax]', or '.[gpu]' or '.[tpu]' for those devices"
        )
