"""Opens `--backend torch`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import torch

from tinsmith.backends.common.pretrained import (
    DEQUANTISED_AT_LOAD,
    READABLE_QUANTIZATIONS,
    read_model_info,
    translate_load_errors,
)
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.device import choose_device, choose_dtype
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.backends.torch.loading import construction_lock, load_model
from tinsmith.backends.torch.memory_pool import memory_pool
from tinsmith.backends.torch.meta_model import build_meta_model, read_config
from tinsmith.backends.torch.quantization.library import check_installed
from tinsmith.backends.torch.quantization.plan import is_four_bit, quantized_parameters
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
    return _read_info(options)


def _read_info(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config, and refuses a quantisation that these options cannot run."""
    name = canonical_name(options.base_model)
    supported = DEQUANTISED_AT_LOAD if options.inference_config else READABLE_QUANTIZATIONS
    info = read_model_info(name, supported)
    with construction_lock, translate_load_errors(name):
        if not is_four_bit(read_config(name), options.quantization):
            return info
        check_installed()
        quantized_parameters(build_meta_model(name, torch.bfloat16), options.quantization)
    return dataclasses.replace(info, is_four_bit=True)


@contextlib.contextmanager
def open_backend(options: ModelOptions) -> Iterator[LoadedBackend]:
    """Loads the model, and yields a backend whose sampler shares it."""
    settings = TorchSettings.from_mapping(options.backend_config)
    _read_info(options)  # What it refuses is refused before any download.
    # The KV cache of a base model that was loaded earlier may have filled the device.
    with memory_pool(choose_device(options.device)).vacated():
        model = load_model(
            options.base_model,
            options.device,
            options.dtype,
            quantization=options.quantization,
            language_model_only=options.language_model_only,
        )
    gpu_index = model.device.index if model.device.type == "cuda" else None
    placement = DevicePlacement.local(gpu_index)
    create_sampler = functools.partial(TorchSampler, model, settings)
    yield LoadedBackend(TorchBackend(model, settings), create_sampler, [placement])
