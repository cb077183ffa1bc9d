"""Samples tokens from logits, and scores a prompt's tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.torch.device import upload, upload_all
from tinsmith.core.training import Array
from tinsmith.inference.gumbel import BLOCK, LOWEST_TEMPERATURE, exponential_noise
from tinsmith.inference.sampling_batch import SamplingBatch


def sample_with_kernel(logits: Tensor, settings: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its log-probability. `settings` is a `SamplingBatch` on the device."""
    from tinsmith.backends.torch.kernels import sampling

    noise_keys, positions, temperature, top_k, top_p = settings
    noise = exponential_noise(noise_keys, positions, logits.shape[1], torch)
    return sampling.sample(logits, noise, temperature, top_k, top_p)


def sample(logits: Tensor, batch: SamplingBatch) -> tuple[Tensor, Tensor]:
    """The plain implementation of `sample_with_kernel`, which takes rows with the same settings together."""
    logprobs = logits.log_softmax(1)
    noise_keys, positions = upload_all([batch.noise_keys, batch.positions], logits.device)
    noise = exponential_noise(noise_keys, positions, logits.shape[1], torch)
    kinds, kind_of_row = np.unique(np.stack(batch[2:], 1), axis=0, return_inverse=True)
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    for kind, (temperature, top_k, top_p) in enumerate(kinds.tolist()):
        rows = (
            upload(np.flatnonzero(kind_of_row == kind), logits.device)
            if len(kinds) > 1
            else slice(None)
        )
        if temperature == 0:
            tokens[rows] = logprobs[rows].argmax(1)
        else:
            probabilities = _truncate(
                apply_temperature(logprobs[rows], temperature), int(top_k), top_p
            )
            tokens[rows] = _gumbel_max(probabilities, noise[rows])
    tokens.clamp_(max=logits.shape[1] - 1)  # a row of NaN may have picked padding
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def sample_many(logprobs: Tensor, points: Array, temperature: float) -> Tensor:
    """Returns a token for each of the [rows, draws] points of a `LogprobQuery`."""
    if temperature == 0:
        return logprobs.argmax(1, keepdim=True).expand(points.shape)
    cumulative = apply_temperature(logprobs, temperature).cumsum(1, dtype=torch.float64)
    levels = upload(points, logprobs.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, levels).clamp_(max=logprobs.shape[1] - 1)


def apply_temperature(logprobs: Tensor, temperature: float) -> Tensor:
    """Returns probabilities."""
    return (
        logprobs.exp()
        if temperature == 1
        else (logprobs / max(temperature, LOWEST_TEMPERATURE)).softmax(1)
    )


def _truncate(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes what top-k and top-p leave out."""
    vocab_size = probabilities.shape[1]
    if top_k:
        best = probabilities.topk(top_k).values
        mass = best.sum(1, keepdim=True)
    elif top_p < 1:
        # The nucleus is usually small, and on the CPU sorting the whole vocabulary can cost more than the model's step.
        mass = probabilities.sum(1, keepdim=True)
        for count in (256, 4096, vocab_size) if probabilities.is_cpu else (vocab_size,):
            best = probabilities.topk(min(count, vocab_size)).values
            if count >= vocab_size or (best.sum(1, keepdim=True) >= top_p * mass).all():
                break
    else:
        return probabilities
    floor = best[:, -1:]
    if top_p < 1:
        last_kept = (
            (best.cumsum(1) < top_p * mass).sum(1, keepdim=True).clamp_(max=best.shape[1] - 1)
        )
        floor = best.gather(1, last_kept)
    return probabilities.masked_fill_(probabilities < floor, 0)


def _gumbel_max(weights: Tensor, noise: Tensor) -> Tensor:
    padding = -weights.shape[1] % BLOCK
    blocks = (functional.pad(weights, (0, padding)) if padding else weights).unflatten(
        1, (-1, BLOCK)
    )
    block: Tensor = (blocks.sum(2) / noise[:, BLOCK:]).argmax(1)
    within: Tensor = (
        blocks[torch.arange(len(block), device=block.device), block] / noise[:, :BLOCK]
    ).argmax(1)
    return block * BLOCK + within
