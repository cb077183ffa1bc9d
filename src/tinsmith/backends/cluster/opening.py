"""Opens a backend whose `Rank`s run in worker processes."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

from tinsmith.backends.cluster.backend import ClusterBackend
from tinsmith.backends.cluster.group import Launcher
from tinsmith.backends.cluster.rank import Place, Rank
from tinsmith.backends.cluster.ray_group import launch
from tinsmith.backends.cluster.supervisor import Supervisor
from tinsmith.backends.cluster.worker import Recipe
from tinsmith.backends.torch.late_sampler import LateSampler
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.options import ModelOptions, Opened
from tinsmith.core.weights import canonical_name


@contextlib.contextmanager
def open_cluster(
    options: ModelOptions,
    make_rank: Callable[[Place], Rank],
    workers: int,
    sampler_settings: TorchSettings,
    *,
    launcher: Launcher | None = None,
) -> Iterator[Opened]:
    """Each worker calls `make_rank`, which must be picklable. They run on Ray, unless there is a `launcher`."""
    name = canonical_name(options.base_model)
    recipe = Recipe(make_rank, name if os.path.isdir(name) else None, os.getcwd())
    with (launcher or launch)(options, workers) as start, contextlib.closing(Supervisor(start, recipe)) as supervisor:
        backend = ClusterBackend(supervisor)
        yield Opened(
            backend, functools.partial(LateSampler, options, sampler_settings, backend.info), supervisor.crew.seats
        )
