"""The tensors of the paged KV cache, which grow on demand and shrink when memory is needed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.device import (
    empty_cache,
    is_out_of_memory,
    upload,
    upload_all,
)
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.training import Array
from tinsmith.inference.paged_batch import TableRows
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.inference.radix_cache import RadixCache
from tinsmith.inference.sequence import Chunk

INITIAL_SLOTS = 2**15
_INITIAL_TABLE_WIDTH = 2**15


class PagedKVCache:
    """Holds each layer's keys and values by slot, and a table of each sequence's slots.

    `slots` does the bookkeeping. Each layer has one spare slot at its end, and the table one spare
    row, to which a CUDA graph's rows of padding write.
    """

    def __init__(
        self, model: TorchModel, limit: int, max_sequences: int, on_move: Callable[[], None]
    ) -> None:
        """`limit` is in slots. `on_move` is called whenever a tensor gets a new address."""
        self._device = model.device
        self._on_move = on_move
        # The largest capacity so far. After shrinking, the cache grows back to it in one step.
        self._peak_slots = INITIAL_SLOTS
        self.slots = RadixCache(min(limit, INITIAL_SLOTS), self._grow)
        self.slots.limit = limit

        def allocate(kv_heads: int, head_dim: int) -> Tensor:
            shape = (self.slots.capacity + 1, kv_heads, head_dim)
            return torch.empty(shape, dtype=model.dtype, device=model.device)

        # For each attention layer, its keys and its values: [slots + 1, kv_heads, head_dim].
        self.layers: dict[nn.Module, list[Tensor]] = {}
        for layer, shape in model.attention_shapes.items():
            keys = allocate(shape.kv_heads, shape.key_dim)
            values = allocate(shape.kv_heads, shape.value_dim)
            self.layers[layer] = [keys, values]
        self._table_rows = TableRows(max_sequences)
        self._table_shape = functools.partial(table_shape, model, max_sequences)
        # `table[row, position]` is the slot of one token of the sequence that has that row.
        self.table = torch.empty(self._table_shape(1), dtype=torch.int32, device=model.device)

    def prepare_table(self, chunks: Sequence[Chunk[Any]]) -> None:
        """Gives each chunk's sequence a row of the table, filled up to the start of the chunk."""
        longest = max(chunk.stop for chunk in chunks)
        if longest > self.table.shape[1]:
            self._on_move()
            self._table_rows.clear()
            self.table = self.table.new_empty(self._table_shape(longest))
        backfills = self._table_rows.assign(chunks)
        if backfills:
            width = self.table.shape[1]
            offsets = np.concatenate(
                [row * width + start + np.arange(len(slots)) for row, start, slots in backfills]
            )
            slots = np.concatenate([backfill.slots for backfill in backfills], dtype=np.int32)
            flat_table = self.table.view(-1)
            flat_table.index_copy_(0, upload(offsets, self._device), upload(slots, self._device))

    def invalidate_table(self) -> None:
        """Makes the next step refill the table. Call it after a step that may not have written."""
        self._table_rows.clear()

    def set_limit(self, limit: int, scheduler: PagedScheduler[Any]) -> None:
        """Limits the cache to `limit` slots, shrinking it now.

        No step may be planned or running.
        """
        self.slots.limit = limit
        if self.slots.capacity <= limit:
            return
        new_slot_of = scheduler.shrink(limit)
        try:
            self._move_slots(new_slot_of)
        except Exception as error:
            # The slots have been renumbered, but not all of their contents have moved.
            scheduler.discard_cache()
            if not is_out_of_memory(error):
                raise
        self._reallocate(limit)

    def _move_slots(self, new_slot_of: Array) -> None:
        moving = np.flatnonzero(new_slot_of != np.arange(len(new_slot_of)))
        sources, targets = upload_all([moving, new_slot_of[moving]], self._device)
        for tensors in self.layers.values():
            for tensor in tensors:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _grow(self, wanted: int) -> None:
        """Grows to at least `wanted` slots, as far as the limit and the memory allow."""
        old_capacity = self.slots.capacity
        capacity = min(max(wanted, 2 * old_capacity, self._peak_slots), self.slots.limit)
        try:
            self._reallocate(capacity)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Something outside the memory pool has taken the memory.
            capacity = old_capacity
            self.slots.limit = old_capacity
        if capacity == old_capacity:
            self._reallocate(old_capacity)  # This undoes a growth that failed half way.
        self._peak_slots = max(self._peak_slots, capacity)
        self.slots.resize(capacity)

    def _reallocate(self, capacity: int) -> None:
        """Resizes one tensor at a time, which needs little more memory than the larger size."""
        self._on_move()
        num_kept = min(capacity, self.slots.capacity)
        for tensors in self.layers.values():
            for index in range(len(tensors)):
                if len(tensors[index]) != capacity + 1:
                    # Otherwise the new tensor would split an old block, and pin all of it.
                    empty_cache(self._device)
                    tensors[index] = _resized(tensors[index], num_kept, capacity + 1)
        empty_cache(self._device)


def table_shape(model: TorchModel, max_sequences: int, longest: int) -> tuple[int, int]:
    """Returns the shape of the table of slots, once a sequence has had `longest` tokens."""
    width = min(model.info.context_length, _INITIAL_TABLE_WIDTH)
    if longest > width:
        width = 1 << (longest - 1).bit_length()
    return max_sequences + 1, width


def _resized(tensor: Tensor, num_kept: int, length: int) -> Tensor:
    resized = tensor.new_empty(length, *tensor.shape[1:])
    resized[:num_kept].copy_(tensor[:num_kept])
    return resized
