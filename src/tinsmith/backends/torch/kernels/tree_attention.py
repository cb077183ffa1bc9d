"""FlashAttention over a pack's prefix trees, forward and backward.

It visits only the tiles that some query sees, which `packing/tile_mask.py` lists. Tensors are
[tokens, heads, head_dim], and `lse` is the log-sum-exp of a query's scores. No sum uses atomics, so
gradients are deterministic. A *node* is a token's index in the pack, in depth-first order, so a
node's descendants are those between it and its `subtree_end`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.device import upload_all
from tinsmith.backends.torch.kernels.common import (
    LOG2_E,
    MAX_REGISTERS,
    block_size,
    dot,
    load_rows,
    online_softmax,
    scaled_scores,
    store_rows,
)
from tinsmith.packing.prefix_tree import Pack
from tinsmith.packing.tile_mask import tile_lists


class _Tiling(NamedTuple):
    """The launch configuration of one kernel."""

    outer: int  # The tokens that one program computes: queries, or keys for `_backward_kv`.
    inner: int  # The tokens of the other kind in each iteration of its loop.
    num_warps: int
    num_stages: int


# The tilings of `_forward`, `_backward_q` and `_backward_kv`, by the bytes of one head.
# These are the largest tiles that spill no registers, and fit the 99 KB of shared memory that
# consumer cards have.
_TILINGS = {
    128: (_Tiling(128, 64, 8, 3), _Tiling(128, 32, 8, 3), _Tiling(64, 32, 8, 3)),
    256: (_Tiling(128, 64, 8, 2), _Tiling(128, 32, 8, 2), _Tiling(64, 32, 8, 2)),
    512: (_Tiling(32, 16, 8, 2), _Tiling(32, 16, 8, 2), _Tiling(32, 16, 8, 1)),
    1024: (_Tiling(16, 16, 8, 1), _Tiling(16, 16, 8, 1), _Tiling(16, 16, 8, 1)),
}


class TreeKernel:
    """One pack's attention, for layers with one window."""

    def __init__(self, pack: Pack, window: int | None, device: torch.device) -> None:
        self._pack = pack
        self._window = window
        self._device = device
        self._tree = upload_all([pack.subtree_end, pack.positions], device)
        self._tile_lists: dict[tuple[_Tiling, bool], list[Tensor]] = {}

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and its log-sum-exp as [tokens, heads] in fp32."""
        output = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        self._launch(_forward, 0, q, k, v, scale, sinks, output, lse)
        return output, lse.T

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
        grad = grad.contiguous()
        lse = lse.T
        grad_q = q.new_empty(q.shape)
        grad_k = k.new_empty(k.shape)
        grad_v = v.new_empty(v.shape)
        # The first kernel writes each query's `dot(grad, output)` here, for the second to read.
        deltas = torch.empty_like(lse)
        self._launch(_backward_q, 1, q, k, v, scale, output, grad, lse, deltas, grad_q)
        self._launch(_backward_kv, 2, q, k, v, scale, grad, lse, deltas, grad_k, grad_v)
        return grad_q, grad_k, grad_v

    def _launch(
        self,
        kernel: Any,
        kernel_index: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        *others: Any,
    ) -> None:
        """Launches a kernel. `kernel_index` is its place in a row of `_TILINGS`.

        `others` are the kernel's own tensors, which its signature has after q, k and v.
        """
        q, k, v = (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in (q, k, v))
        tokens, heads, key_dim = q.shape
        _, kv_heads, value_dim = v.shape
        head_bytes = block_size(max(key_dim, value_dim)) * q.itemsize
        min_head_bytes = 128 if q.itemsize == 2 else 512  # fp32 always gets small tiles.
        tiling = _TILINGS[max(head_bytes, min_head_bytes)][kernel_index]
        by_key = kernel is _backward_kv
        if (tiling, by_key) not in self._tile_lists:
            lists = tile_lists(self._pack, self._window, tiling.outer, tiling.inner, by_key=by_key)
            self._tile_lists[tiling, by_key] = upload_all(lists, self._device)
        kernel[triton.cdiv(tokens, tiling.outer), kv_heads if by_key else heads](
            q,
            k,
            v,
            *others,
            *self._tree,
            *self._tile_lists[tiling, by_key],
            q.stride(0),
            k.stride(0),
            v.stride(0),
            tokens,
            scale,
            self._window,
            HEADS=heads,
            GROUP=heads // kv_heads,
            KEY_DIM=key_dim,
            KEY_BLOCK=block_size(key_dim),
            VALUE_DIM=value_dim,
            VALUE_BLOCK=block_size(value_dim),
            OUTER=tiling.outer,
            INNER=tiling.inner,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            maxnreg=MAX_REGISTERS,
        )


@triton.jit
def _is_visible(queries, keys, subtree_end_ptr, positions_ptr, tokens, window):
    """Returns which query sees which key, given one as a column and the other as a row.

    A query sees itself and its ancestors. Padding sees nothing, and nothing sees it.
    """
    subtree_end = tl.load(subtree_end_ptr + keys, mask=keys < tokens, other=0).to(tl.int32)
    visible = (keys <= queries) & (queries < subtree_end)
    if window is not None:
        query_positions = tl.load(positions_ptr + queries, mask=queries < tokens, other=0)
        query_positions = query_positions.to(tl.int32)
        key_positions = tl.load(positions_ptr + keys, mask=keys < tokens, other=0).to(tl.int32)
        visible &= query_positions - key_positions < window
    return visible


@triton.jit
def _load_head(base, nodes, stride, head, tokens, DIM: tl.constexpr, BLOCK: tl.constexpr):
    return load_rows(base + head * DIM, nodes.to(tl.int64) * stride, nodes < tokens, DIM, BLOCK)


@triton.jit
def _store_head(base, nodes, heads, head, tokens, rows, DIM: tl.constexpr, BLOCK: tl.constexpr):
    store_rows(base, (nodes.to(tl.int64) * heads + head) * DIM, nodes < tokens, rows, DIM, BLOCK)


@triton.jit
def _visit_range(bounds_ptr, tile, masked: tl.constexpr):
    """Returns the range in `tiles_ptr` of the tiles to visit, either with or without a mask."""
    bounds = bounds_ptr + 2 * tile + masked
    return tl.load(bounds).to(tl.int32), tl.load(bounds + 1).to(tl.int32)


@triton.jit(do_not_specialize=["tokens", "window"])
def _forward(
    q_ptr,
    k_ptr,
    v_ptr,
    sinks_ptr,
    output_ptr,
    lse_ptr,
    subtree_end_ptr,
    positions_ptr,
    bounds_ptr,
    tiles_ptr,
    q_stride,
    k_stride,
    v_stride,
    tokens,
    scale,
    window,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
):
    # The last tiles have the most work, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    head = tl.program_id(1)
    queries = tile * OUTER + tl.arange(0, OUTER)
    q = _load_head(q_ptr, queries, q_stride, head, tokens, KEY_DIM, KEY_BLOCK)
    row_max = tl.full([OUTER], float("-inf"), tl.float32)
    row_sum = tl.zeros([OUTER], tl.float32)
    acc = tl.zeros([OUTER, VALUE_BLOCK], tl.float32)
    if sinks_ptr is not None:  # A sink is one more key, whose value is zero.
        row_max = row_sum + tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        row_sum += 1.0
    for masked in tl.static_range(2):
        first, stop = _visit_range(bounds_ptr, tile, masked)
        for visit in range(first, stop):
            keys = tl.load(tiles_ptr + visit).to(tl.int32) * INNER + tl.arange(0, INNER)
            k = _load_head(k_ptr, keys, k_stride, head // GROUP, tokens, KEY_DIM, KEY_BLOCK)
            v = _load_head(v_ptr, keys, v_stride, head // GROUP, tokens, VALUE_DIM, VALUE_BLOCK)
            scores = scaled_scores(q, k, scale)
            if masked:
                visible = _is_visible(
                    queries[:, None], keys[None, :], subtree_end_ptr, positions_ptr, tokens, window
                )
                scores = tl.where(visible, scores, float("-inf"))
            row_max, row_sum, acc = online_softmax(scores, v, row_max, row_sum, acc)
    row_sum = tl.where(queries < tokens, row_sum, 1.0)
    output = acc / row_sum[:, None]
    _store_head(output_ptr, queries, HEADS, head, tokens, output, VALUE_DIM, VALUE_BLOCK)
    lse = (row_max + tl.log2(row_sum)) / LOG2_E
    tl.store(lse_ptr + head * tokens + queries, lse, mask=queries < tokens)


@triton.jit(do_not_specialize=["tokens", "window"])
def _backward_q(
    q_ptr,
    k_ptr,
    v_ptr,
    output_ptr,
    grad_ptr,
    lse_ptr,
    deltas_ptr,
    grad_q_ptr,
    subtree_end_ptr,
    positions_ptr,
    bounds_ptr,
    tiles_ptr,
    q_stride,
    k_stride,
    v_stride,
    tokens,
    scale,
    window,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
):
    """Computes the gradient of one tile of queries in one head, and their `deltas`."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    head = tl.program_id(1)
    queries = tile * OUTER + tl.arange(0, OUTER)
    q = _load_head(q_ptr, queries, q_stride, head, tokens, KEY_DIM, KEY_BLOCK)
    grad = _load_head(grad_ptr, queries, HEADS * VALUE_DIM, head, tokens, VALUE_DIM, VALUE_BLOCK)
    output = _load_head(
        output_ptr, queries, HEADS * VALUE_DIM, head, tokens, VALUE_DIM, VALUE_BLOCK
    )
    deltas = tl.sum(grad.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(deltas_ptr + head * tokens + queries, deltas, mask=queries < tokens)
    lse = tl.load(lse_ptr + head * tokens + queries, mask=queries < tokens, other=0.0) * LOG2_E
    grad_q = tl.zeros([OUTER, KEY_BLOCK], tl.float32)
    for masked in tl.static_range(2):
        first, stop = _visit_range(bounds_ptr, tile, masked)
        for visit in range(first, stop):
            keys = tl.load(tiles_ptr + visit).to(tl.int32) * INNER + tl.arange(0, INNER)
            k = _load_head(k_ptr, keys, k_stride, head // GROUP, tokens, KEY_DIM, KEY_BLOCK)
            v = _load_head(v_ptr, keys, v_stride, head // GROUP, tokens, VALUE_DIM, VALUE_BLOCK)
            scores = scaled_scores(q, k, scale)
            if masked:
                visible = _is_visible(
                    queries[:, None], keys[None, :], subtree_end_ptr, positions_ptr, tokens, window
                )
                scores = tl.where(visible, scores, float("-inf"))
            probabilities = tl.exp2(scores - lse[:, None])
            grad_probabilities = dot(grad, tl.trans(v), tl.zeros([OUTER, INNER], tl.float32))
            grad_q = dot(probabilities * (grad_probabilities - deltas[:, None]), k, grad_q)
    _store_head(grad_q_ptr, queries, HEADS, head, tokens, grad_q * scale, KEY_DIM, KEY_BLOCK)


@triton.jit(do_not_specialize=["tokens", "window"])
def _backward_kv(
    q_ptr,
    k_ptr,
    v_ptr,
    grad_ptr,
    lse_ptr,
    deltas_ptr,
    grad_k_ptr,
    grad_v_ptr,
    subtree_end_ptr,
    positions_ptr,
    bounds_ptr,
    tiles_ptr,
    q_stride,
    k_stride,
    v_stride,
    tokens,
    scale,
    window,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
):
    """Computes the gradients of one tile of keys and values. Its scores are [keys, queries]."""
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    keys = tile * OUTER + tl.arange(0, OUTER)
    k = _load_head(k_ptr, keys, k_stride, kv_head, tokens, KEY_DIM, KEY_BLOCK)
    v = _load_head(v_ptr, keys, v_stride, kv_head, tokens, VALUE_DIM, VALUE_BLOCK)
    grad_k = tl.zeros([OUTER, KEY_BLOCK], tl.float32)
    grad_v = tl.zeros([OUTER, VALUE_BLOCK], tl.float32)
    for masked in tl.static_range(2):
        first, stop = _visit_range(bounds_ptr, tile, masked)
        # The loop visits each tile of queries once for each query head.
        for visit in range(first * GROUP, stop * GROUP):
            head = kv_head * GROUP + visit % GROUP
            query_tile = tl.load(tiles_ptr + visit // GROUP).to(tl.int32)
            queries = query_tile * INNER + tl.arange(0, INNER)
            q = _load_head(q_ptr, queries, q_stride, head, tokens, KEY_DIM, KEY_BLOCK)
            grad = _load_head(
                grad_ptr, queries, HEADS * VALUE_DIM, head, tokens, VALUE_DIM, VALUE_BLOCK
            )
            lse = (
                tl.load(lse_ptr + head * tokens + queries, mask=queries < tokens, other=0.0)
                * LOG2_E
            )
            deltas = tl.load(deltas_ptr + head * tokens + queries, mask=queries < tokens, other=0.0)
            scores = scaled_scores(k, q, scale)
            if masked:
                visible = _is_visible(
                    queries[None, :], keys[:, None], subtree_end_ptr, positions_ptr, tokens, window
                )
                scores = tl.where(visible, scores, float("-inf"))
            probabilities = tl.exp2(scores - lse[None, :])
            grad_v = dot(probabilities, grad, grad_v)
            grad_probabilities = dot(v, tl.trans(grad), tl.zeros([OUTER, INNER], tl.float32))
            grad_k = dot(probabilities * (grad_probabilities - deltas[None, :]), q, grad_k)
    _store_head(
        grad_k_ptr, keys, HEADS // GROUP, kv_head, tokens, grad_k * scale, KEY_DIM, KEY_BLOCK
    )
    _store_head(grad_v_ptr, keys, HEADS // GROUP, kv_head, tokens, grad_v, VALUE_DIM, VALUE_BLOCK)
