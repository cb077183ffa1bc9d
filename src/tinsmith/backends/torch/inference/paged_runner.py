"""Runs sampling steps on the paged KV cache: any step operation by operation, or a decoding step as one graph."""

import functools
import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.common.sampler_limits import cache_capacity, step_limits
from tinsmith.backends.torch.attention.paged import PLAIN_TILES, DeviceBatch, PagedAttention
from tinsmith.backends.torch.device import upload_all
from tinsmith.backends.torch.inference.adapter_routing import StepAdapters
from tinsmith.backends.torch.inference.cuda_graphs import DecodeGraphs, RecordingError, graph_size
from tinsmith.backends.torch.inference.kv_cache import PagedKVCache
from tinsmith.backends.torch.inference.positions import Positions
from tinsmith.backends.torch.inference.sampling import sample_with_kernel
from tinsmith.backends.torch.lora.adapter import Adapter, Routing
from tinsmith.backends.torch.lora.slots import NO_SLOT
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.core.images import FIRST_PATCH_ID
from tinsmith.core.training import Array
from tinsmith.inference.paged_batch import PagedBatch, TileSizes, pad_rows, plan_batch
from tinsmith.inference.paged_scheduler import PagedScheduler
from tinsmith.inference.request import SequenceOutput
from tinsmith.inference.sampler import Chunks
from tinsmith.inference.sampling_batch import SamplingBatch
from tinsmith.inference.sequence import PENDING_TOKEN

logger = logging.getLogger(__name__)

_SLACK = 0.03  # of a GPU's memory after the weights, for fragmentation
_LOGIT_COPIES = 4  # of a full batch's logits: a step's own, and those that graphs of all sizes keep


