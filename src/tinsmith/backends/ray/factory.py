"""Opens a backend whose `Rank`s run in worker processes."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence

import torch

from tinsmith.backends.common.pretrained import (
    DEQUANTISED_AT_LOAD,
    read_model_info,
    translate_load_errors,
)
from tinsmith.backends.common.stored_tensors import list_tensors
from tinsmith.backends.ray.actors import launch_on_ray
from tinsmith.backends.ray.backend import RayBackend
from tinsmith.backends.ray.launcher import Launcher
from tinsmith.backends.ray.rank import Rank, RankInfo
from tinsmith.backends.ray.recovery import WorkerSupervisor
from tinsmith.backends.ray.worker import WorkerConfig
from tinsmith.backends.torch.device import choose_dtype
from tinsmith.backends.torch.inference.lazy_sampler import LazySampler
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.options import DevicePlacement, LoadedBackend, ModelOptions
from tinsmith.core.weights import BaseModelInfo, canonical_name

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_workers(
    options: ModelOptions,
    make_rank: Callable[[RankInfo], Rank],
    world_size: int,
    sampler_settings: TorchSettings,
    *,
    launcher: Launcher | None = None,
) -> Iterator[LoadedBackend]:
    """Starts `world_size` workers, and yields the backend that drives them.

    Each worker calls `make_rank`, which must be picklable. The workers run on Ray, unless another
    `launcher` is given.
    """
    name = describe_for_workers(options).name
    if os.path.isdir(name):
        with translate_load_errors(name):
            list_tensors(name)
    # The workers' own log lines arrive only when they have loaded the model.
    logger.info("Starting %d worker(s) for %s", world_size, name)
    config = WorkerConfig(make_rank, name, os.getcwd())
    launcher = launcher or launch_on_ray
    with (
        launcher(options, world_size) as start_processes,
        contextlib.closing(WorkerSupervisor(start_processes, config)) as supervisor,
    ):
        placements = supervisor.workers.placements
        sampler_gpu = spare_gpu(placements)
        shares_device = not (sampler_gpu or options.inference_config)
        backend = RayBackend(supervisor, shares_device=shares_device)
        sampler_options = dataclasses.replace(options, device=sampler_gpu or options.device)
        make_sampler = functools.partial(
            LazySampler,
            sampler_options,
            sampler_settings,
            backend.info,
            shares_device=shares_device,
        )
        yield LoadedBackend(backend, make_sampler, placements)


def spare_gpu(placements: Sequence[DevicePlacement]) -> str | None:
    """Returns a GPU of this machine that no worker has, or None. Workers on CPUs give None."""
    used_gpus = {placement.gpu for placement in placements}
    if None in used_gpus:
        return None
    for index in range(torch.cuda.device_count()):
        if DevicePlacement.local(index).gpu not in used_gpus:
            return f"cuda:{index}"
    return None


def describe_for_workers(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config, and raises for the problems that show before Ray starts."""
    choose_dtype(options.dtype, torch.device("cpu"))
    return read_model_info(canonical_name(options.base_model), DEQUANTISED_AT_LOAD)
