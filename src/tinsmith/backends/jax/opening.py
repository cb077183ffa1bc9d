"""Opens `--backend jax`."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator

from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions, Opened, Seat


@contextlib.contextmanager
def open_backend(options: ModelOptions) -> Iterator[Opened]:
    settings = JaxSettings.from_mapping(options.backend_config)
    if not all(map(importlib.util.find_spec, ("jax", "flax", "optax"))):
        raise UserError("--backend jax needs pip install '.[jax]', or '.[gpu]' or '.[tpu]' for those devices")
    if (settings.num_processes or 1) > 1:
        raise UserError("num_processes is more than 1, but the jax backend runs on one host")
    from tinsmith.backends.jax.backend import JaxBackend
    from tinsmith.backends.jax.machine import Machine
    from tinsmith.backends.jax.sampling.sampler import JaxSampler

    machine = Machine(options.base_model, options.device, options.dtype, settings)
    grid = machine.plan.grid
    if grid.platform == "gpu" and options.inference_config.get("colocate"):
        raise UserError("colocate is not offered with --backend jax, which cannot give a GPU's memory back to vLLM")
    gpus = [device.local_hardware_id for device in grid.mesh.local_devices] if grid.platform == "gpu" else [None]
    sampler = functools.partial(JaxSampler, machine, settings)
    yield Opened(JaxBackend(machine, settings), sampler, list(map(Seat.here, gpus)))
