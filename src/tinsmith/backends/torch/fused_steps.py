"""Runs the sampling steps that suit the fused decoder, with their adapters stacked, and as CUDA graphs if asked."""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tinsmith.backends.sampling.sampler import Chunks
from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.adapter_stack import AdapterStack
from tinsmith.backends.torch.cached_attention import CachedAttention, Pool, attention_inputs
from tinsmith.backends.torch.device import free_memory, upload
from tinsmith.backends.torch.frozen import Source
from tinsmith.backends.torch.fused_decoder import FusedDecoder, Projection
from tinsmith.backends.torch.graphs import Graphs
from tinsmith.backends.torch.model import BaseModel
from tinsmith.core.training import Array
from tinsmith.planning.fixed_step import fixed_step, grid_of, power_of_two
from tinsmith.planning.reads import Span, plan_reads

_STACK_SHARE = 0.15  # of the memory that is free
_WORTH_PADDING = 32  # rows for each adapter, which cost about as much as applying it by itself


class FusedSteps:
    def __init__(self, model: BaseModel, pool: Pool, graphs: Graphs | None) -> None:
        """Raises `UserError` for a model that does not suit."""
        self.decoder = FusedDecoder(model)
        self._device, self._pool, self._graphs = model.device, pool, graphs
        self._stack: AdapterStack | None = None

    def run(
        self, tokens: Array, positions: Array, spans: Sequence[Span], chunks: Chunks[Adapter], source: Source
    ) -> Tensor | None:
        """The hidden states. None, with nothing run, if the chunks' adapters are better applied one by one."""
        packed = source is not Source.ORIGINAL and self.decoder.can_pack
        merged = packed and source is Source.MERGED_COPY
        if (places := np.empty(0, np.int64) if merged else self._places(chunks)) is None:
            return None
        forward = functools.partial(self._forward, packed)
        if self._graphs and (fixed := fixed_step(spans)):
            rows, spans, read = fixed
            grid = grid_of(places[rows] if places.size else places, fixed=True)
            arrays = [tokens[rows], positions[rows], *grid, *attention_inputs(spans, [read])]
            return self._graphs.run(forward, arrays)[: len(tokens)]
        arrays = [tokens, positions, *grid_of(places, fixed=False), *attention_inputs(spans, plan_reads(spans))]
        return forward(*(upload(array, self._device) for array in arrays))

    def _forward(
        self, packed: bool, tokens: Tensor, positions: Tensor, grid: Tensor, cells: Tensor, *reads: Tensor
    ) -> Tensor:
        stack = self._stack if len(cells) else None

        def project(projection: Projection, x: Tensor) -> Tensor:
            y = projection(x, packed=packed)
            return stack.add(projection, x, y, grid, cells) if stack else y

        return self.decoder(tokens, positions, CachedAttention(self._pool, *reads), project)

    def _places(self, chunks: Chunks[Adapter]) -> Array | None:
        """Each row's place in the stack. It is empty where no row has an adapter."""
        adapters = {chunk.lane.version: chunk.lane.owner.job.adapter for chunk in chunks}
        ranks = [len(next(iter(each.lora.values())).a) for each in adapters.values() if each and each.lora]
        if not ranks:
            return np.empty(0, np.int64)
        versions = [chunk.lane.version for chunk in chunks for _ in chunk.tokens]
        if len(adapters) * (max(Counter(versions).values()) - _WORTH_PADDING) > len(versions):
            return None
        if not (stack := self._stack_for(len(adapters), max(ranks))):
            return None
        places = stack.hold(adapters)
        return np.array([places[version] for version in versions])

    def _stack_for(self, count: int, rank: int) -> AdapterStack | None:
        if not (self._stack and self._stack.suits(count, rank)):
            shape = self.decoder.projections, power_of_two(count), rank
            if AdapterStack.bytes_for(*shape) > _STACK_SHARE * free_memory(self._device):
                return None
            if self._graphs:
                self._graphs.clear()
            self._stack = None  # first, so that there are never two
            self._stack = AdapterStack(*shape)
        return self._stack
