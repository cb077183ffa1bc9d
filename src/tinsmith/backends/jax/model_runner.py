"""The one object that touches the devices."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tinsmith.backends.common.host_memory import keep_freed_memory
from tinsmith.backends.jax import devices
from tinsmith.backends.jax.inference import lora_slots
from tinsmith.backends.jax.inference.batching import StepBatch
from tinsmith.backends.jax.inference.kv_cache import BatchRows, JaxKVCache, SampledRows
from tinsmith.backends.jax.inference.sampling import SamplingInputs
from tinsmith.backends.jax.mesh import JaxMesh
from tinsmith.backends.jax.model.base_model import JaxBaseModel, Params
from tinsmith.backends.jax.model.config import read_config
from tinsmith.backends.jax.model.scope import StaticConfig
from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.backends.jax.training import optimizer
from tinsmith.backends.jax.training.micro_batch import JaxMicroBatch
from tinsmith.backends.jax.training.sharded_jit import copy_to_fp32, zeros_like
from tinsmith.core.training import AdamParams, Array
from tinsmith.core.weights import canonical_name
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult
from tinsmith.packing.static_shapes import HeadChunk, PaddedPacks

logger = logging.getLogger(__name__)

_key_numbers = itertools.count()


def new_key(kind: str) -> str:
    """Returns a key for the `ModelRunner` that has never been used."""
    return f"{kind}/{next(_key_numbers)}"


class ModelRunner:
    """Holds everything that is on the devices, and runs the programs.

    Its methods take and return host values. What stays on the devices (`Params`, a KV cache or a
    micro-batch) is referred to by a string key that the caller chooses. It makes no decisions, so
    the same calls in the same order have the same effect in every process of a mesh. Its public
    attributes only describe the model.
    """

    def __init__(self, name: str, device: str, dtype: str, settings: JaxSettings) -> None:
        devices.configure_jax()
        available_devices = devices.choose_devices(device)
        dtype = devices.choose_dtype(dtype, available_devices[0])
        self.info, config = read_config(canonical_name(name))
        mesh = JaxMesh.create(available_devices, settings, config)
        logger.info(
            "Loading %s on %d of %d %s devices in %s",
            name,
            mesh.size,
            len(available_devices),
            mesh.platform,
            dtype,
        )
        self.static = StaticConfig(config, mesh, dtype)
        self._model = JaxBaseModel(self.info.name, self.static)
        self._objects: dict[str, Any] = {}  # by key
        self.metadata = self._model.metadata
        if mesh.on_cpu:
            keep_freed_memory()

    def free_memory(self) -> int:
        """Returns the bytes that each device could allocate now."""
        return devices.free_memory(self.static.mesh.local_devices)

    def elements_per_device(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        return self._model.elements_per_device(shapes)

    def upload(self, key: str, arrays: Mapping[str, Array], *, for_training: bool) -> None:
        """Adds tensors to the `Params` under `key`, which is created if need be."""
        params = self._objects.setdefault(key, self._model.empty_params())
        self._model.upload(params, arrays, for_training=for_training)

    def drop(self, *keys: str) -> None:
        """Frees the objects under these keys. A key that has none is ignored."""
        for key in keys:
            self._objects.pop(key, None)

    # Sampling: see `JaxKVCache` and `lora_slots`. `weights` is the key of `Params` or of LoRA
    # slots.

    def create_kv_cache(self, key: str, capacity: int, max_step_rows: int) -> None:
        self._objects[key] = JaxKVCache(self._model, capacity, max_step_rows)

    def run_batch(
        self, cache: str, weights: str, rows: BatchRows, tokens: Array, batch: StepBatch
    ) -> None:
        self._kv_cache(cache).run_batch(self._objects[weights], rows, tokens, batch)

    def sample(
        self, cache: str, weights: str, rows: BatchRows, inputs: SamplingInputs, top_logprobs: int
    ) -> SampledRows:
        return self._kv_cache(cache).sample(self._objects[weights], rows, inputs, top_logprobs)

    def prompt_logprobs(
        self, cache: str, weights: str, rows: BatchRows, query: LogprobQuery
    ) -> LogprobResult:
        return self._kv_cache(cache).prompt_logprobs(self._objects[weights], rows, query)

    def create_lora_slots(self, key: str, total_rank: int) -> None:
        self._objects[key] = lora_slots.create(self._model, total_rank)

    def load_lora_slot(self, key: str, adapter: str, start: int, rank: int) -> None:
        lora_slots.load(self._objects[key], self._objects[adapter], start, rank)

    # A train state's buffers, which are `Params`. Each call returns once its result exists.

    def download(self, key: str, *, copy: bool) -> dict[str, Array]:
        """Returns tensors in their device shapes.

        Without `copy`, they last until the next update.
        """
        arrays = {}
        for name, tensor in self._model.named_tensors(self._objects[key]):
            array = self.static.mesh.to_host_uncached(tensor)
            arrays[name] = array.copy() if copy else array
        return arrays

    def copy_base_weights(self, key: str) -> None:
        """Stores an fp32 copy of the weights that full fine-tuning trains."""
        self._store(key, [copy_to_fp32(tensors) for tensors in self._model.trainable_params()])

    def zeros(self, key: str, *, like: str) -> None:
        self._store(key, [zeros_like(tensors) for tensors in self._objects[like]])

    def accumulate(self, key: str, *, into: str) -> None:
        """Adds one buffer to another, which need not exist yet, and frees the first.

        A failure leaves `into` as it was.
        """
        params = self._objects.pop(key)
        if into in self._objects:
            params = optimizer.add_in_place(params, self._objects[into])
        self._store(into, params)

    def norm(self, key: str) -> float:
        return optimizer.global_norm(self.static.mesh, self._objects[key])

    def adamw(
        self, keys: Sequence[str], gradient: str, params: AdamParams, steps: int, grad_scale: float
    ) -> None:
        """Takes an AdamW step. `keys` are those of the weights and of the two moments."""
        buffers = [self._objects[key] for key in keys]
        optimizer.adamw(
            self.static.mesh, buffers, self._objects[gradient], params, steps, grad_scale
        )
        jax.block_until_ready(buffers)

    def wait(self, key: str) -> None:
        """Waits for a buffer, and raises whatever went wrong in computing it."""
        jax.block_until_ready(self._objects[key])

    # A training micro-batch: see `JaxMicroBatch`.

    def begin_micro_batch(
        self, key: str, weights: str, lora_scale: float, packs: PaddedPacks
    ) -> None:
        self._objects[key] = JaxMicroBatch(self._model, self._objects[weights], lora_scale, packs)

    def forward_layer(self, key: str, layer: int, *, needs_backward: bool, recompute: bool) -> None:
        self._micro_batch(key).forward_layer(
            layer, needs_backward=needs_backward, recompute=recompute
        )

    def forward_head(
        self, key: str, names: tuple[str, ...], chunks: Sequence[HeadChunk]
    ) -> list[dict[str, Array]]:
        return self._micro_batch(key).forward_head(names, chunks)

    def backward_head(
        self, key: str, gradient: str, chunks: Sequence[tuple[HeadChunk, Mapping[str, Array]]]
    ) -> None:
        self._micro_batch(key).backward_head(self._objects[gradient], chunks)

    def backward_layer(self, key: str, gradient: str, layer: int) -> None:
        self._micro_batch(key).backward_layer(self._objects[gradient], layer)

    def backward_embedding(self, key: str, gradient: str) -> None:
        self._micro_batch(key).backward_embedding(self._objects[gradient])

    def _kv_cache(self, key: str) -> JaxKVCache:
        cache: JaxKVCache = self._objects[key]
        return cache

    def _micro_batch(self, key: str) -> JaxMicroBatch:
        micro_batch: JaxMicroBatch = self._objects[key]
        return micro_batch

    def _store(self, key: str, params: Params) -> None:
        self._objects[key] = jax.block_until_ready(params)
