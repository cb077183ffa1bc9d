"""Opens the JAX backend on tiny models, and counts what it compiles."""

import contextlib

import jax
import numpy as np
import torch

from tests import tiny
from tinsmith.backends.jax.backend import JaxBackend
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.settings import JaxSettings

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
# Overrides of each family's tiny model, so that every feature of a config is in some test.
FAMILIES = {
    "llama3": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 7},
    "qwen3": {"rope_parameters": _YARN, "tie_word_embeddings": True},
    "qwen3_moe": {
        "mlp_only_layers": [1],
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
    },
    "deepseek_v3": {
        "n_routed_experts": 8,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
}


def save_tiny_model(folder, family="llama", dtype="float32", shard="1GB", **overrides):
    """Saves a tiny model whose norm weights are not all 1, since that would hide a missing norm."""
    model = tiny.model(family, **overrides)
    for name, parameter in model.state_dict().items():
        if "norm" in name or "correction" in name:
            parameter += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return folder


def open_jax_backend(folder, device="cpu", dtype="float32", **config):
    settings = JaxSettings.from_mapping(config)
    return JaxBackend(ModelRunner(str(folder), device, dtype, settings), settings)


def sequences(seed, *lengths):
    rng = np.random.default_rng(seed)
    return tiny.supervised(rng, [tiny.tokens(rng, length) for length in lengths])


@contextlib.contextmanager
def compilations():
    """Yields a list that fills with the programs that are compiled or loaded from the cache."""
    names = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
