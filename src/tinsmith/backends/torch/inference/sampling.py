"""Samples tokens from logits, with temperature, top-k and top-p."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.device import upload, upload_all
from tinsmith.core.training import Array
from tinsmith.inference.gumbel import BLOCK, LOWEST_TEMPERATURE, exponential_noise
from tinsmith.inference.sampling_batch import SamplingBatch


def sample_with_kernel(logits: Tensor, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its log-probability. `batch` is an uploaded `SamplingBatch`."""
    from tinsmith.backends.torch.kernels import sampling

    noise_keys, positions, temperature, top_k, top_p = batch
    noise = exponential_noise(noise_keys, positions, logits.shape[1], torch)
    return sampling.sample(logits, noise, temperature, top_k, top_p)


def sample(logits: Tensor, batch: SamplingBatch) -> tuple[Tensor, Tensor]:
    """Samples like `sample_with_kernel`, in plain PyTorch. Rows are grouped by their settings."""
    device = logits.device
    vocab_size = logits.shape[1]
    logprobs = logits.log_softmax(1)
    noise_keys, positions = upload_all([batch.noise_keys, batch.positions], device)
    noise = exponential_noise(noise_keys, positions, vocab_size, torch)
    row_settings = np.stack([batch.temperature, batch.top_k, batch.top_p], 1)
    settings, group_of_row = np.unique(row_settings, axis=0, return_inverse=True)
    tokens = torch.empty(len(logits), dtype=torch.int64, device=device)
    for group, (temperature, top_k, top_p) in enumerate(settings.tolist()):
        rows: slice | Tensor = slice(None)
        if len(settings) > 1:
            rows = upload(np.flatnonzero(group_of_row == group), device)
        if temperature == 0:
            tokens[rows] = logprobs[rows].argmax(1)
        else:
            probabilities = apply_temperature(logprobs[rows], temperature)
            probabilities = _apply_top_k_top_p(probabilities, int(top_k), top_p)
            tokens[rows] = _gumbel_max(probabilities, noise[rows])
    tokens.clamp_(max=vocab_size - 1)  # A row of NaN may have picked padding.
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def sample_many(logprobs: Tensor, quantiles: Array, temperature: float) -> Tensor:
    """Samples [rows, samples] tokens by inverse CDF, at `quantiles` of that shape in (0, 1]."""
    if temperature == 0:
        return logprobs.argmax(1, keepdim=True).expand(quantiles.shape)
    cumulative = apply_temperature(logprobs, temperature).cumsum(1, dtype=torch.float64)
    levels = upload(quantiles, logprobs.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, levels).clamp_(max=logprobs.shape[1] - 1)


def apply_temperature(logprobs: Tensor, temperature: float) -> Tensor:
    """Returns the probabilities at a positive temperature."""
    if temperature == 1:
        return logprobs.exp()
    return (logprobs / max(temperature, LOWEST_TEMPERATURE)).softmax(1)


def _apply_top_k_top_p(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes the probabilities that top-k and then top-p leave out, in place."""
    vocab_size = probabilities.shape[1]
    if top_k:
        largest = probabilities.topk(top_k).values
        total = largest.sum(1, keepdim=True)
    elif top_p < 1:
        # The nucleus is usually small, and on a CPU a full sort can cost more than the model's
        # step.
        total = probabilities.sum(1, keepdim=True)
        counts = (256, 4096, vocab_size) if probabilities.is_cpu else (vocab_size,)
        for count in counts:
            largest = probabilities.topk(min(count, vocab_size)).values
            if count >= vocab_size or (largest.sum(1, keepdim=True) >= top_p * total).all():
                break
    else:
        return probabilities
    threshold = largest[:, -1:]
    if top_p < 1:
        last_kept = (largest.cumsum(1) < top_p * total).sum(1, keepdim=True)
        threshold = largest.gather(1, last_kept.clamp_(max=largest.shape[1] - 1))
    return probabilities.masked_fill_(probabilities < threshold, 0)


def _gumbel_max(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Samples a block of the vocabulary, then a token in it.

    `noise` is [rows, BLOCK + blocks], from `tinsmith.inference.gumbel`, which explains the method.
    """
    padding = -probabilities.shape[1] % BLOCK
    if padding:
        probabilities = functional.pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(1, (-1, BLOCK))  # [rows, blocks, BLOCK]
    block_ids: Tensor = (blocks.sum(2) / noise[:, BLOCK:]).argmax(1)
    chosen_blocks = blocks[torch.arange(len(block_ids), device=block_ids.device), block_ids]
    offsets: Tensor = (chosen_blocks / noise[:, :BLOCK]).argmax(1)
    return block_ids * BLOCK + offsets
