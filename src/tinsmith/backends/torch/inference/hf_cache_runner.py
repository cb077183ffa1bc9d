"""Runs sampling steps on the fallback path, with the model's own `transformers` cache."""

from typing import Any

import numpy as np
from torch import Tensor

from tinsmith.backends.common.memory_budget import step_limits
from tinsmith.backends.torch.device import free_memory
from tinsmith.backends.torch.inference import cache_sizing
from tinsmith.backends.torch.inference.hf_cache import join_caches
from tinsmith.backends.torch.inference.positions import PositionIds
from tinsmith.backends.torch.lora.adapter import Adapter, Routing
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.inference.request import SequenceOutput
from tinsmith.inference.sampler import Chunks
from tinsmith.inference.static_batch import StaticBatchScheduler


class HFCacheRunner:
    """Runs static batches, for a model whose layers cannot use the paged KV cache."""

    def __init__(self, model: TorchModel, settings: TorchSettings) -> None:
        if settings.prefill_tokens and not model.splits_prompts:
            raise UserError(
                f"prefill_tokens does not apply to {model.info.name}, "
                "whose prompts must be run whole"
            )
        self._model = model
        self._positions = PositionIds(model)
        on_cpu = model.device.type == "cpu"
        max_sequences, prefill_tokens = step_limits(settings, on_cpu=on_cpu)
        fixed_state_tokens = cache_sizing.fixed_state_tokens(model)
        self.capacity = cache_sizing.capacity(model, settings, free_memory(model.device))
        self.scheduler: StaticBatchScheduler[SequenceOutput[Adapter]] = StaticBatchScheduler(
            self.capacity + fixed_state_tokens,
            max_sequences,
            prefill_tokens if model.splits_prompts else self.capacity,
            fixed_state_tokens=fixed_state_tokens,
            can_join_caches=model.joins_caches,
        )

    def forward(self, chunks: Chunks[Adapter], routing: Routing) -> Tensor:
        """Runs a step, and returns the hidden states of all the chunks' tokens in order."""
        tokens = np.array([chunk.tokens for chunk in chunks])
        images = chunks[0].sequence.output.state.request.images
        positions = np.stack(self._positions.for_chunks(chunks), 1)
        cached_lengths = [chunk.start for chunk in chunks]
        with self._model.use_routing(routing):
            hidden, cache = self._model.forward_cached(
                tokens, positions, images, self._gather_cache(chunks), cached_lengths
            )
        self.scheduler.record(cache, chunks)
        return hidden

    def _gather_cache(self, chunks: Chunks[Adapter]) -> Any:
        """Returns the model's cache with a row for each chunk, or None at the start of a prompt."""
        sources = self.scheduler.source_caches(chunks)
        if not sources:
            return None
        first, first_rows = sources[0]
        if len(sources) == 1 and first_rows == list(range(first.rows)):
            return first.state
        all_rows = [self._model.tensor(np.array(rows)) for _, rows in sources]
        if self._model.joins_caches:
            length = max(chunk.start for chunk in chunks)
            return join_caches([cache.state for cache, _ in sources], all_rows, length)
        first.state.reorder_cache(all_rows[0])
        return first.state
