"""Opens a backend whose `Rank`s run in worker processes."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence

import torch

from tinsmith.backends.common.pretrained import read_model_info, translate_load_errors
from tinsmith.backends.ray.actors import launch
from tinsmith.backends.ray.backend import ClusterBackend
from tinsmith.backends.ray.launcher import Launcher
from tinsmith.backends.ray.rank import Place, Rank
from tinsmith.backends.ray.recovery import Supervisor
from tinsmith.backends.ray.shard_reader import check_files
from tinsmith.backends.ray.worker import Recipe
from tinsmith.backends.torch.device import choose_dtype
from tinsmith.backends.torch.inference.lazy_sampler import LazySampler
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.options import DevicePlacement, LoadedBackend, ModelOptions
from tinsmith.core.weights import BaseModelInfo, canonical_name

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_cluster(
    options: ModelOptions,
    make_rank: Callable[[Place], Rank],
    workers: int,
    sampler_settings: TorchSettings,
    *,
    launcher: Launcher | None = None,
) -> Iterator[LoadedBackend]:
    """Each worker calls `make_rank`, which must be picklable. They run on Ray, unless there is a `launcher`."""
    name = describe_for_workers(options).name
    if os.path.isdir(name):
        with translate_load_errors(name):
            check_files(name)
    logger.info(
        "Starting %d worker(s) for %s", workers, name
    )  # their own lines come only when they have loaded it
    recipe = Recipe(make_rank, name, os.getcwd())
    with (
        (launcher or launch)(options, workers) as start,
        contextlib.closing(Supervisor(start, recipe)) as supervisor,
    ):
        seats = supervisor.workers.seats
        spare = spare_gpu(seats)
        shares_device = not (spare or options.inference_config)
        backend = ClusterBackend(supervisor, shares_device=shares_device)
        sampling = dataclasses.replace(options, device=spare or options.device)
        sampler = functools.partial(
            LazySampler, sampling, sampler_settings, backend.info, shares_device=shares_device
        )
        yield LoadedBackend(backend, sampler, seats)


def spare_gpu(seats: Sequence[DevicePlacement]) -> str | None:
    """A GPU of this machine that no worker has, if the workers are on GPUs."""
    taken = {seat.gpu for seat in seats}
    gpus = range(0) if None in taken else range(torch.cuda.device_count())
    return next(
        (f"cuda:{gpu}" for gpu in gpus if DevicePlacement.local(gpu).gpu not in taken), None
    )


def describe_for_workers(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config, and refuses what can be refused before Ray and the workers start."""
    choose_dtype(options.dtype, torch.device("cpu"))
    return read_model_info(canonical_name(options.base_model))
