"""Attention over a pack's prefix trees, for training. Its cost follows the trees, and not the square of the pack."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.attention.interface import AttentionOptions
from tinsmith.backends.torch.attention.partial import (
    additive_mask,
    attend,
    attend_backward,
    is_fused,
)
from tinsmith.backends.torch.attention.strips import Strips, suits_strips
from tinsmith.backends.torch.device import upload_all
from tinsmith.packing.prefix_tree import Block, Pack

_MASKED_QUERIES, _MASKED_KEYS = 512, 4096  # the most in one call that has a mask


class _Implementation(Protocol):
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and the log of each softmax's sum: [tokens, heads] in fp32."""

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        log_sums: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]: ...


class TreeAttention:
    """The `Attention` of one pack: one kernel for each layer, or in plain PyTorch a few calls for each block."""

    def __init__(self, pack: Pack, device: torch.device, *, use_kernel: bool = False) -> None:
        self._pack = pack
        self._device = device
        self._use_kernel = use_kernel
        self._suits_strips = device.type == "cpu" and not use_kernel and suits_strips(pack)
        self._strips: dict[Hashable, Strips] = {}
        self._implementations: dict[Hashable, _Implementation] = {}

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        scale, window, sinks = options
        kind = window, q.shape[1] // k.shape[1], is_fused(k, v)
        if self._suits_strips and sinks is None:
            if kind not in self._strips:
                self._strips[kind] = Strips(self._pack, window, q.shape[1] // k.shape[1])
            return self._strips[kind](q, k, v, scale)
        if kind not in self._implementations:
            self._implementations[kind] = self._implementation(window, is_fused(k, v))
        output: Tensor = _TreeFunction.apply(q, k, v, sinks, scale, self._implementations[kind])
        return output

    def _implementation(self, window: int | None, fused: bool) -> _Implementation:
        if not self._use_kernel:
            return _Blockwise(self._pack, window, self._device, fused=fused)
        from tinsmith.backends.torch.kernels.tree_attention import TreeKernel

        return TreeKernel(self._pack, window, self._device)


class _TreeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        scale: float,
        implementation: _Implementation,
    ) -> Tensor:
        output, log_sums = implementation.forward(q, k, v, scale, sinks)
        ctx.scale = scale
        ctx.implementation = implementation
        ctx.save_for_backward(q, k, v, output, log_sums, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sums, sinks = ctx.saved_tensors
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            deltas = (grad.float() * output).sum(2)
            grad_sinks = -((sinks - log_sums).exp() * deltas).sum(0).to(sinks.dtype)
        return (
            *ctx.implementation.backward(grad, q, k, v, output, log_sums, ctx.scale),
            grad_sinks,
            None,
            None,
        )


class _Part(NamedTuple):
    """Some queries' attention to some of their keys, which is one call."""

    queries: slice
    keys: Any  # their nodes: on the host while planning, and then on the device
    masked: bool = False
    causal: bool = False


class _Blockwise:
    """The plain implementation. It gathers a part's keys only while that part runs, so a trunk is never kept twice."""

    def __init__(
        self, pack: Pack, window: int | None, device: torch.device, *, fused: bool
    ) -> None:
        self._window = window
        parts = [part for block in pack.blocks for part in _parts(pack, block, window, fused=fused)]
        arrays = [pack.subtree_end, pack.positions, *(part.keys for part in parts)]
        self._subtree_end, self._positions, *keys = upload_all(arrays, device)
        self._parts = [part._replace(keys=nodes) for part, nodes in zip(parts, keys, strict=True)]

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        output = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float32)
        log_sums = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
        if sinks is not None:
            log_sums.copy_(sinks)
        for part in self._parts:
            own_k, own_v = (_batched(each.index_select(0, part.keys)) for each in (k, v))
            mask = self._mask(part, q.dtype)
            results = attend(
                _batched(q[part.queries]), own_k, own_v, mask, scale, causal=part.causal
            )
            own_output, own_log_sums = map(_unbatched, results)
            share = torch.sigmoid(own_log_sums - log_sums[part.queries])
            output[part.queries].lerp_(own_output.float(), share[..., None])
            log_sums[part.queries] = torch.logaddexp(log_sums[part.queries], own_log_sums)
        return output.to(q.dtype), log_sums

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        log_sums: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_q, grad_k, grad_v = (
            each.new_zeros(each.shape, dtype=torch.float32) for each in (q, k, v)
        )
        for part in self._parts:
            own_grad, own_q, own_output, own_log_sums = (
                _batched(each[part.queries]) for each in (grad, q, output, log_sums)
            )
            own_k, own_v = (_batched(each.index_select(0, part.keys)) for each in (k, v))
            merged, mask = (own_output, own_log_sums), self._mask(part, q.dtype)
            terms = attend_backward(
                own_grad, own_q, own_k, own_v, merged, mask, scale, causal=part.causal
            )
            q_term, k_term, v_term = (_unbatched(term).float() for term in terms)
            grad_q[part.queries] += q_term
            grad_k.index_add_(0, part.keys, k_term)
            grad_v.index_add_(0, part.keys, v_term)
        return grad_q.to(q.dtype), grad_k.to(k.dtype), grad_v.to(v.dtype)

    def _mask(self, part: _Part, dtype: torch.dtype) -> Tensor | None:
        if not part.masked:
            return None
        queries = torch.arange(part.queries.start, part.queries.stop, device=part.keys.device)[
            :, None
        ]
        visible = (part.keys <= queries) & (queries < self._subtree_end[part.keys])
        if self._window is not None:
            visible &= self._positions[queries] - self._window < self._positions[part.keys]
        return additive_mask(visible, dtype)


def _parts(pack: Pack, block: Block, window: int | None, *, fused: bool) -> Iterator[_Part]:
    keys = pack.keys(block)
    if fused and block.is_chain and (window is None or len(keys) <= window):
        queries = slice(block.start, block.stop)
        yield _Part(queries, keys[len(block.context) :], causal=True)
        if len(block.context):
            yield _Part(queries, block.context)
        return
    for start in range(block.start, block.stop, _MASKED_QUERIES):
        queries = slice(start, min(start + _MASKED_QUERIES, block.stop))
        in_sight = keys < queries.stop
        if window is not None:
            in_sight &= pack.positions[keys] > pack.positions[queries].min() - window
        nodes = keys[in_sight]
        for own in np.array_split(nodes, -(-len(nodes) // _MASKED_KEYS)):
            yield _Part(queries, own, masked=True)


def _batched(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _unbatched(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)
