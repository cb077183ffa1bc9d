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
from tinsmith.core.options import ModelOptions, Opened, Seat
from tinsmith.core.problems import Problems
from tinsmith.core.weights import BaseModelInfo, canonical_name


def describe_model(options: ModelOptions) -> BaseModelInfo:
    """Reads the model's config and no weights, and refuses what the backend could not run."""
    problems = Problems()
    with problems.caught():
        TorchSettings.from_mapping(options.backend_config)
    with problems.caught():
        choose_dtype(options.dtype, choose_device(options.device))
    problems.raise_any()
    return read_model_info(canonical_name(options.base_model), UNPACKED_AT_LOAD)


@contextlib.contextmanager
def open_backend(options: ModelOptions) -> Iterator[Opened]:
    settings = TorchSettings.from_mapping(options.backend_config)
    model = load_model(
        options.base_model,
        options.device,
        options.dtype,
        language_model_only=options.language_model_only,
    )
    seat = Seat.here(model.device.index if model.device.type == "cuda" else None)
    yield Opened(
        TorchBackend(model, settings), functools.partial(TorchSampler, model, settings), [seat]
    )
