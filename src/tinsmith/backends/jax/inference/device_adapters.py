"""Decides which versions of the weights are on the devices, and which of them sit in the bank."""

import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from tinsmith.backends.jax.devices import is_out_of_memory
from tinsmith.backends.jax.inference.lora_slots import bank_shapes
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.core.weights import Weights
from tinsmith.formats.parameter_layout import VALUE_NAMES, ParameterLayout
from tinsmith.inference.adapter_cache import AdapterCache

_BANK_RANKS = 64, 256, 1024
_BANK_SHARE = 0.1  # of the memory that is free at start-up
_FINITE = 1e38  # in bf16 too

_numbers = itertools.count()


def new_key() -> str:
    return f"sampler/{next(_numbers)}"


@dataclass(frozen=True, eq=False)
class Placed:
    """Weights that the machine holds under `key`."""

    key: str
    rank: int
    kind: frozenset[str] = (
        frozenset()
    )  # its LoRA factors. Weights of one kind and rank run the same programs.
    mixes: bool = False  # whether it can sit in a bank


class DeviceWeights(AdapterCache[Placed]):
    def __init__(self, machine: ModelRunner) -> None:
        super().__init__(machine.free_memory())
        self._machine = machine
        self._dead: deque[str] = (
            deque()
        )  # filled by any thread, but only the sampler's may call the machine

    def sweep(self) -> None:
        while self._dead:
            self._machine.drop(self._dead.popleft())

    def device_bytes(self, weights: Weights) -> int:
        return _bytes_of(
            self._machine, ParameterLayout(weights.spec, self._machine.metadata).shapes
        )

    def _copy_to_device(self, weights: Weights) -> Placed | None:
        self.sweep()
        layout, key = ParameterLayout(weights.spec, self._machine.metadata), new_key()
        factors = frozenset(layout.shapes.keys() - VALUE_NAMES if weights.spec.is_lora else ())
        # In a bank, one adapter's NaN would reach the rows of the others.
        mixes = bool(factors) and not any(target.stack for target in layout.targets)
        try:
            for name, array in layout.validated(weights.tensors):
                if name not in VALUE_NAMES:
                    mixes = mixes and bool(np.abs(array).max() < _FINITE)
                    self._machine.place(key, {name: array}, trained=False)
        except Exception as error:
            self._machine.drop(key)
            if not is_out_of_memory(error):
                raise
            return None
        placed = Placed(key, weights.spec.rank, factors, mixes)
        weakref.finalize(placed, self._dead.append, key)
        return placed


class Bank:
    """Adapters keep their seats from step to step, and give them up to others once they miss one."""

    def __init__(self, machine: ModelRunner) -> None:
        self._machine = machine
        room, most = (
            _BANK_SHARE * machine.free_memory(),
            256 if machine.plan.grid.platform == "cpu" else 1024,
        )
        sizes = {
            rank: _bytes_of(machine, bank_shapes(machine.metadata, rank)) for rank in _BANK_RANKS
        }
        self._ranks = [rank for rank, size in sizes.items() if rank <= most and size <= room]
        self.key = new_key()
        self.rank = 0
        self._seats: dict[str, range] = {}

    def seat(self, adapters: Sequence[Placed]) -> dict[str, range]:
        """By key, the ranks of as many of the adapters as fit."""
        if not (
            adapters := [each for each in adapters if each.rank <= max(self._ranks, default=0)]
        ):
            return {}
        needed = sum(adapter.rank for adapter in adapters)
        rank = next((rank for rank in self._ranks if rank >= needed), self._ranks[-1])
        try:
            if rank > self.rank:
                self.close()
                self._machine.open_bank(self.key, rank)
                self.rank = rank
            self._seats = {
                each.key: self._seats[each.key] for each in adapters if each.key in self._seats
            }
            for adapter in adapters:
                if adapter.key not in self._seats and (ranks := self._gap(adapter.rank)):
                    self._machine.seat(self.key, adapter.key, ranks.start, adapter.rank)
                    self._seats[adapter.key] = ranks
        except Exception as error:
            self.close()
            if not is_out_of_memory(error):
                raise
            self._ranks = [each for each in self._ranks if each < rank]
        return self._seats

    def close(self) -> None:
        if self.rank:
            self._machine.drop(self.key)
        self.rank, self._seats = 0, {}

    def _gap(self, rank: int) -> range | None:
        taken = sorted(self._seats.values(), key=lambda seat: seat.start)
        gaps = zip(
            [0, *(seat.stop for seat in taken)],
            [*(seat.start for seat in taken), self.rank],
            strict=True,
        )
        return next(
            (range(start, start + rank) for start, stop in gaps if stop - start >= rank), None
        )


def _bytes_of(machine: ModelRunner, shapes: dict[str, tuple[int, ...]]) -> int:
    return int(machine.entries_on_a_device(shapes) * jnp.dtype(machine.plan.dtype).itemsize)
