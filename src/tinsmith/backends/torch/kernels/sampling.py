"""Samples a token from each row of logits. Every setting is data, so one recorded graph serves any request."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.backends.torch.kernels.common import ALL_REGISTERS
from tinsmith.inference import gumbel

_BLOCKS_PER_TILE = 16


def sample(
    logits: Tensor, noise: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its log-probability. The settings are as in `SamplingBatch`."""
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
        maxnreg=ALL_REGISTERS,
    )
    return tokens, logprobs


@triton.jit
def _weights(logits_ptr, ids, top, temperature, floor, VOCAB: tl.constexpr):
    """Returns numbers in proportion to the tokens' probabilities, with the likeliest at 1 and none below `floor`."""
    logits = tl.load(logits_ptr + ids, mask=ids < VOCAB, other=float("-inf"))
    weights = tl.exp((logits - top) / temperature)
    return tl.where(weights >= floor, weights, 0.0)


@triton.jit
def _amount(
    logits_ptr,
    top,
    temperature,
    floor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    COUNTS: tl.constexpr,
):
    """Returns the sum of the weights that reach `floor`, or with `COUNTS` their number."""
    totals = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB, TILE):
        weights = _weights(logits_ptr, start + tl.arange(0, TILE), top, temperature, floor, VOCAB)
        totals += (weights > 0).to(tl.float32) if COUNTS else weights
    return tl.sum(totals)


@triton.jit
def _highest_floor(
    logits_ptr,
    top,
    temperature,
    needed,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    COUNTS: tl.constexpr,
):
    """Returns the highest floor that keeps the amount `needed`, a bit at a time: floats are ordered like their bits."""
    bits = tl.full([], 0, tl.int32)
    for bit in range(30):
        higher = bits | (2**29 >> bit)
        amount = _amount(
            logits_ptr, top, temperature, higher.to(tl.float32, bitcast=True), VOCAB, TILE, COUNTS
        )
        bits = tl.where(amount >= needed, higher, bits)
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

    top = tl.full([], float("-inf"), tl.float32)
    token = tl.full([], 0, tl.int32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        logits = tl.load(logits_ptr + ids, mask=ids < VOCAB, other=float("-inf"))
        tile_top, place = tl.max(logits, 0, return_indices=True)
        token = tl.where(tile_top > top, start + place, token)
        top = tl.maximum(top, tile_top)
    terms = tl.zeros(
        [TILE], tl.float32
    )  # any NaN among the logits comes through to the log-probability
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        terms += tl.exp(tl.load(logits_ptr + ids, mask=ids < VOCAB, other=float("-inf")) - top)

    log_sum = tl.log(tl.sum(terms))
    temperature = tl.load(temperature_ptr + row).to(tl.float32)
    if temperature > 0:
        floor = tl.full([], 0.0, tl.float32)
        top_k = tl.load(top_k_ptr + row).to(tl.float32)
        if top_k > 0:
            floor = _highest_floor(logits_ptr, top, temperature, top_k, VOCAB, TILE, True)
        top_p = tl.load(top_p_ptr + row).to(tl.float32)
        if top_p < 1:
            needed = top_p * _amount(logits_ptr, top, temperature, floor, VOCAB, TILE, False)
            floor = tl.maximum(
                floor, _highest_floor(logits_ptr, top, temperature, needed, VOCAB, TILE, False)
            )

        within = tl.arange(0, BLOCK)
        best = tl.full([], -1.0, tl.float32)
        winner = tl.full([], 0, tl.int32)
        for first in range(0, NOISE - BLOCK, BLOCKS):
            blocks = first + tl.arange(0, BLOCKS)
            block_weights = _weights(
                logits_ptr, blocks[:, None] * BLOCK + within, top, temperature, floor, VOCAB
            )
            noise = tl.load(noise_ptr + BLOCK + blocks, mask=blocks < NOISE - BLOCK, other=1.0)
            ratio, block = tl.max(tl.sum(block_weights, 1) / noise, 0, return_indices=True)
            winner = tl.where(ratio > best, first + block, winner)
            best = tl.maximum(best, ratio)
        weights = _weights(logits_ptr, winner * BLOCK + within, top, temperature, floor, VOCAB)
        token = winner * BLOCK + tl.argmax(weights / tl.load(noise_ptr + within), 0)

    token = tl.minimum(token, VOCAB - 1)  # a row of NaN may have picked padding
    tl.store(tokens_ptr + row, token)
    tl.store(logprobs_ptr + row, tl.load(logits_ptr + token) - top - log_sum)
