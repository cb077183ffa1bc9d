"""One micro-batch on the devices: forward a layer at a time, through the head, and backward.

Each layer's forward and backward passes are separate jitted calls, so that the caller can let the
sampler run between them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.model.base_model import (
    EMBEDDING_AND_HEADS,
    JaxBaseModel,
    Params,
    Tensors,
    embed,
)
from tinsmith.backends.jax.model.decoder import DecoderLayer
from tinsmith.backends.jax.model.layers import SAVED_FOR_BACKWARD
from tinsmith.backends.jax.model.scope import LORA_SCALE, Scope, StaticConfig
from tinsmith.backends.jax.training import head
from tinsmith.backends.jax.training.sharded_jit import update_in_place, zeros_like
from tinsmith.backends.jax.training.tree_attention import TreeMask, tree_attention
from tinsmith.core.training import Array
from tinsmith.packing.static_shapes import HeadChunk, PaddedPacks


class LayerInputs(NamedTuple):
    """The arrays that one layer's forward pass reads."""

    base: Tensors  # the base model's weights, and `LORA_SCALE`
    trained: Tensors  # LoRA factors, or full weights that replace those in `base`
    hidden_states: jax.Array  # [tokens, hidden_size]
    cos_sin: jax.Array
    mask: TreeMask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerVjp:
    """A layer's VJP function, without those of its residuals that are the layer's own inputs.

    A jitted function that returned its inputs would copy them, and they include the weights.
    """

    activations: list[jax.Array]  # the other residuals
    # For each residual, its index among the inputs' leaves followed by `activations`.
    residual_indices: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    treedef: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def strip_inputs(cls, vjp: Callable[..., Any], inputs: LayerInputs) -> "LayerVjp":
        """Keeps what `apply` needs to rebuild `vjp`, a result of `jax.vjp`, from `inputs`."""
        residuals, treedef = jax.tree.flatten(vjp)
        input_leaves = jax.tree.leaves(inputs)
        input_ids = {id(leaf) for leaf in input_leaves}
        activations_by_id = {id(leaf): leaf for leaf in residuals if id(leaf) not in input_ids}
        activations = list(activations_by_id.values())
        index_by_id = {id(leaf): index for index, leaf in enumerate(input_leaves + activations)}
        return cls(activations, tuple(index_by_id[id(leaf)] for leaf in residuals), treedef)

    def apply(self, inputs: LayerInputs, grad_output: jax.Array) -> Any:
        """Returns the gradients of the layer's trained tensors and of its input hidden states."""
        leaves = jax.tree.leaves(inputs) + self.activations
        vjp = jax.tree.unflatten(self.treedef, [leaves[index] for index in self.residual_indices])
        return vjp(grad_output)


