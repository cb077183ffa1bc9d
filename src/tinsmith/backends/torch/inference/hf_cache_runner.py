"""Runs sampling steps on the model's own cache, for a model whose layers cannot use the paged one."""

from typing import Any

import numpy as np
from torch import Tensor

from tinsmith.backends.common.sampler_limits import cache_capacity, step_limits
from tinsmith.backends.torch.device import free_memory
from tinsmith.backends.torch.inference.hf_cache import join
from tinsmith.backends.torch.inference.positions import Positions
from tinsmith.backends.torch.lora.adapter import Adapter, Routing
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.inference.request import SequenceOutput
from tinsmith.inference.sampler import Chunks
from tinsmith.inference.static_batch import StaticBatchScheduler


class HFCacheRunner:
    def __init__(self, model: TorchModel, settings: TorchSettings) -> None:
        if settings.prefill_tokens and not model.splits_prompts:
            raise UserError(
                f"prefill_tokens does not apply to {model.info.name}, "
                "whose prompts must be run whole"
            )
        self._model = model
        self._positions = Positions(model)
        on_cpu = model.device.type == "cpu"
        max_sequences, prefill_tokens = step_limits(settings, on_cpu=on_cpu)
        # Where nothing grows, a token of a prompt still needs its hidden state.
        token_bytes = model.token_bytes or model.head.weight[0].nbytes
        sequence_tokens = -(-model.sequence_bytes // token_bytes)
        fitting = free_memory(model.device) // token_bytes - sequence_tokens
        context = model.info.context_length
        self.capacity = cache_capacity(
            settings, fitting, context, on_cpu=on_cpu, sequence_tokens=sequence_tokens
        )
        self.scheduler: StaticBatchScheduler[SequenceOutput[Adapter]] = StaticBatchScheduler(
            self.capacity + sequence_tokens,
            max_sequences,
            prefill_tokens if model.splits_prompts else self.capacity,
            sequence_tokens=sequence_tokens,
            joins=model.joins_caches,
        )

    def forward(self, chunks: Chunks[Adapter], routing: Routing) -> Tensor:
        """Returns the hidden states of the chunks' tokens, one after another."""
        tokens = np.array([chunk.tokens for chunk in chunks])
        images = chunks[0].sequence.output.state.request.images
        positions = np.stack(self._positions.of(chunks), 1)
        lengths = [chunk.start for chunk in chunks]
        with self._model.routed(routing):
            hidden, cache = self._model.cached_hidden(
                tokens, positions, images, self._gathered(chunks), lengths
            )
        self.scheduler.record(cache, chunks)
        return hidden

    def _gathered(self, chunks: Chunks[Adapter]) -> Any:
        """Returns the model's cache with a row for each chunk, or None at the start of a prompt."""
        sources = self.scheduler.sources(chunks)
        if not sources:
            return None
        first, taken = sources[0]
        if len(sources) == 1 and taken == list(range(first.rows)):
            return first.state
        rows = [self._model.tensor(np.array(own)) for _, own in sources]
        if self._model.joins_caches:
            return join(
                [cache.state for cache, _ in sources], rows, max(chunk.start for chunk in chunks)
            )
        first.state.reorder_cache(rows[0])
        return first.state
