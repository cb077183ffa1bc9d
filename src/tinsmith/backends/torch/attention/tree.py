"""Attention over a pack's prefix trees, for training.

Each token sees itself and its ancestors. The cost follows the size of the trees' paths, and not the
square of the pack's length.
"""

import math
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
    has_flash_kernel,
)
from tinsmith.backends.torch.attention.strips import StripAttention, suits_strips
from tinsmith.backends.torch.device import upload_all
from tinsmith.packing.prefix_tree import Block, Pack

# The largest call that has a mask.
_MAX_MASKED_QUERIES = 512
_MAX_MASKED_KEYS = 4096


class _Implementation(Protocol):
    """One pack's attention, outside autograd. Tensors are [tokens, heads, head_dim]."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and its log-sum-exp as [tokens, heads] in fp32."""

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        lse: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of q, k and v."""


class TreeAttention:
    """The `Attention` of one pack.

    It runs one Triton kernel for each layer, or in plain PyTorch a few calls for each block.
    """

    def __init__(self, pack: Pack, device: torch.device, *, use_kernel: bool = False) -> None:
        self._pack = pack
        self._device = device
        self._use_kernel = use_kernel
        self._suits_strips = device.type == "cpu" and not use_kernel and suits_strips(pack)
        # Layers of the same kind share a plan.
        self._strips: dict[Hashable, StripAttention] = {}
        self._implementations: dict[Hashable, _Implementation] = {}

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        scale, window, sinks = options
        group_size = q.shape[1] // k.shape[1]
        has_flash = has_flash_kernel(k, v)
        kind = (window, group_size, has_flash)
        if self._suits_strips and sinks is None:
            if kind not in self._strips:
                self._strips[kind] = StripAttention(self._pack, window, group_size)
            return self._strips[kind](q, k, v, scale)
        if kind not in self._implementations:
            self._implementations[kind] = self._new_implementation(window, has_flash)
        implementation = self._implementations[kind]
        output: Tensor = _TreeAttentionFunction.apply(q, k, v, sinks, scale, implementation)
        return output

    def _new_implementation(self, window: int | None, has_flash: bool) -> _Implementation:
        if not self._use_kernel:
            return _BlockwiseAttention(self._pack, window, self._device, has_flash=has_flash)
        from tinsmith.backends.torch.kernels.tree_attention import TreeKernel

        return TreeKernel(self._pack, window, self._device)


class _TreeAttentionFunction(torch.autograd.Function):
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
        output, lse = implementation.forward(q, k, v, scale, sinks)
        ctx.scale = scale
        ctx.implementation = implementation
        ctx.save_for_backward(q, k, v, output, lse, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, lse, sinks = ctx.saved_tensors
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            deltas = (grad.float() * output).sum(2)
            sink_probabilities = (sinks - lse).exp()
            grad_sinks = -(sink_probabilities * deltas).sum(0).to(sinks.dtype)
        grad_q, grad_k, grad_v = ctx.implementation.backward(grad, q, k, v, output, lse, ctx.scale)
        return grad_q, grad_k, grad_v, grad_sinks, None, None


class _Part(NamedTuple):
    """Some queries' attention to some of their keys, which takes one call of `attend`."""

    queries: slice
    keys: Any  # The keys' nodes: an array while planning, and then a tensor on the device.
    masked: bool = False
    causal: bool = False


