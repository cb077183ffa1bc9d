"""One micro-batch on the devices: forward a layer at a time, through the head, and back."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tinsmith.backends.jax.model.base_model import ENDS, Model, Tensors, Tree, embed
from tinsmith.backends.jax.model.decoder import Layer
from tinsmith.backends.jax.model.layers import KEPT
from tinsmith.backends.jax.model.scope import Blueprint, Scope
from tinsmith.backends.jax.training import head
from tinsmith.backends.jax.training.sharded_jit import update, zeros_like
from tinsmith.backends.jax.training.tree_attention import Tiles, attend_in_tree
from tinsmith.core.training import Array
from tinsmith.packing.static_shapes import Chunk, Feed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tape:
    """A layer's way back. It leaves out the layer's arguments, since a program that returned those would copy them."""

    made: list[jax.Array]
    sources: tuple[int, ...] = dataclasses.field(
        metadata={"static": True}
    )  # among the arguments and then `made`
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, pull: Callable[..., Any], arguments: Any) -> "Tape":
        needed, structure = jax.tree.flatten(pull)
        given = jax.tree.leaves(arguments)
        made = list(
            {id(leaf): leaf for leaf in needed if not any(leaf is each for each in given)}.values()
        )
        places = {id(leaf): index for index, leaf in enumerate(given + made)}
        return cls(made, tuple(places[id(leaf)] for leaf in needed), structure)

    def pull(self, arguments: Any, slope: jax.Array) -> Any:
        leaves = jax.tree.leaves(arguments) + self.made
        return jax.tree.unflatten(self.structure, [leaves[index] for index in self.sources])(slope)


class Sweep:
    def __init__(self, model: Model, own: Tree, feed: Feed) -> None:
        self._model, self._own, self._plan = model, own, model.plan
        self._tokens, self._positions, *tiles = self._put(feed)
        self._tiles = Tiles(*tiles)
        self._x, self._turns = embed(
            model.plan, model.tensors(own, ENDS), self._tokens, self._positions
        )
        self._passed: dict[int, tuple[jax.Array, Tape | None]] = {}  # each layer's input

    def forward(self, layer: int, *, returns: bool, recompute: bool) -> None:
        """If the backward pass `returns` here, it keeps the layer's input, and unless it will `recompute`, its tape."""
        x = self._x
        self._x, tape = self._run(layer, x)
        if returns:
            self._passed[layer] = x, None if recompute else tape
        x.block_until_ready()  # with one layer queued, the device stays busy and a sampler does not wait behind many

    def score(self, names: tuple[str, ...], chunks: Sequence[Chunk]) -> list[dict[str, Array]]:
        tensors = self._model.tensors(self._own, ENDS)
        found = [
            head.score(self._plan, names, tensors, self._x, self._put(chunk)) for chunk in chunks
        ]
        return [
            {name: self._plan.grid.fetch(each) for name, each in outputs.items()}
            for outputs in found
        ]

    def turn(self, gradient: Tree, chunks: Sequence[tuple[Chunk, Mapping[str, Array]]]) -> None:
        """Back through the head. From here on, it holds the slope at a layer's output in the place of that output."""
        sums = gradient[ENDS], zeros_like(self._x)
        for chunk, slopes in chunks:
            arguments = (
                self._model.base[ENDS],
                self._own[ENDS],
                self._x,
                self._put(chunk),
                self._put(slopes),
            )
            sums = update(head.pull_back, self._plan, sums, *arguments)
        gradient[ENDS], self._x = sums

    def backward(self, gradient: Tree, layer: int) -> None:
        """`ENDS` is the embedding."""
        own = self._own[layer]
        if layer == ENDS:
            gradient[ENDS] = update(
                _unembed, self._plan, gradient[ENDS], own, self._tokens, self._positions, self._x
            )
            return
        x, tape = self._passed.pop(layer)
        tape = tape or self._run(layer, x)[1]
        self._x.block_until_ready()
        gradient[layer], self._x = update(
            _backward, self._plan, (gradient[layer], self._x), self._arguments(layer, x), tape
        )

    def _arguments(self, layer: int, x: jax.Array) -> tuple[Any, ...]:
        return self._model.base[layer], self._own[layer], x, self._turns, self._tiles

    def _run(self, layer: int, x: jax.Array) -> tuple[jax.Array, Tape]:
        """A pass with no way back runs the same program, so it compiles nothing more and gives the same bits."""
        result: tuple[jax.Array, Tape] = _forward(
            self._plan, self._plan.model.sparse[layer], self._arguments(layer, x)
        )
        return result

    def _put(self, arrays: Any) -> Any:
        return jax.tree.map(lambda array: self._plan.grid.put(array, "tokens"), arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(plan: Blueprint, sparse: bool, arguments: tuple[Any, ...]) -> tuple[jax.Array, Tape]:
    # What is not marked is made again, so a tape never holds weights that were cast or gathered.
    @functools.partial(
        jax.checkpoint,
        policy=jax.checkpoint_policies.save_only_these_names(KEPT),
        prevent_cse=False,
    )
    def run(base: Tensors, own: Tensors, x: jax.Array, turns: jax.Array, tiles: Tiles) -> jax.Array:
        attend = functools.partial(attend_in_tree, plan.grid, tiles)
        return Layer(Scope(plan, base | own), sparse=sparse)(x, turns, attend, None)[0]

    base, own, x, *others = arguments
    y, pull = jax.vjp(lambda own, x: run(base, own, x, *others), own, x)
    return y, Tape.of(pull, arguments)


def _backward(
    _: Blueprint, state: tuple[Tensors, jax.Array], arguments: tuple[Any, ...], tape: Tape
) -> Any:
    gradient, slope = state
    own_slopes, slope = tape.pull(arguments, slope)
    return jax.tree.map(jnp.add, gradient, own_slopes), slope


def _unembed(
    plan: Blueprint,
    sums: Tensors,
    own: Tensors,
    tokens: jax.Array,
    positions: jax.Array,
    slope: jax.Array,
) -> Any:
    """In fp32, because a common token's row sums thousands of slopes, and a sum in bf16 stops growing after 256."""
    exact = dataclasses.replace(plan, dtype="float32")
    (slopes,) = jax.vjp(lambda own: embed(exact, own, tokens, positions)[0], own)[1](
        slope.astype(jnp.float32)
    )
    return jax.tree.map(jnp.add, sums, slopes)
