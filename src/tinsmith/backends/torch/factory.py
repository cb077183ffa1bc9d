"""Opens `--backend torch`."""

import contextlib
import functools
from collections.abc import Iterator

from tinsmith.backends.common.pretrained import read_model_info
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.device import choose_device, choose_dtype
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.backends.torch.loading import UNPACKED_AT_LOAD, load_model
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.options import DevicePlacement, LoadedBackend, ModelOptions
from tinsmith.core.weights import BaseModelInfo, canonical_name


def describe_model(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config and no weights, and refuses what the backend could not run."""
    problems = ErrorCollector()
    with problems.collect():
        TorchSettings.from_mapping(options.backend_config)
    with problems.collect():
        choose_dtype(options.dtype, choose_device(options.device))
    problems.raise_if_any()
    return read_model_info(canonical_name(options.base_model), UNPACKED_AT_LOAD)


@contextlib.contextmanager
def open_backend(options: ModelOptions) -> Iterator[LoadedBackend]:
    settings = TorchSettings.from_mapping(options.backend_config)
    model = load_model(
        options.base_model,
        options.device,
        options.dtype,
        language_model_only=options.language_model_only,
    )
    seat = DevicePlacement.local(model.device.index if model.device.type == "cuda" else None)
    yield LoadedBackend(
        TorchBackend(model, settings), functools.partial(TorchSampler, model, settings), [seat]
    )
