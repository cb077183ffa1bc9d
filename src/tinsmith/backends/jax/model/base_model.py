"""The base model's weights on the devices, and the forward pass through its layers.

Each layer is a call of the same jitted function. So compiling takes as long for 60 layers as for
one, and no layer's weights are copied out of a stack, as they would be in a scan.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.jax import devices
from tinsmith.backends.jax.model.attention import AttentionFn
from tinsmith.backends.jax.model.decoder import DecoderLayer, EmbeddingAndHeads, value_head_specs
from tinsmith.backends.jax.model.loading import WeightReader
from tinsmith.backends.jax.model.scope import Scope, ShapeRecorder, StaticConfig, WeightSpec
from tinsmith.backends.jax.settings import MESH_KEYS
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.training import Array

Tensors: TypeAlias = dict[str, jax.Array]
# A model's weights, or anything with their shapes. There is a dict for each layer, with names
# relative to that layer, and a last one for `EmbeddingAndHeads`.
Params: TypeAlias = list[Tensors]
EMBEDDING_AND_HEADS = -1  # the index of that last dict

_LAYER_PREFIX = "model.layers."


class JaxBaseModel:
    """The frozen base weights, which every trained model and the sampler share.

    A trained model is a `Params` of overrides: LoRA factors, or its own copy of every weight.
    """

    def __init__(self, name: str, static: StaticConfig) -> None:
        """Loads the model. Raises `UserError` if its files are bad or it does not fit."""
        self.static = static
        config = static.config
        # The modules are built only so that the recorder sees which weights they ask for.
        recorder = ShapeRecorder(static)
        for layer, is_moe in enumerate(config.is_moe_layer):
            DecoderLayer(recorder[f"{_LAYER_PREFIX}{layer}"], is_moe=is_moe)
        EmbeddingAndHeads(recorder)
        base_specs = recorder.base_specs
        self.specs = base_specs | recorder.lora_specs | value_head_specs(config.hidden_size)
        trainable_shapes = {
            key: spec.checkpoint_shape for key, spec in base_specs.items() if spec.trainable
        }
        self.metadata = ModelMetadata(
            recorder.targets, trainable_shapes, config.hidden_size, config.eos_tokens
        )

        self._check_memory(name, base_specs)  # before a download, which can take an hour
        self.params = self.empty_params()
        with translate_load_errors(name):
            reader = WeightReader(name, tie_word_embeddings=config.tie_word_embeddings)
            for key, spec in base_specs.items():
                read_shard = functools.partial(reader.read, key, spec.shape)
                self._add_tensor(self.params, key, spec.shape, spec.dtype(static.dtype), read_shard)

    def empty_params(self) -> Params:
        """Returns `Params` with no tensors. As overrides, they stand for the base model itself."""
        return [{} for _ in range(self.static.config.num_layers + 1)]

    def trainable_params(self) -> Params:
        """Returns the base weights that full fine-tuning trains, without copying them."""
        params = self.empty_params()
        for name in self.metadata.parameters:
            layer, local_name = split_name(name)
            params[layer][local_name] = self.params[layer][local_name]
        return params

    def upload(self, params: Params, arrays: Mapping[str, Array], *, for_training: bool) -> None:
        """Copies host arrays into `params`: in fp32 for training, and else in the compute dtype."""
        for name, array in arrays.items():
            spec = self.specs[name]
            reshaped = array.reshape(spec.device_shape(array.shape))
            dtype = "float32" if for_training else spec.dtype(self.static.dtype)
            self._add_tensor(params, name, reshaped.shape, dtype, reshaped.__getitem__)

    def named_tensors(self, params: Params) -> Iterator[tuple[str, jax.Array]]:
        """Yields each tensor with its full Hugging Face name."""
        for layer, tensors in enumerate(params):
            is_layer = layer < self.static.config.num_layers
            prefix = f"{_LAYER_PREFIX}{layer}." if is_layer else ""
            for local_name, tensor in tensors.items():
                yield prefix + local_name, tensor

    def elements_per_device(self, checkpoint_shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Returns how many elements of these tensors each device would hold."""
        total = 0
        for name, checkpoint_shape in checkpoint_shapes.items():
            spec = self.specs[name]
            shape = spec.device_shape(checkpoint_shape)
            sharding = self.static.mesh.storage_sharding(shape, spec.axes)
            total += math.prod(sharding.shard_shape(shape))
        return total

    def layer_tensors(self, overrides: Params, layer: int) -> Tensors:
        """Returns the tensors that a layer, or `EMBEDDING_AND_HEADS`, runs on for one model."""
        return self.params[layer] | overrides[layer]

    def forward(
        self,
        overrides: Params,
        tokens: jax.Array,
        positions: jax.Array,
        attention_fn: AttentionFn,
        caches: Sequence[Any],
    ) -> tuple[jax.Array, list[Any]]:
        """Returns the last layer's output, [tokens, hidden_size], and each layer's updated cache.

        The `caches` that are passed in are donated, and must not be used again.
        """
        embedding_tensors = self.layer_tensors(overrides, EMBEDDING_AND_HEADS)
        hidden_states, cos_sin = embed(self.static, embedding_tensors, tokens, positions)
        new_caches = []
        for layer, is_moe in enumerate(self.static.config.is_moe_layer):
            tensors = self.layer_tensors(overrides, layer)
            hidden_states, cache = run_layer(
                self.static, is_moe, tensors, hidden_states, cos_sin, attention_fn, caches[layer]
            )
            new_caches.append(cache)
        return hidden_states, new_caches

    def _check_memory(self, name: str, specs: Mapping[str, WeightSpec]) -> None:
        needed = 0
        for key, spec in specs.items():
            itemsize = np.dtype(spec.dtype(self.static.dtype)).itemsize
            needed += self.elements_per_device({key: spec.checkpoint_shape}) * itemsize
        free = devices.free_memory(self.static.mesh.local_devices)
        if needed > free:
            raise UserError(
                f"{name} takes {needed / 1e9:.1f} GB of each device in {self.static.dtype}, "
                f"but {free / 1e9:.1f} GB are free. Shard it over more devices with "
                f"{', '.join(MESH_KEYS)} in --backend-config; see docs/jax.md"
            )

    def _add_tensor(
        self,
        params: Params,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        read_shard: Callable[[Any], Array],
    ) -> None:
        def copy_shard(index: Any) -> Array:
            # Without a copy, a CPU device would share the memory of an array that may change.
            return np.array(read_shard(index), dtype, order="C")

        sharding = self.static.mesh.storage_sharding(shape, self.specs[name].axes)
        layer, local_name = split_name(name)
        params[layer][local_name] = jax.make_array_from_callback(shape, sharding, copy_shard)


def split_name(name: str) -> tuple[int, str]:
    """Returns where a tensor is in `Params`: the index of its dict, and its name there."""
    if not name.startswith(_LAYER_PREFIX):
        return EMBEDDING_AND_HEADS, name
    layer, _, local_name = name.removeprefix(_LAYER_PREFIX).partition(".")
    return int(layer), local_name


@functools.partial(jax.jit, static_argnums=0)
def embed(
    static: StaticConfig, tensors: Tensors, tokens: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Runs `EmbeddingAndHeads.embed` on these tensors."""
    return EmbeddingAndHeads(Scope(static, tensors)).embed(tokens, positions)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache")
def run_layer(
    static: StaticConfig,
    is_moe: bool,
    tensors: Tensors,
    hidden_states: jax.Array,
    cos_sin: jax.Array,
    attention_fn: AttentionFn,
    cache: Any,
) -> tuple[jax.Array, Any]:
    """Runs a `DecoderLayer` on one layer's tensors. The `cache` is donated."""
    layer = DecoderLayer(Scope(static, tensors), is_moe=is_moe)
    return layer(hidden_states, cos_sin, attention_fn, cache)