class JaxMicroBatch:
    """The activations of one pack for each replica.

    Call the public methods in the order in which they are defined here.
    """

    def __init__(
        self, model: JaxBaseModel, trained: Params, lora_scale: float, packs: PaddedPacks
    ) -> None:
        """Sends the packs to the devices and embeds them."""
        self._static = model.static
        scale = {LORA_SCALE: self._static.mesh.to_device(np.full((1, 1), lora_scale, np.float32))}
        self._base = [tensors | scale for tensors in model.params]
        self._trained = trained
        on_device = self._to_device(packs)
        self._tokens = on_device.tokens
        self._positions = on_device.positions
        self._mask = TreeMask(on_device.subtree_end, on_device.key_tiles, on_device.num_key_tiles)
        tensors = model.layer_tensors(trained, EMBEDDING_AND_HEADS)
        # From `backward_head` on, `_hidden` has the hidden states' gradient in their place.
        self._hidden, self._cos_sin = embed(self._static, tensors, self._tokens, self._positions)
        # By layer: its input, and its VJP unless that will be recomputed.
        self._saved: dict[int, tuple[jax.Array, LayerVjp | None]] = {}

    def forward_layer(self, layer: int, *, needs_backward: bool, recompute: bool) -> None:
        """Runs a layer. With `recompute`, only its input is kept for the backward pass."""
        layer_input = self._hidden
        self._hidden, vjp = self._run_layer(layer, layer_input)
        if needs_backward:
            self._saved[layer] = (layer_input, None if recompute else vjp)
        # With one layer queued, the device stays busy and the sampler does not wait behind many.
        layer_input.block_until_ready()

    def forward_head(
        self, names: tuple[str, ...], chunks: Sequence[HeadChunk]
    ) -> list[dict[str, Array]]:
        """Returns each chunk's outputs on the host, as `head.forward` describes them."""
        tensors = self._base[EMBEDDING_AND_HEADS] | self._trained[EMBEDDING_AND_HEADS]
        outputs = [
            head.forward(self._static, names, tensors, self._hidden, self._to_device(chunk))
            for chunk in chunks
        ]
        fetched: list[dict[str, Array]] = jax.tree.map(self._static.mesh.to_host, outputs)
        return fetched

    def backward_head(
        self, gradient: Params, chunks: Sequence[tuple[HeadChunk, Mapping[str, Array]]]
    ) -> None:
        """Adds the heads' gradient to `gradient`, given each chunk with its outputs' gradients."""
        grad_sums = gradient[EMBEDDING_AND_HEADS], zeros_like(self._hidden)
        for chunk, grad_outputs in chunks:
            grad_sums = update_in_place(
                head.backward,
                self._static,
                grad_sums,
                self._base[EMBEDDING_AND_HEADS],
                self._trained[EMBEDDING_AND_HEADS],
                self._hidden,
                self._to_device(chunk),
                self._to_device(grad_outputs),
            )
        gradient[EMBEDDING_AND_HEADS], self._hidden = grad_sums

    def backward_layer(self, gradient: Params, layer: int) -> None:
        """Adds a layer's gradient to `gradient`, and frees what was saved for it."""
        layer_input, vjp = self._saved.pop(layer)
        if vjp is None:
            vjp = self._run_layer(layer, layer_input)[1]
        self._hidden.block_until_ready()  # Only one layer is queued, as in `forward_layer`.
        inputs = self._layer_inputs(layer, layer_input)
        gradient[layer], self._hidden = update_in_place(
            _backward_layer, self._static, (gradient[layer], self._hidden), inputs, vjp
        )

    def backward_embedding(self, gradient: Params) -> None:
        """Adds the embedding's gradient to `gradient`. Only full fine-tuning has one."""
        gradient[EMBEDDING_AND_HEADS] = update_in_place(
            _backward_embedding,
            self._static,
            gradient[EMBEDDING_AND_HEADS],
            self._trained[EMBEDDING_AND_HEADS],
            self._tokens,
            self._positions,
            self._hidden,
        )

    def _layer_inputs(self, layer: int, hidden_states: jax.Array) -> LayerInputs:
        base = self._base[layer]
        return LayerInputs(base, self._trained[layer], hidden_states, self._cos_sin, self._mask)

    def _run_layer(self, layer: int, hidden_states: jax.Array) -> tuple[jax.Array, LayerVjp]:
        # A forward-only request runs this too, so it compiles nothing more and gives the same bits.
        is_moe = self._static.config.is_moe_layer[layer]
        result: tuple[jax.Array, LayerVjp] = forward_with_vjp(
            self._static, is_moe, self._layer_inputs(layer, hidden_states)
        )
        return result

    def _to_device(self, arrays: Any) -> Any:
        """Shards a pytree of host arrays over the replicas, along each one's first axis."""
        return jax.tree.map(lambda array: self._static.mesh.to_device(array, "tokens"), arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def forward_with_vjp(
    static: StaticConfig, is_moe: bool, inputs: LayerInputs
) -> tuple[jax.Array, LayerVjp]:
    """Returns a layer's output, and its VJP with respect to `trained` and `hidden_states`."""

    # Only marked values are saved, so the VJP never holds weights that were cast or gathered.
    @functools.partial(
        jax.checkpoint,
        policy=jax.checkpoint_policies.save_only_these_names(SAVED_FOR_BACKWARD),
        prevent_cse=False,
    )
    def run_layer(inputs: LayerInputs) -> jax.Array:
        layer = DecoderLayer(Scope(static, inputs.base | inputs.trained), is_moe=is_moe)
        attention_fn = functools.partial(tree_attention, static.mesh, inputs.mask)
        output, _ = layer(inputs.hidden_states, inputs.cos_sin, attention_fn, None)
        return output

    def differentiated(trained: Tensors, hidden_states: jax.Array) -> Any:
        return run_layer(inputs._replace(trained=trained, hidden_states=hidden_states))

    output, vjp = jax.vjp(differentiated, inputs.trained, inputs.hidden_states)
    return output, LayerVjp.strip_inputs(vjp, inputs)


def _backward_layer(
    _: StaticConfig, grads: tuple[Tensors, jax.Array], inputs: LayerInputs, vjp: LayerVjp
) -> tuple[Tensors, jax.Array]:
    """Backpropagates through one layer, as a step for `update_in_place`.

    `grads` has the running sum of the trained tensors' gradient, and the gradient of the layer's
    output. Returns the new sum, and the gradient of the layer's input.
    """
    grad_sum, grad_output = grads
    grad_trained, grad_input = vjp.apply(inputs, grad_output)
    return jax.tree.map(jnp.add, grad_sum, grad_trained), grad_input


def _backward_embedding(
    static: StaticConfig,
    grad_sum: Tensors,
    trained: Tensors,
    tokens: jax.Array,
    positions: jax.Array,
    grad_embeddings: jax.Array,
) -> Any:
    """Returns `grad_sum` with the embedding's gradient added.

    It works in fp32, because a common token's row is a sum of thousands of terms, and a sum in
    bf16 stops growing after 256.
    """
    static_fp32 = dataclasses.replace(static, dtype="float32")
    _, vjp = jax.vjp(lambda tensors: embed(static_fp32, tensors, tokens, positions)[0], trained)
    (grad_trained,) = vjp(grad_embeddings.astype(jnp.float32))
    return jax.tree.map(jnp.add, grad_sum, grad_trained)