class PagedRunner:
    def __init__(self, model: TorchModel, settings: TorchSettings, *, elastic: bool) -> None:
        self._model = model
        self._positions = Positions(model)
        self._use_kernel = not model.kernels.why_not("paged_attention")
        self._tile_sizes = _kernel_tile_sizes(model) if self._use_kernel else PLAIN_TILES
        self.graphs: DecodeGraphs | None = None
        self.last_tokens = torch.empty(
            0
        )  # that the step before sampled, for one that was planned ahead

        on_cpu = model.device.type == "cpu"
        max_sequences, prefill_tokens = step_limits(settings, on_cpu=on_cpu)
        shapes = model.attention_shapes.values()
        self.token_bytes = (
            sum(each.kv_heads * (each.key_dim + each.value_dim) for each in shapes)
            * model.dtype.itemsize
        )
        available = model.memory_pool.total()
        self.working_bytes = (
            0 if on_cpu else _working_bytes(model, max_sequences, prefill_tokens, available)
        )
        fitting = (available - self.working_bytes) // self.token_bytes
        if fitting < 1:
            raise UserError(
                f"there is no memory left for a KV cache, beside the weights of {model.info.name}"
            )
        if on_cpu or settings.kv_cache_tokens or not elastic:
            self.capacity = cache_capacity(
                settings, fitting, model.info.context_length, on_cpu=on_cpu
            )
        else:
            self.capacity = fitting
        self.cache = PagedKVCache(model, self.capacity, max_sequences, self._drop_graphs)
        self.scheduler: PagedScheduler[SequenceOutput[Adapter]] = PagedScheduler(
            self.cache.slots, max_sequences, prefill_tokens
        )

    def forward(self, chunks: Chunks[Adapter], routing: Routing) -> Tensor:
        """Returns the hidden states of the chunks' tokens, one after another."""
        model = self._model
        batch, rope_positions = self._plan(chunks)
        *tensors, device_positions = upload_all([*batch, rope_positions], model.device)
        on_device = DeviceBatch(*tensors)
        self._fill_pending(batch, tensors)
        attention = PagedAttention(
            self.cache.layers, self.cache.table, on_device, None if self._use_kernel else batch
        )
        with model.routed(routing):
            if batch.tokens.max() < FIRST_PATCH_ID:
                hidden = model.packed_text_hidden(on_device.tokens, device_positions, attention)
            else:
                images = [
                    image
                    for chunk in chunks
                    for image in chunk.sequence.output.state.request.images
                ]
                hidden = model.packed_hidden(batch.tokens, rope_positions, attention, images)
        self.scheduler.commit(chunks)
        return hidden

    def replay(
        self, chunks: Chunks[Adapter], adapters: StepAdapters, settings: SamplingBatch
    ) -> tuple[Tensor, ...] | None:
        """Runs a decoding step as one graph, and returns each row's hidden state, token and log-probability.

        It returns None for a step that no graph can run.
        """
        if not (
            self.graphs and adapters.can_be_recorded and all(chunk.decodes for chunk in chunks)
        ):
            return None
        batch, rope_positions = self._plan(chunks)
        size = graph_size(len(chunks))
        arrays = [
            *batch.padded(size, self.cache.slots.capacity, len(self.cache.table) - 1),
            pad_rows(rope_positions.T, size).T,
            pad_rows(
                adapters.row_slots([chunk.sequence.version for chunk in chunks]), size, NO_SLOT
            ),
            *(pad_rows(setting, size) for setting in settings),
        ]
        decode, amend = (
            functools.partial(self._decode, adapters),
            functools.partial(self._fill_pending, batch),
        )
        try:
            outputs = self.graphs.run(adapters.owner or self, arrays, decode, amend)
        except RecordingError as error:
            self.drop_graphs_for_good(f"a graph could not be recorded ({error})")
            return None
        self.scheduler.commit(chunks)
        return tuple(output[: len(chunks)] for output in outputs)

    def drop_graphs_for_good(self, reason: str) -> None:
        self.graphs = None
        logger.warning(
            "%s decodes WITHOUT CUDA GRAPHS, which is slower, because %s.",
            self._model.info.name,
            reason,
        )

    def _decode(self, adapters: StepAdapters, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The function that a graph records. It reads nothing of the host's, and nothing back from the device."""
        fields = len(DeviceBatch._fields)
        batch = DeviceBatch(*inputs[:fields])
        rope_positions, row_slots, *settings = inputs[fields:]
        routing = adapters.recorded_routing(row_slots)
        with self._model.routed(routing):
            attention = PagedAttention(self.cache.layers, self.cache.table, batch, None)
            hidden = self._model.packed_text_hidden(batch.tokens, rope_positions, attention)
        return hidden, *sample_with_kernel(self._model.head.logits(hidden, routing), settings)

    def _plan(self, chunks: Chunks[Adapter]) -> tuple[PagedBatch, Array]:
        """Also returns the positions that the model is given: [axes, rows]."""
        self.cache.prepare_table(chunks)
        batch = plan_batch(chunks, self._tile_sizes)
        if self._model.vision and self._model.vision.on_grid:
            return batch, np.concatenate(self._positions.of(chunks), 1)
        return batch, batch.positions[None]

    def _fill_pending(self, batch: PagedBatch, tensors: Sequence[Tensor]) -> None:
        if batch.tokens[0] == PENDING_TOKEN:
            tensors[0][: len(batch.tokens)].copy_(self.last_tokens)

    def _drop_graphs(self) -> None:
        if self.graphs:
            self.graphs.clear()


def _kernel_tile_sizes(model: TorchModel) -> TileSizes:
    from tinsmith.backends.torch.kernels.paged_attention import tile_sizes

    return min(
        tile_sizes(shape.heads // shape.kv_heads, model.dtype)
        for shape in model.attention_shapes.values()
    )


def _working_bytes(
    model: TorchModel, max_sequences: int, prefill_tokens: int, available: int
) -> int:
    """Returns the memory that the cache must leave free on a GPU, for the largest step."""
    activations = (max_sequences + prefill_tokens) * model.activation_sizes.layer_bytes
    logits = _LOGIT_COPIES * max_sequences * model.info.vocab_size * torch.float32.itemsize
    resizing = available / (2 * len(model.attention_shapes))  # one layer's keys are held twice
    return math.ceil(activations + logits + resizing + _SLACK * available)
