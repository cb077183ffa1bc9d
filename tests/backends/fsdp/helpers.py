"""Opens the fsdp backend on plain processes, and compares it with the single-process one."""

import contextlib
import functools

from tests import tiny
from tests.backends.ray import forked
from tests.backends.torch import torch_helpers
from tests.conformance.backend import assert_same_pass, batch
from tinsmith.backends.fsdp.factory import open_backend
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.ray.factory import open_workers
from tinsmith.backends.torch.loading import load_model
from tinsmith.core.options import ModelOptions


@contextlib.contextmanager
def sharded(folder, device="cpu", dtype="float32", **config):
    options = ModelOptions(str(folder), device, dtype, config, backend="fsdp")
    with forked.instead_of_ray(), open_backend(options) as opened:
        yield opened.backend


@contextlib.contextmanager
def watched(make_rank, folder, **config):
    """Each worker calls `make_rank` with the arguments of an `FsdpRank`."""
    settings, options = FsdpSettings(**config), ModelOptions(str(folder), "cpu", backend="fsdp")
    make = functools.partial(make_rank, str(folder), "float32", settings)
    with open_workers(
        options, make, settings.world_size, settings, launcher=forked.launch
    ) as opened:
        yield opened.backend


def saved(folder, family="llama", **overrides):
    tiny.model(family, **overrides).save_pretrained(folder)
    return folder


def whole(folder, device="cpu", dtype="float32"):
    return load_model(str(folder), device, dtype, language_model_only=True)


def assert_as_one_process(backend, folder):
    """In what it says of the model, and in a pass of LoRA and of full fine-tuning."""
    model = whole(folder)
    assert backend.info == model.info
    assert vars(backend.metadata) == vars(model.metadata)
    data = batch(0, 3) + batch(1, 2)  # two trees, for two replicas
    for rank in (4, 0):
        assert_same_pass(
            backend,
            torch_helpers.backend(model),
            torch_helpers.random_weights(model, rank=rank),
            data,
        )
