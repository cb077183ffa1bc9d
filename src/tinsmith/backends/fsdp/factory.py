"""Opens `--backend fsdp`."""

import functools
from contextlib import AbstractContextManager

from tinsmith.backends.fsdp.rank import FsdpRank
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.ray.factory import describe_for_workers, open_workers
from tinsmith.core.options import LoadedBackend, ModelOptions
from tinsmith.core.weights import BaseModelInfo, canonical_name


def describe_model(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config and no weights, and refuses what the backend could not run."""
    FsdpSettings.from_mapping(options.backend_config)
    return describe_for_workers(options)


def open_backend(options: ModelOptions) -> AbstractContextManager[LoadedBackend]:
    """Starts the workers, each of which loads its shards of the base model."""
    settings = FsdpSettings.from_mapping(options.backend_config)
    name = canonical_name(options.base_model)
    make_rank = functools.partial(FsdpRank, name, options.dtype, settings)
    return open_workers(options, make_rank, settings.world_size, settings)
