"""The one object that touches the devices."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tinsmith.backends.common.host_memory import keep_freed_memory
from tinsmith.backends.jax import devices
from tinsmith.backends.jax.inference import lora_slots
from tinsmith.backends.jax.inference.batching import Call
from tinsmith.backends.jax.inference.kv_cache import Cache, Rows
from tinsmith.backends.jax.inference.sampling import Dice
from tinsmith.backends.jax.mesh import Grid
from tinsmith.backends.jax.model.base_model import Model
from tinsmith.backends.jax.model.config import read_config
from tinsmith.backends.jax.model.scope import Blueprint
from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.backends.jax.training import optimizer
from tinsmith.backends.jax.training.micro_batch import Sweep
from tinsmith.backends.jax.training.sharded_jit import in_fp32, zeros_like
from tinsmith.core.sampling import ScoredTokens
from tinsmith.core.training import AdamParams, Array
from tinsmith.core.weights import canonical_name
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult
from tinsmith.packing.static_shapes import Chunk, Feed

logger = logging.getLogger(__name__)


class ModelRunner:
    """Its methods take and return host values, and what stays on the devices goes by a key that the caller chooses.

    It decides nothing, so the same calls in the same order do the same in every process of a mesh. Its attributes only
    describe the model.
    """

    def __init__(self, name: str, device: str, dtype: str, settings: JaxSettings) -> None:
        devices.configure()
        found = devices.choose_devices(device)
        dtype = devices.choose_dtype(dtype, found[0])
        self.info, architecture = read_config(canonical_name(name))
        grid = Grid.of(found, settings, architecture)
        logger.info(
            "Loading %s on %d of %d %s devices in %s",
            name,
            grid.mesh.size,
            len(found),
            grid.platform,
            dtype,
        )
        self.plan = Blueprint(architecture, grid, dtype)
        self._model = Model(self.info.name, self.plan)
        self._held: dict[str, Any] = {}
        self.metadata = self._model.metadata
        if grid.platform == "cpu":
            keep_freed_memory()

    def free_memory(self) -> int:
        """The bytes that each device has to spare."""
        return devices.free_memory(self.plan.grid.mesh.local_devices)

    def place(self, key: str, arrays: Mapping[str, Array], *, trained: bool) -> None:
        """Adds to the `Tree` under `key`, which may be new. See `Model.place`."""
        self._model.place(self._held.setdefault(key, self._model.empty()), arrays, trained=trained)

    def drop(self, *keys: str) -> None:
        """Frees what is under those that exist."""
        for key in keys:
            self._held.pop(key, None)

    def entries_on_a_device(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        return self._model.entries_on_a_device(shapes)

    # Sampling. See `Cache` and `bank`. `weights` is the key of a `Tree`, which may be a bank.

    def open_cache(self, key: str, capacity: int, step_rows: int) -> None:
        self._held[key] = Cache(self._model, capacity, step_rows)

    def run_rows(self, cache: str, weights: str, rows: Rows, tokens: Array, call: Call) -> None:
        self._cache(cache).run(self._held[weights], rows, tokens, call)

    def draw(
        self, cache: str, weights: str, rows: Rows, dice: Dice, top_k: int
    ) -> tuple[Array, Array, ScoredTokens | None]:
        return self._cache(cache).draw(self._held[weights], rows, dice, top_k)

    def answer(self, cache: str, weights: str, rows: Rows, query: LogprobQuery) -> LogprobResult:
        return self._cache(cache).answer(self._held[weights], rows, query)

    def open_bank(self, key: str, rank: int) -> None:
        self._held[key] = lora_slots.empty_bank(self._model, rank)

    def seat(self, key: str, adapter: str, start: int, rank: int) -> None:
        lora_slots.seat(self._held[key], self._held[adapter], start, rank)

    def _cache(self, key: str) -> Cache:
        cache: Cache = self._held[key]
        return cache

    # A tenant's state. Each key is a `Tree`'s, and a call returns when its result exists.

    def fetch(self, key: str, *, copy: bool) -> dict[str, Array]:
        """As the devices hold them. Unless they are copies, they last until the tree next changes."""
        arrays = (
            (name, self.plan.grid.fetch_lasting(each))
            for name, each in self._model.named(self._held[key])
        )
        return {name: array.copy() if copy else array for name, array in arrays}

    def copy_base(self, key: str) -> None:
        self._hold(key, [in_fp32(tensors) for tensors in self._model.trainable()])

    def zeros(self, key: str, *, like: str) -> None:
        self._hold(key, [zeros_like(tensors) for tensors in self._held[like]])

    def merge(self, key: str, *, into: str) -> None:
        """Adds one tree to another, which need not exist, and is left as it was by a failure. `key` is used up."""
        tree = self._held.pop(key)
        self._hold(into, optimizer.added(tree, self._held[into]) if into in self._held else tree)

    def norm(self, key: str) -> float:
        return optimizer.norm_of(self.plan.grid, self._held[key])

    def adamw(
        self, keys: Sequence[str], gradient: str, params: AdamParams, steps: int, scale: float
    ) -> None:
        trees = [self._held[key] for key in keys]
        optimizer.adamw(self.plan.grid, trees, self._held[gradient], params, steps, scale)
        jax.block_until_ready(trees)

    def wait(self, key: str) -> None:
        """Raises whatever went wrong in making the tree."""
        jax.block_until_ready(self._held[key])

    # A micro-batch. See `Sweep`.

    def begin(self, sweep: str, weights: str, feed: Feed) -> None:
        self._held[sweep] = Sweep(self._model, self._held[weights], feed)

    def forward(self, sweep: str, layer: int, *, returns: bool, recompute: bool) -> None:
        self._sweep(sweep).forward(layer, returns=returns, recompute=recompute)

    def score(
        self, sweep: str, names: tuple[str, ...], chunks: Sequence[Chunk]
    ) -> list[dict[str, Array]]:
        return self._sweep(sweep).score(names, chunks)

    def turn(
        self, sweep: str, gradient: str, chunks: Sequence[tuple[Chunk, Mapping[str, Array]]]
    ) -> None:
        self._sweep(sweep).turn(self._held[gradient], chunks)

    def backward(self, sweep: str, gradient: str, layer: int) -> None:
        self._sweep(sweep).backward(self._held[gradient], layer)

    def _sweep(self, key: str) -> Sweep:
        sweep: Sweep = self._held[key]
        return sweep

    def _hold(self, key: str, tree: Any) -> None:
        self._held[key] = jax.block_until_ready(tree)
