"""Opens `--backend megatron`."""

import functools
import importlib.util
from contextlib import AbstractContextManager

from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.backends.ray.factory import describe_for_workers, open_workers
from tinsmith.backends.ray.rank import Rank, RankInfo
from tinsmith.backends.torch.meta_model import read_config
from tinsmith.core.errors import UserError
from tinsmith.core.options import LoadedBackend, ModelOptions
from tinsmith.core.weights import BaseModelInfo, canonical_name


def describe_model(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config and no weights, and refuses what the backend could not run."""
    _checked_settings(options)
    return describe_for_workers(options)


def open_backend(options: ModelOptions) -> AbstractContextManager[LoadedBackend]:
    """Starts the workers, after refusing any model or sizes that the backend cannot run."""
    settings = _checked_settings(options)
    name = canonical_name(options.base_model)
    make_rank = functools.partial(_make_rank, name, options.dtype, settings)
    return open_workers(options, make_rank, settings.world_size, settings)


def _checked_settings(options: ModelOptions) -> MegatronSettings:
    settings = MegatronSettings.from_mapping(options.backend_config)
    name = canonical_name(options.base_model)
    _check_installed()
    with translate_load_errors(name):
        config = read_config(name)
    settings.check_model(name, config)
    return settings


def _make_rank(name: str, dtype: str, settings: MegatronSettings, rank_info: RankInfo) -> Rank:
    _check_installed()
    from tinsmith.backends.megatron.rank import MegatronRank  # only workers import megatron-core

    return MegatronRank(name, dtype, settings, rank_info)


def _check_installed() -> None:
    if importlib.util.find_spec("megatron") is None:
        raise UserError(
            "--backend megatron needs megatron-core on every node. In Tinsmith's folder, "
            "run pip install '.[megatron]'"
        )