class _BlockwiseAttention:
    """The plain implementation, which attends part by part and merges the results.

    A part's keys are gathered only while that part runs, so a shared prefix is never kept twice.
    """

    def __init__(
        self, pack: Pack, window: int | None, device: torch.device, *, has_flash: bool
    ) -> None:
        self._window = window
        parts: list[_Part] = []
        for block in pack.blocks:
            parts += _plan_parts(pack, block, window, has_flash=has_flash)
        arrays = [pack.subtree_end, pack.positions, *(part.keys for part in parts)]
        self._subtree_end, self._positions, *keys = upload_all(arrays, device)
        self._parts = [part._replace(keys=nodes) for part, nodes in zip(parts, keys, strict=True)]

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        output = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float32)
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
        if sinks is not None:
            lse.copy_(sinks)
        for part in self._parts:
            part_output, part_lse = attend(
                _to_batch(q[part.queries]),
                _to_batch(k.index_select(0, part.keys)),
                _to_batch(v.index_select(0, part.keys)),
                self._mask(part, q.dtype),
                scale,
                causal=part.causal,
            )
            part_lse = _from_batch(part_lse)
            part_weight = torch.sigmoid(part_lse - lse[part.queries])
            output[part.queries].lerp_(_from_batch(part_output).float(), part_weight[..., None])
            lse[part.queries] = torch.logaddexp(lse[part.queries], part_lse)
        return output.to(q.dtype), lse

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        lse: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_q = q.new_zeros(q.shape, dtype=torch.float32)
        grad_k = k.new_zeros(k.shape, dtype=torch.float32)
        grad_v = v.new_zeros(v.shape, dtype=torch.float32)
        for part in self._parts:
            part_grad_q, part_grad_k, part_grad_v = attend_backward(
                _to_batch(grad[part.queries]),
                _to_batch(q[part.queries]),
                _to_batch(k.index_select(0, part.keys)),
                _to_batch(v.index_select(0, part.keys)),
                _to_batch(output[part.queries]),
                _to_batch(lse[part.queries]),
                self._mask(part, q.dtype),
                scale,
                causal=part.causal,
            )
            grad_q[part.queries] += _from_batch(part_grad_q).float()
            grad_k.index_add_(0, part.keys, _from_batch(part_grad_k).float())
            grad_v.index_add_(0, part.keys, _from_batch(part_grad_v).float())
        return grad_q.to(q.dtype), grad_k.to(k.dtype), grad_v.to(v.dtype)

    def _mask(self, part: _Part, dtype: torch.dtype) -> Tensor | None:
        """Returns a part's additive [queries, keys] mask, if it needs one."""
        if not part.masked:
            return None
        queries = torch.arange(part.queries.start, part.queries.stop, device=part.keys.device)
        queries = queries[:, None]
        # Nodes are in depth-first order, so a key's descendants are the range up to `subtree_end`.
        visible = (part.keys <= queries) & (queries < self._subtree_end[part.keys])
        if self._window is not None:
            visible &= self._positions[queries] - self._window < self._positions[part.keys]
        return additive_mask(visible, dtype)


def _plan_parts(
    pack: Pack, block: Block, window: int | None, *, has_flash: bool
) -> Iterator[_Part]:
    """Yields parts that cover a block's attention, with no masks where the flash kernel allows."""
    keys = pack.keys(block)
    if has_flash and block.is_chain and (window is None or len(keys) <= window):
        queries = slice(block.start, block.stop)
        yield _Part(queries, keys[len(block.context) :], causal=True)
        if len(block.context):
            yield _Part(queries, block.context)
        return
    for start in range(block.start, block.stop, _MAX_MASKED_QUERIES):
        queries = slice(start, min(start + _MAX_MASKED_QUERIES, block.stop))
        may_be_seen = keys < queries.stop
        if window is not None:
            may_be_seen &= pack.positions[keys] > pack.positions[queries].min() - window
        nodes = keys[may_be_seen]
        for part_keys in np.array_split(nodes, math.ceil(len(nodes) / _MAX_MASKED_KEYS)):
            yield _Part(queries, part_keys, masked=True)


def _to_batch(x: Tensor) -> Tensor:
    """Turns [tokens, heads, ...] into [1, heads, tokens, ...]."""
    return x.transpose(0, 1)[None]


def _from_batch(x: Tensor) -> Tensor:
    """Turns [1, heads, tokens, ...] into [tokens, heads, ...]."""
    return x[0].transpose(0, 1)
