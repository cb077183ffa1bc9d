"""Opens `--backend torch`."""

import contextlib
import functools
from collections.abc import Iterator

from tinsmith.backends.common.pretrained import read_model_info
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.device import choose_device, choose_dtype
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.backends.torch.loading import DEQUANTISED_AT_LOAD, load_model
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.options import DevicePlacement, LoadedBackend, ModelOptions
from tinsmith.core.weights import BaseModelInfo, canonical_name


def describe_model(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config and no weights, and refuses what the backend could not run."""
    errors = ErrorCollector()
    with errors.collect():
        TorchSettings.from_mapping(options.backend_config)
    with errors.collect():
        choose_dtype(options.dtype, choose_device(options.device))
    errors.raise_if_any()
    return read_model_info(canonical_name(options.base_model), DEQUANTISED_AT_LOAD)


@contextlib.contextmanager
def open_backend(options: ModelOptions) -> Iterator[LoadedBackend]:
    """Loads the model, and yields a backend whose sampler shares it."""
    settings = TorchSettings.from_mapping(options.backend_config)
    model = load_model(
        options.base_model,
        options.device,
        options.dtype,
        language_model_only=options.language_model_only,
    )
    gpu_index = model.device.index if model.device.type == "cuda" else None
    placement = DevicePlacement.local(gpu_index)
    create_sampler = functools.partial(TorchSampler, model, settings)
    yield LoadedBackend(TorchBackend(model, settings), create_sampler, [placement])
