"""Opens `--backend torch`."""

import contextlib
import functools
import os
from collections.abc import Iterator

import torch

from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.loading import load_model
from tinsmith.backends.torch.sampler import TorchSampler
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.options import ModelOptions, Opened, Seat


@contextlib.contextmanager
def open_backend(options: ModelOptions) -> Iterator[Opened]:
    settings = TorchSettings.from_mapping(options.backend_config)
    model = load_model(
        options.base_model, options.device, options.dtype, language_model_only=options.language_model_only
    )
    seat = Seat(None, _visible_name(model.device))
    yield Opened(TorchBackend(model, settings), functools.partial(TorchSampler, model, settings), [seat])


def _visible_name(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[device.index].strip() if visible else str(device.index)
