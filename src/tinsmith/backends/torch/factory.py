"""Opens `--backend torch`."""

import contextlib
import functools
from collections.abc import Iterator

from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.backends.torch.loading import load_model
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.options import ModelOptions, Opened, Seat


@contextlib.contextmanager
def open_backend(options: ModelOptions) -> Iterator[Opened]:
    settings = TorchSettings.from_mapping(options.backend_config)
    model = load_model(
        options.base_model, options.device, options.dtype, language_model_only=options.language_model_only
    )
    seat = Seat.here(model.device.index if model.device.type == "cuda" else None)
    yield Opened(TorchBackend(model, settings), functools.partial(TorchSampler, model, settings), [seat])
