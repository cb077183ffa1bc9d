"""The paged KV cache's tensors. They grow as samples need them, and shrink when the memory is wanted back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.device import (
    is_out_of_memory,
    return_cached_memory,
    upload,
    upload_all,
)
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.training import Array
from tinsmith.inference.paged_batch import TableRows
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.inference.radix_cache import RadixCache
from tinsmith.inference.sequence import Chunk

_FIRST_SLOTS = 2**15
_FIRST_TABLE_WIDTH = 2**15


class PagedKVCache:
    """Each layer's tensors have a spare last slot, and the table a spare last row, for a graph's rows of padding."""

    def __init__(
        self, model: TorchModel, limit: int, max_sequences: int, on_move: Callable[[], None]
    ) -> None:
        """`on_move` is called whenever a tensor gets a new address."""
        self._device = model.device
        self._on_move = on_move
        self._usual_slots = _FIRST_SLOTS  # the most that it has had, to which it grows back at once
        self.slots = RadixCache(min(limit, _FIRST_SLOTS), self._grow)
        self.slots.limit = limit
        self.layers: dict[nn.Module, list[Tensor]] = {}
        for layer, shape in model.attention_shapes.items():
            keys, values = (
                torch.empty(
                    self.slots.capacity + 1,
                    shape.kv_heads,
                    size,
                    dtype=model.dtype,
                    device=model.device,
                )
                for size in (shape.key_dim, shape.value_dim)
            )
            self.layers[layer] = [keys, values]
        self._table_rows = TableRows(max_sequences)
        width = min(model.info.context_length, _FIRST_TABLE_WIDTH)
        self.table = torch.empty(max_sequences + 1, width, dtype=torch.int32, device=model.device)

    def prepare_table(self, chunks: Sequence[Chunk[Any]]) -> None:
        """Gives the chunks' sequences their rows of the table, with all the slots that come before the chunks."""
        longest = max(chunk.stop for chunk in chunks)
        if longest > self.table.shape[1]:
            self._on_move()
            self._table_rows.clear()
            self.table = self.table.new_empty(len(self.table), 1 << (longest - 1).bit_length())
        backfills = self._table_rows.assign(chunks)
        if backfills:
            width = self.table.shape[1]
            places = [
                row * width + start + np.arange(len(slots)) for row, start, slots in backfills
            ]
            slots = np.concatenate([each.slots for each in backfills], dtype=np.int32)
            self.table.view(-1).index_copy_(
                0, upload(np.concatenate(places), self._device), upload(slots, self._device)
            )

    def forget_table(self) -> None:
        """Call it after a step that failed, which may not have written what it was to write."""
        self._table_rows.clear()

    def set_limit(self, limit: int, scheduler: PagedScheduler[Any]) -> None:
        """Shrinks if it has more than `limit` slots. No step may be planned or running then."""
        self.slots.limit = limit
        if self.slots.capacity <= limit:
            return
        renumbered = scheduler.shrink(limit)
        try:
            self._move(renumbered)
        except Exception as error:
            scheduler.discard_cache()  # its slots have their new numbers, but not all of them their contents
            if not is_out_of_memory(error):
                raise
        self._reallocate(limit)

    def _move(self, renumbered: Array) -> None:
        leaving = np.flatnonzero(renumbered != np.arange(len(renumbered)))
        sources, targets = upload_all([leaving, renumbered[leaving]], self._device)
        for tensors in self.layers.values():
            for tensor in tensors:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _grow(self, wanted: int) -> None:
        capacity = self.slots.capacity
        grown = min(max(wanted, 2 * capacity, self._usual_slots), self.slots.limit)
        try:
            self._reallocate(grown)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            grown = self.slots.limit = capacity  # something outside the pool has taken the memory
        if grown == capacity:
            self._reallocate(capacity)
        self._usual_slots = max(self._usual_slots, grown)
        self.slots.resize(grown)

    def _reallocate(self, capacity: int) -> None:
        """Goes a tensor at a time, so that it needs little more memory than the larger size."""
        self._on_move()
        kept = min(capacity, self.slots.capacity)
        for tensors in self.layers.values():
            for index in range(len(tensors)):
                if len(tensors[index]) != capacity + 1:
                    # Or the new tensor would split an old one's block, and keep all of it from being freed.
                    return_cached_memory(self._device)
                    tensors[index] = _resized(tensors[index], kept, capacity + 1)
        return_cached_memory(self._device)


def _resized(tensor: Tensor, kept: int, length: int) -> Tensor:
    resized = tensor.new_empty(length, *tensor.shape[1:])
    resized[:kept].copy_(tensor[:kept])
    return resized
