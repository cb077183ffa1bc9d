"""Runs sampling steps on the fast path, eagerly or by replaying a CUDA graph."""

import functools
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.attention.paged import PLAIN_TILES, DeviceBatch, PagedAttention
from tinsmith.backends.torch.device import upload_all
from tinsmith.backends.torch.inference import cache_sizing
from tinsmith.backends.torch.inference.adapter_routing import StepAdapters
from tinsmith.backends.torch.inference.cuda_graphs import (
    CaptureError,
    DecodeGraphs,
    StepOutput,
    graph_size,
)
from tinsmith.backends.torch.inference.kv_cache import PagedKVCache
from tinsmith.backends.torch.inference.positions import PositionIds
from tinsmith.backends.torch.inference.sampling import sample_with_kernel
from tinsmith.backends.torch.lora.adapter import Adapter, Routing
from tinsmith.backends.torch.lora.slots import NO_SLOT
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.images import FIRST_PATCH_ID, Image
from tinsmith.core.training import Array
from tinsmith.inference.paged_batch import PagedBatch, TileSizes, pad_rows, plan_paged_batch
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.inference.request import SequenceOutput
from tinsmith.inference.sampler import Chunks
from tinsmith.inference.sampling_batch import SamplingBatch
from tinsmith.inference.sequence import PENDING_TOKEN

logger = logging.getLogger(__name__)


class PagedRunner:
    """Owns the paged KV cache and its scheduler, and runs the model on them.

    `capacity` is the most tokens that the cache may grow to, and `cache.slots.capacity` is its size
    now. `working_bytes` is the memory beside the cache that a step needs.
    """

    def __init__(self, model: TorchModel, settings: TorchSettings, *, elastic: bool) -> None:
        """With `elastic`, the cache may by default grow to fill a GPU."""
        self._model = model
        self._positions = PositionIds(model)
        self._use_kernel = not model.kernels.why_not("paged_attention")
        self._tile_sizes = _kernel_tile_sizes(model) if self._use_kernel else PLAIN_TILES
        self.graphs: DecodeGraphs | None = None
        # The previous step's tokens, for a step that was planned before the host could read them.
        self.last_tokens = torch.empty(0)

        available = model.memory_pool.total()
        max_sequences, prefill_tokens = cache_sizing.paged_step_limits(model, settings, available)
        self.token_bytes = cache_sizing.token_bytes(model)
        self.working_bytes = cache_sizing.working_bytes(model, settings, available)
        self.capacity = cache_sizing.capacity(model, settings, available, elastic=elastic)
        self.cache = PagedKVCache(model, self.capacity, max_sequences, self._clear_graphs)
        self.scheduler: PagedScheduler[SequenceOutput[Adapter]] = PagedScheduler(
            self.cache.slots, max_sequences, prefill_tokens
        )

    def forward(self, chunks: Chunks[Adapter], routing: Routing) -> Tensor:
        """Runs a step eagerly, and returns the hidden states of all the chunks' tokens in order."""
        model = self._model
        batch, position_ids = self._plan(chunks)
        *tensors, device_position_ids = upload_all([*batch, position_ids], model.device)
        device_batch = DeviceBatch(*tensors)
        self._fill_pending_tokens(batch, tensors)
        host_batch = None if self._use_kernel else batch
        attention = PagedAttention(self.cache.layers, self.cache.table, device_batch, host_batch)
        with model.use_routing(routing):
            if batch.tokens.max() < FIRST_PATCH_ID:  # No token is a patch of an image.
                hidden = model.forward_packed_text(
                    device_batch.tokens, device_position_ids, attention
                )
            else:
                images: list[Image] = []
                for chunk in chunks:
                    images += chunk.sequence.output.state.request.images
                hidden = model.forward_packed(batch.tokens, position_ids, attention, images)
        self.scheduler.commit(chunks)
        return hidden

    def replay(
        self, chunks: Chunks[Adapter], adapters: StepAdapters, sampling_batch: SamplingBatch
    ) -> StepOutput | None:
        """Runs a decoding step and its sampling as one graph. Returns None if no graph can."""
        if not (
            self.graphs and adapters.can_be_captured and all(chunk.decodes for chunk in chunks)
        ):
            return None
        batch, position_ids = self._plan(chunks)
        size = graph_size(len(chunks))
        spare_kv_slot = self.cache.slots.capacity
        spare_table_row = len(self.cache.table) - 1
        lora_slots = adapters.row_slots([chunk.sequence.version for chunk in chunks])
        # `_decode` unpacks its inputs in this order.
        arrays = [
            *batch.padded(size, spare_kv_slot, spare_table_row),
            pad_rows(position_ids.T, size).T,
            pad_rows(lora_slots, size, NO_SLOT),
            *(pad_rows(array, size) for array in sampling_batch),
        ]
        decode = functools.partial(self._decode, adapters)
        fill_inputs = functools.partial(self._fill_pending_tokens, batch)
        weights_owner = adapters.weights_owner or self  # The runner stands for the base model.
        try:
            output = self.graphs.run(weights_owner, arrays, decode, fill_inputs)
        except CaptureError as error:
            self.disable_graphs(f"a graph could not be recorded ({error})")
            return None
        self.scheduler.commit(chunks)
        return StepOutput(*(tensor[: len(chunks)] for tensor in output))

    def disable_graphs(self, reason: str) -> None:
        """Stops using CUDA graphs for good, and logs why."""
        self.graphs = None
        logger.warning(
            "%s decodes WITHOUT CUDA GRAPHS, which is slower, because %s.",
            self._model.info.name,
            reason,
        )

    def _decode(self, adapters: StepAdapters, inputs: Sequence[Tensor]) -> StepOutput:
        """Runs the step that a graph captures. It copies nothing to or from the host."""
        num_fields = len(DeviceBatch._fields)
        batch = DeviceBatch(*inputs[:num_fields])
        position_ids, lora_slots, *sampling_batch = inputs[num_fields:]
        routing = adapters.graph_routing(lora_slots)
        with self._model.use_routing(routing):
            attention = PagedAttention(self.cache.layers, self.cache.table, batch, None)
            hidden = self._model.forward_packed_text(batch.tokens, position_ids, attention)
        logits = self._model.head.logits(hidden, routing)
        tokens, logprobs = sample_with_kernel(logits, sampling_batch)
        return StepOutput(hidden, tokens, logprobs)

    def _plan(self, chunks: Chunks[Adapter]) -> tuple[PagedBatch, Array]:
        """Returns a step's batch, and its position ids as [axes, rows]."""
        self.cache.prepare_table(chunks)
        batch = plan_paged_batch(chunks, self._tile_sizes)
        if self._model.vision and self._model.vision.on_grid:
            return batch, np.concatenate(self._positions.for_chunks(chunks), 1)
        return batch, batch.positions[None]

    def _fill_pending_tokens(self, batch: PagedBatch, tensors: Sequence[Tensor]) -> None:
        """Copies in the previous step's tokens on the device, if the step was planned ahead."""
        if batch.tokens[0] == PENDING_TOKEN:
            device_tokens = tensors[0]
            device_tokens[: len(batch.tokens)].copy_(self.last_tokens)

    def _clear_graphs(self) -> None:
        if self.graphs:
            self.graphs.clear()


def _kernel_tile_sizes(model: TorchModel) -> TileSizes:
    """Returns tile sizes that suit the kernel in all of the model's layers."""
    from tinsmith.backends.torch.kernels.paged_attention import tile_sizes

    return min(
        tile_sizes(shape.heads // shape.kv_heads, model.dtype)
        for shape in model.attention_shapes.values()
    )
