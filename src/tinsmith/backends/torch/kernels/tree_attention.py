"""FlashAttention over a pack's prefix trees, forward and backward, which visits only the tiles that some query sees.

Tensors are [tokens, heads, head_dim]. No sum uses atomics, so a gradient is the same each time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.device import upload_all
from tinsmith.backends.torch.kernels.common import (
    ALL_REGISTERS,
    LOG2_E,
    dot,
    load_rows,
    online_softmax,
    padded,
    scaled_scores,
    store_rows,
)
from tinsmith.packing.prefix_tree import Pack
from tinsmith.packing.tile_mask import tile_lists


class _Tiling(NamedTuple):
    own: int  # tokens that a program owns: queries, or keys for their gradient
    visited: int  # tokens of the other kind in each turn of its loop
    num_warps: int
    num_stages: int


# By the bytes of a head: for the output, the queries' gradient, and that of the keys and values. These are the largest
# tiles that spill no registers, and fit the 99 KB of shared memory that consumer cards have.
_TILINGS = {
    128: (_Tiling(128, 64, 8, 3), _Tiling(128, 32, 8, 3), _Tiling(64, 32, 8, 3)),
    256: (_Tiling(128, 64, 8, 2), _Tiling(128, 32, 8, 2), _Tiling(64, 32, 8, 2)),
    512: (_Tiling(32, 16, 8, 2), _Tiling(32, 16, 8, 2), _Tiling(32, 16, 8, 1)),
    1024: (_Tiling(16, 16, 8, 1), _Tiling(16, 16, 8, 1), _Tiling(16, 16, 8, 1)),
}


class TreeKernel:
    """One pack's launches, for layers with one window."""

    def __init__(self, pack: Pack, window: int | None, device: torch.device) -> None:
        self._pack = pack
        self._window = window
        self._device = device
        self._tree = upload_all([pack.subtree_end, pack.positions], device)
        self._lists: dict[tuple[_Tiling, bool], list[Tensor]] = {}

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and the log of each softmax's sum: [tokens, heads] in fp32."""
        output = q.new_empty(*q.shape[:2], v.shape[2])
        log_sums = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        self._launch(_forward, 0, q, k, v, scale, sinks, output, log_sums)
        return output, log_sums.T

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
        grad, log_sums = grad.contiguous(), log_sums.T
        grad_q, grad_k, grad_v = (each.new_empty(each.shape) for each in (q, k, v))
        deltas = torch.empty_like(
            log_sums
        )  # the first kernel writes each row's `grad . output` for the second
        self._launch(_backward_q, 1, q, k, v, scale, output, grad, log_sums, deltas, grad_q)
        self._launch(_backward_kv, 2, q, k, v, scale, grad, log_sums, deltas, grad_k, grad_v)
        return grad_q, grad_k, grad_v

    def _launch(
        self, kernel: Any, stage: int, q: Tensor, k: Tensor, v: Tensor, scale: float, *others: Any
    ) -> None:
        q, k, v = (
            each if each.stride()[1:] == (each.shape[2], 1) else each.contiguous()
            for each in (q, k, v)
        )
        (tokens, heads, key_dim), (_, kv_heads, value_dim) = q.shape, v.shape
        head_bytes = padded(max(key_dim, value_dim)) * q.itemsize
        tiling = _TILINGS[max(head_bytes, 128 if q.itemsize == 2 else 512)][stage]
        by_key = kernel is _backward_kv
        if (tiling, by_key) not in self._lists:
            lists = tile_lists(self._pack, self._window, tiling.own, tiling.visited, by_key=by_key)
            self._lists[tiling, by_key] = upload_all(lists, self._device)
        kernel[triton.cdiv(tokens, tiling.own), kv_heads if by_key else heads](
            q,
            k,
            v,
            *others,
            *self._tree,
            *self._lists[tiling, by_key],
            q.stride(0),
            k.stride(0),
            v.stride(0),
            tokens,
            scale,
            self._window,
            HEADS=heads,
            GROUP=heads // kv_heads,
            KEY_DIM=key_dim,
            KEY_BLOCK=padded(key_dim),
            VALUE_DIM=value_dim,
            VALUE_BLOCK=padded(value_dim),
            OWN=tiling.own,
            VISITED=tiling.visited,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            maxnreg=ALL_REGISTERS,
        )


