"""Opens `--backend jax` and its workers. JAX itself is imported only once it is needed."""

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
    """Loads the model, on this host alone or as process 0 of several."""
    settings = JaxSettings.from_mapping(options.backend_config)
    _check_installed()
    from tinsmith.backends.jax.backend import JaxBackend
    from tinsmith.backends.jax.inference.sampler import JaxSampler
    from tinsmith.backends.jax.model_runner import ModelRunner

    with contextlib.ExitStack() as stack:
        if options.spans_hosts:
            from tinsmith.backends.jax.multihost import startup

            runner = stack.enter_context(startup.open_leader(options, settings))
        else:
            runner = ModelRunner(options.base_model, options.device, options.dtype, settings)
        mesh = runner.static.mesh
        gpus = [None]
        if mesh.platform == "gpu":
            if options.inference_config.get("colocate"):
                raise UserError(
                    "colocate is not offered with --backend jax, "
                    "which cannot give a GPU's memory back to vLLM"
                )
            gpus = [device.local_hardware_id for device in mesh.local_devices]
        sampler = functools.partial(JaxSampler, runner, settings)
        yield LoadedBackend(
            JaxBackend(runner, settings), sampler, list(map(DevicePlacement.local, gpus))
        )


def work(address: str, count: int, index: int) -> None:
    """Runs `tinsmith worker` as process `index` of `count`, until process 0 stops."""
    JaxSettings.from_mapping(
        {"coordinator_address": address, "num_processes": count}
    )  # checks them
    if index >= count:
        raise UserError(
            f"--process-id must be from 1 to {count - 1} with --num-processes {count}, not {index}"
        )
    _check_installed()
    from tinsmith.backends.jax.multihost import startup

    startup.run_follower(address, count, index)


def _check_installed() -> None:
    if not all(importlib.util.find_spec(module) for module in ("jax", "flax", "optax")):
        raise UserError(
            "--backend jax needs pip install '.[jax]', or '.[gpu]' or '.[tpu]' for those devices"
        )
