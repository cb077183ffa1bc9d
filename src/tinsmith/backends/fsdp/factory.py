"""Opens `--backend fsdp`."""

import functools
from contextlib import AbstractContextManager

from tinsmith.backends.fsdp.rank import FsdpRank
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.ray.factory import describe_for_workers, open_cluster
from tinsmith.core.options import LoadedBackend, ModelOptions
from tinsmith.core.weights import BaseModelInfo, canonical_name


def describe_model(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config and no weights, and refuses what the backend could not run."""
    FsdpSettings.from_mapping(options.backend_config)
    return describe_for_workers(options)


def open_backend(options: ModelOptions) -> AbstractContextManager[LoadedBackend]:
    settings = FsdpSettings.from_mapping(options.backend_config)
    make_rank = functools.partial(
        FsdpRank, canonical_name(options.base_model), options.dtype, settings
    )
    return open_cluster(options, make_rank, settings.world_size, settings)