@triton.jit
def _is_visible(queries, keys, ends_ptr, positions_ptr, tokens, window):
    """One of `queries` and `keys` is a column and the other a row. Padding sees nothing, and nothing sees it."""
    ends = tl.load(ends_ptr + keys, mask=keys < tokens, other=0).to(tl.int32)
    visible = (keys <= queries) & (queries < ends)
    if window is not None:
        query_positions = tl.load(positions_ptr + queries, mask=queries < tokens, other=0).to(
            tl.int32
        )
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
def _visits(bounds_ptr, tile, masked: tl.constexpr):
    """Returns where a tile's list of wholly visible tiles starts and stops, or its list of those that need a mask."""
    bounds = bounds_ptr + 2 * tile + masked
    return tl.load(bounds).to(tl.int32), tl.load(bounds + 1).to(tl.int32)


@triton.jit(do_not_specialize=["tokens", "window"])
def _forward(
    q_ptr,
    k_ptr,
    v_ptr,
    sinks_ptr,
    output_ptr,
    log_sums_ptr,
    ends_ptr,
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
    OWN: tl.constexpr,
    VISITED: tl.constexpr,
):
    tile = (
        tl.num_programs(0) - 1 - tl.program_id(0)
    )  # the last tiles have the most work, so they start first
    head = tl.program_id(1)
    queries = tile * OWN + tl.arange(0, OWN)
    q = _load_head(q_ptr, queries, q_stride, head, tokens, KEY_DIM, KEY_BLOCK)
    top = tl.full([OWN], float("-inf"), tl.float32)
    mass = tl.zeros([OWN], tl.float32)
    total = tl.zeros([OWN, VALUE_BLOCK], tl.float32)
    if sinks_ptr is not None:  # a sink is one more key, whose value is zero
        top = mass + tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        mass += 1.0
    for masked in tl.static_range(2):
        first, stop = _visits(bounds_ptr, tile, masked)
        for visit in range(first, stop):
            keys = tl.load(tiles_ptr + visit).to(tl.int32) * VISITED + tl.arange(0, VISITED)
            k = _load_head(k_ptr, keys, k_stride, head // GROUP, tokens, KEY_DIM, KEY_BLOCK)
            v = _load_head(v_ptr, keys, v_stride, head // GROUP, tokens, VALUE_DIM, VALUE_BLOCK)
            scores = scaled_scores(q, k, scale)
            if masked:
                visible = _is_visible(
                    queries[:, None], keys[None, :], ends_ptr, positions_ptr, tokens, window
                )
                scores = tl.where(visible, scores, float("-inf"))
            top, mass, total = online_softmax(scores, v, top, mass, total)
    mass = tl.where(queries < tokens, mass, 1.0)
    _store_head(
        output_ptr, queries, HEADS, head, tokens, total / mass[:, None], VALUE_DIM, VALUE_BLOCK
    )
    tl.store(
        log_sums_ptr + head * tokens + queries,
        (top + tl.log2(mass)) / LOG2_E,
        mask=queries < tokens,
    )


@triton.jit(do_not_specialize=["tokens", "window"])
def _backward_q(
    q_ptr,
    k_ptr,
    v_ptr,
    output_ptr,
    grad_ptr,
    log_sums_ptr,
    deltas_ptr,
    grad_q_ptr,
    ends_ptr,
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
    OWN: tl.constexpr,
    VISITED: tl.constexpr,
):
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    head = tl.program_id(1)
    queries = tile * OWN + tl.arange(0, OWN)
    q = _load_head(q_ptr, queries, q_stride, head, tokens, KEY_DIM, KEY_BLOCK)
    grad = _load_head(grad_ptr, queries, HEADS * VALUE_DIM, head, tokens, VALUE_DIM, VALUE_BLOCK)
    output = _load_head(
        output_ptr, queries, HEADS * VALUE_DIM, head, tokens, VALUE_DIM, VALUE_BLOCK
    )
    deltas = tl.sum(grad.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(deltas_ptr + head * tokens + queries, deltas, mask=queries < tokens)
    log_sums = (
        tl.load(log_sums_ptr + head * tokens + queries, mask=queries < tokens, other=0.0) * LOG2_E
    )
    grad_q = tl.zeros([OWN, KEY_BLOCK], tl.float32)
    for masked in tl.static_range(2):
        first, stop = _visits(bounds_ptr, tile, masked)
        for visit in range(first, stop):
            keys = tl.load(tiles_ptr + visit).to(tl.int32) * VISITED + tl.arange(0, VISITED)
            k = _load_head(k_ptr, keys, k_stride, head // GROUP, tokens, KEY_DIM, KEY_BLOCK)
            v = _load_head(v_ptr, keys, v_stride, head // GROUP, tokens, VALUE_DIM, VALUE_BLOCK)
            scores = scaled_scores(q, k, scale)
            if masked:
                visible = _is_visible(
                    queries[:, None], keys[None, :], ends_ptr, positions_ptr, tokens, window
                )
                scores = tl.where(visible, scores, float("-inf"))
            probabilities = tl.exp2(scores - log_sums[:, None])
            grad_probabilities = dot(grad, tl.trans(v), tl.zeros([OWN, VISITED], tl.float32))
            grad_q = dot(probabilities * (grad_probabilities - deltas[:, None]), k, grad_q)
    _store_head(grad_q_ptr, queries, HEADS, head, tokens, grad_q * scale, KEY_DIM, KEY_BLOCK)


@triton.jit(do_not_specialize=["tokens", "window"])
def _backward_kv(
    q_ptr,
    k_ptr,
    v_ptr,
    grad_ptr,
    log_sums_ptr,
    deltas_ptr,
    grad_k_ptr,
    grad_v_ptr,
    ends_ptr,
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
    OWN: tl.constexpr,
    VISITED: tl.constexpr,
):
    """Its scores are transposed: [keys, queries]."""
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    keys = tile * OWN + tl.arange(0, OWN)
    k = _load_head(k_ptr, keys, k_stride, kv_head, tokens, KEY_DIM, KEY_BLOCK)
    v = _load_head(v_ptr, keys, v_stride, kv_head, tokens, VALUE_DIM, VALUE_BLOCK)
    grad_k = tl.zeros([OWN, KEY_BLOCK], tl.float32)
    grad_v = tl.zeros([OWN, VALUE_BLOCK], tl.float32)
    for masked in tl.static_range(2):
        first, stop = _visits(bounds_ptr, tile, masked)
        for visit in range(
            first * GROUP, stop * GROUP
        ):  # each tile of queries, for each query head
            head = kv_head * GROUP + visit % GROUP
            queries = tl.load(tiles_ptr + visit // GROUP).to(tl.int32) * VISITED + tl.arange(
                0, VISITED
            )
            q = _load_head(q_ptr, queries, q_stride, head, tokens, KEY_DIM, KEY_BLOCK)
            grad = _load_head(
                grad_ptr, queries, HEADS * VALUE_DIM, head, tokens, VALUE_DIM, VALUE_BLOCK
            )
            log_sums = (
                tl.load(log_sums_ptr + head * tokens + queries, mask=queries < tokens, other=0.0)
                * LOG2_E
            )
            deltas = tl.load(deltas_ptr + head * tokens + queries, mask=queries < tokens, other=0.0)
            scores = scaled_scores(k, q, scale)
            if masked:
                visible = _is_visible(
                    queries[None, :], keys[:, None], ends_ptr, positions_ptr, tokens, window
                )
                scores = tl.where(visible, scores, float("-inf"))
            probabilities = tl.exp2(scores - log_sums[None, :])
            grad_v = dot(probabilities, grad, grad_v)
            grad_probabilities = dot(v, tl.trans(grad), tl.zeros([OWN, VISITED], tl.float32))
            grad_k = dot(probabilities * (grad_probabilities - deltas[None, :]), q, grad_k)
    _store_head(
        grad_k_ptr, keys, HEADS // GROUP, kv_head, tokens, grad_k * scale, KEY_DIM, KEY_BLOCK
    )
    _store_head(grad_v_ptr, keys, HEADS // GROUP, kv_head, tokens, grad_v, VALUE_DIM, VALUE_BLOCK)
