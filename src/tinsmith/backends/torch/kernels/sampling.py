"""Samples a token from each row of logits.

Every sampling setting is read from a tensor, so one CUDA graph serves any request.

A token's *weight* is its unnormalised probability. Top-k and top-p each become a threshold on the
weights. `tinsmith.inference.gumbel` explains the blocks and the noise.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.kernels.common import MAX_REGISTERS
from tinsmith.inference import gumbel

_BLOCKS_PER_TILE = 16


def sample(
    logits: Tensor, noise: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its log-probability. The settings are a `SamplingBatch`'s."""
    rows, vocab_size = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    logprobs = logits.new_empty(rows)
    _sample[(rows,)](
        logits.contiguous(),
        noise,
        temperature,
        top_k,
        top_p,
        tokens,
        logprobs,
        VOCAB=vocab_size,
        NOISE=noise.shape[1],
        BLOCK=gumbel.BLOCK,
        BLOCKS=_BLOCKS_PER_TILE,
        num_warps=8,
        maxnreg=MAX_REGISTERS,
    )
    return tokens, logprobs


@triton.jit
def _load_weights(logits_ptr, ids, max_logit, temperature, threshold, VOCAB: tl.constexpr):
    """Returns the weights of tokens `ids`. A row's greatest is 1, and any below `threshold` 0."""
    logits = tl.load(logits_ptr + ids, mask=ids < VOCAB, other=float("-inf"))
    weights = tl.exp((logits - max_logit) / temperature)
    return tl.where(weights >= threshold, weights, 0.0)


@triton.jit
def _total_above(
    logits_ptr,
    max_logit,
    temperature,
    threshold,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    COUNTS: tl.constexpr,
):
    """Returns the sum of the weights that reach `threshold`, or with `COUNTS` their number."""
    totals = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB, TILE):
        weights = _load_weights(
            logits_ptr, start + tl.arange(0, TILE), max_logit, temperature, threshold, VOCAB
        )
        totals += (weights > 0).to(tl.float32) if COUNTS else weights
    return tl.sum(totals)


@triton.jit
def _find_threshold(
    logits_ptr,
    max_logit,
    temperature,
    needed,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    COUNTS: tl.constexpr,
):
    """Returns the highest threshold at which `_total_above` is at least `needed`, with no sort.

    It finds one bit at a time, which works because positive floats are ordered like their bits.
    No weight exceeds 1, so the two highest of the 32 bits are zero.
    """
    bits = tl.full([], 0, tl.int32)
    for bit in range(30):
        higher = bits | (2**29 >> bit)
        threshold = higher.to(tl.float32, bitcast=True)
        total = _total_above(logits_ptr, max_logit, temperature, threshold, VOCAB, TILE, COUNTS)
        bits = tl.where(total >= needed, higher, bits)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _sample(
    logits_ptr,
    noise_ptr,
    temperature_ptr,
    top_k_ptr,
    top_p_ptr,
    tokens_ptr,
    logprobs_ptr,
    VOCAB: tl.constexpr,
    NOISE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    TILE: tl.constexpr = BLOCK * BLOCKS
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCAB
    noise_ptr += row * NOISE

    # The greedy token is the answer at temperature 0.
    max_logit = tl.full([], float("-inf"), tl.float32)
    token = tl.full([], 0, tl.int32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        logits = tl.load(logits_ptr + ids, mask=ids < VOCAB, other=float("-inf"))
        tile_max, tile_argmax = tl.max(logits, 0, return_indices=True)
        token = tl.where(tile_max > max_logit, start + tile_argmax, token)
        max_logit = tl.maximum(max_logit, tile_max)
    # Any NaN among the logits reaches the log-probability through this sum.
    exps = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        exps += tl.exp(tl.load(logits_ptr + ids, mask=ids < VOCAB, other=float("-inf")) - max_logit)

    log_sum = tl.log(tl.sum(exps))
    temperature = tl.load(temperature_ptr + row).to(tl.float32)
    if temperature > 0:
        threshold = tl.full([], 0.0, tl.float32)
        top_k = tl.load(top_k_ptr + row).to(tl.float32)
        if top_k > 0:
            threshold = _find_threshold(
                logits_ptr, max_logit, temperature, top_k, VOCAB, TILE, True
            )
        top_p = tl.load(top_p_ptr + row).to(tl.float32)
        if top_p < 1:
            needed = top_p * _total_above(
                logits_ptr, max_logit, temperature, threshold, VOCAB, TILE, False
            )
            top_p_threshold = _find_threshold(
                logits_ptr, max_logit, temperature, needed, VOCAB, TILE, False
            )
            threshold = tl.maximum(threshold, top_p_threshold)

        # Gumbel-max picks a block of the vocabulary, and then a token in that block.
        offsets = tl.arange(0, BLOCK)
        best_ratio = tl.full([], -1.0, tl.float32)
        best_block = tl.full([], 0, tl.int32)
        for first in range(0, NOISE - BLOCK, BLOCKS):
            blocks = first + tl.arange(0, BLOCKS)
            block_weights = _load_weights(
                logits_ptr,
                blocks[:, None] * BLOCK + offsets,
                max_logit,
                temperature,
                threshold,
                VOCAB,
            )
            noise = tl.load(noise_ptr + BLOCK + blocks, mask=blocks < NOISE - BLOCK, other=1.0)
            ratio, block = tl.max(tl.sum(block_weights, 1) / noise, 0, return_indices=True)
            best_block = tl.where(ratio > best_ratio, first + block, best_block)
            best_ratio = tl.maximum(best_ratio, ratio)
        weights = _load_weights(
            logits_ptr, best_block * BLOCK + offsets, max_logit, temperature, threshold, VOCAB
        )
        token = best_block * BLOCK + tl.argmax(weights / tl.load(noise_ptr + offsets), 0)

    token = tl.minimum(token, VOCAB - 1)  # A row of NaN may have picked padding.
    tl.store(tokens_ptr + row, token)
    tl.store(logprobs_ptr + row, tl.load(logits_ptr + token) - max_logit - log_sum)
