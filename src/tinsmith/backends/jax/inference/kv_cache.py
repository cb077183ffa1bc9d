"""The KV cache on the devices, and the sampler's calls of the model. Host values go in and come out."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.inference.batching import Call
from tinsmith.backends.jax.inference.paged_attention import CachedAttention
from tinsmith.backends.jax.inference.sampling import Dice, draw, draw_many, look_up
from tinsmith.backends.jax.model.base_model import ENDS, Model, Tensors, Tree
from tinsmith.backends.jax.model.decoder import Ends
from tinsmith.backends.jax.model.scope import OWN_RANKS, Blueprint, Scope
from tinsmith.core.limits import MAX_TOP_LOGPROBS
from tinsmith.core.sampling import ScoredTokens
from tinsmith.core.training import Array
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult

_COLUMNS = 32  # tokens that one program scores or draws in each row
_MOST_COLUMNS = 1024  # with more, fetching whole rows is faster than a call for each `_COLUMNS`

_draw, _draw_many, _look_up = jax.jit(draw), jax.jit(draw_many), jax.jit(look_up)
_top_k = jax.jit(jax.lax.top_k, static_argnums=1)


class Rows(NamedTuple):
    """Some of a step's rows, in one call."""

    places: Array  # which they are
    size: int  # with padding
    own_ranks: Array | None  # [rows, 2] as for `OWN_RANKS`, if the call is on a bank of adapters


def token_bytes(plan: Blueprint) -> int:
    """What a slot takes on each device."""
    model = plan.model
    (heads,) = plan.grid.sharding("heads").shard_shape((model.kv_heads,))
    return int(
        len(model.sparse)
        * heads
        * (model.key_size + model.value_size)
        * jnp.dtype(plan.dtype).itemsize
    )


class Cache:
    """Also keeps the last layer's output for each row of a step. It is of no use after a `run` that failed."""

    def __init__(self, model: Model, capacity: int, step_rows: int) -> None:
        self._model, self._grid, self._capacity = model, model.plan.grid, capacity
        sizes = model.plan.model

        def zeros(size: int) -> jax.Array:
            return jnp.zeros(
                (sizes.kv_heads, capacity, size),
                model.plan.dtype,
                device=self._grid.sharding("heads"),
            )

        self._pools = [(zeros(sizes.key_size), zeros(sizes.value_size)) for _ in sizes.sparse]
        self._outputs = jnp.zeros(
            (step_rows, sizes.width), model.plan.dtype, device=self._grid.sharding()
        )

    def run(self, own: Tree, rows: Rows, tokens: Array, call: Call) -> None:
        size, tiles = rows.size, call.shape.most_tiles(self._capacity)
        attend = CachedAttention(
            self._grid,
            self._put(call.written, size, self._capacity),
            self._put(call.bounds, len(call.bounds)),
            self._put(call.slots, tiles),
            self._put(call.seen_by, tiles),
        )
        inputs = self._put(tokens.astype(np.int32), size), self._put(call.positions, size)
        hidden, self._pools = self._model.hidden(
            self._for_rows(own, rows), *inputs, attend, self._pools
        )
        places = self._put(rows.places, size, len(self._outputs))
        # Waiting makes a failure this call's, before anyone counts on the slots.
        self._outputs = _keep(self._model.plan, self._outputs, places, hidden).block_until_ready()

    def draw(
        self, own: Tree, rows: Rows, dice: Dice, top_k: int
    ) -> tuple[Array, Array, ScoredTokens | None]:
        """A token for each row, its log-probability, and the likeliest tokens."""
        logprobs = self._logprobs(own, rows)
        tokens, chosen = _draw(
            logprobs,
            Dice(
                *(
                    self._put(each, rows.size, idle)
                    for each, idle in zip(dice, (1, 0, 1, 1), strict=True)
                )
            ),
        )
        return (
            self._fetch(tokens, rows),
            self._fetch(chosen, rows),
            self._top(logprobs, rows, top_k),
        )

    def answer(self, own: Tree, rows: Rows, query: LogprobQuery) -> LogprobResult:
        logprobs, draws = self._logprobs(own, rows), None
        if count := query.points.shape[1]:
            temperature = self._grid.put(np.full(rows.size, query.temperature, np.float32))
            parts = self._by_columns(query.points.astype(np.float32), rows)
            tokens, chosen = zip(
                *(_draw_many(logprobs, points, temperature) for points in parts), strict=True
            )
            draws = ScoredTokens(
                self._joined(tokens, rows, count), self._joined(chosen, rows, count)
            )
        return LogprobResult(
            self._scores(logprobs, rows, query.tokens),
            self._top(logprobs, rows, query.top_k),
            draws,
        )

    def _for_rows(self, own: Tree, rows: Rows) -> Tree:
        if rows.own_ranks is None:
            return own
        ranks = {OWN_RANKS: self._put(rows.own_ranks, rows.size)}
        return [tensors | ranks for tensors in own]

    def _logprobs(self, own: Tree, rows: Rows) -> jax.Array:
        tensors = self._model.tensors(self._for_rows(own, rows), ENDS)
        logprobs: jax.Array = _head(
            self._model.plan, tensors, self._outputs, self._put(rows.places, rows.size)
        )
        return logprobs

    def _scores(self, logprobs: jax.Array, rows: Rows, tokens: Array) -> Array:
        if tokens.shape[1] > _MOST_COLUMNS:
            return np.take_along_axis(self._fetch(logprobs, rows), tokens, 1)
        parts = [_look_up(logprobs, ids) for ids in self._by_columns(tokens.astype(np.int32), rows)]
        return self._joined(parts, rows, tokens.shape[1])

    def _top(self, logprobs: jax.Array, rows: Rows, count: int) -> ScoredTokens | None:
        if not count:
            return None
        values, tokens = _top_k(
            logprobs, min(_COLUMNS if count <= _COLUMNS else MAX_TOP_LOGPROBS, logprobs.shape[1])
        )
        return ScoredTokens(
            self._fetch(tokens, rows)[:, :count].astype(np.int64),
            self._fetch(values, rows)[:, :count],
        )

    def _put(self, array: Array, size: int, padding: int = 0) -> jax.Array:
        padded = np.full((size, *array.shape[1:]), padding, array.dtype)
        padded[: len(array)] = array
        return self._grid.put(padded)

    def _fetch(self, x: jax.Array, rows: Rows) -> Array:
        return self._grid.fetch(x)[: len(rows.places)]

    def _by_columns(self, array: Array, rows: Rows) -> list[jax.Array]:
        padded = np.pad(array, ((0, 0), (0, -array.shape[1] % _COLUMNS)))
        return [
            self._put(part, rows.size) for part in np.split(padded, padded.shape[1] // _COLUMNS, 1)
        ]

    def _joined(self, parts: Sequence[jax.Array], rows: Rows, columns: int) -> Array:
        return np.concatenate([self._fetch(part, rows) for part in parts], 1)[:, :columns]


@functools.partial(jax.jit, static_argnums=0, donate_argnames="outputs")
def _keep(plan: Blueprint, outputs: jax.Array, places: jax.Array, hidden: jax.Array) -> jax.Array:
    return plan.grid.cut(outputs.at[places].set(hidden, mode="drop"))


@functools.partial(jax.jit, static_argnums=0)
def _head(plan: Blueprint, tensors: Tensors, outputs: jax.Array, places: jax.Array) -> jax.Array:
    """A draw looks along a whole row many times, so no row is left cut."""
    logits = Ends(Scope(plan, tensors)).logits(outputs[places])
    return jax.nn.log_softmax(plan.grid.cut(logits, plan.grid.rows(len(places))))
