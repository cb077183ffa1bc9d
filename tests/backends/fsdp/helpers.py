"""Opens the fsdp backend on forked workers, and compares it with the single-process one."""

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
def open_fsdp(folder, device="cpu", dtype="float32", **config):
    options = ModelOptions(str(folder), device, dtype, config, backend="fsdp")
    with forked.instead_of_ray(), open_backend(options) as loaded:
        yield loaded.backend


@contextlib.contextmanager
def open_fsdp_with_rank(make_rank, folder, **config):
    """Has each worker call `make_rank` in place of `FsdpRank`, with the same arguments."""
    settings = FsdpSettings(**config)
    options = ModelOptions(str(folder), "cpu", backend="fsdp")
    make = functools.partial(make_rank, str(folder), "float32", settings)
    with open_workers(
        options, make, settings.world_size, settings, launcher=forked.launch
    ) as loaded:
        yield loaded.backend


def save_tiny_model(folder, family="llama", **overrides):
    tiny.model(family, **overrides).save_pretrained(folder)
    return folder


def load_unsharded(folder, device="cpu", dtype="float32"):
    return load_model(str(folder), device, dtype, language_model_only=True)


def assert_as_one_process(backend, folder):
    """Compares the metadata, and a `forward_backward` of LoRA and of full fine-tuning."""
    model = load_unsharded(folder)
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
