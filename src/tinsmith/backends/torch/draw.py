"""Draws tokens from logits: temperature, then top-k, then top-p, with each sequence's own random stream."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.core.sampling import SamplingParams

_BLOCK = 256
_COLDEST = 1e-20  # below this, dividing by the temperature could overflow


def draw(logprobs: Tensor, params: Sequence[SamplingParams], streams: Sequence[np.random.Generator]) -> Tensor:
    """One token for each row."""
    alike: defaultdict[tuple[float, int, float], list[int]] = defaultdict(list)
    for row, each in enumerate(params):
        alike[each.temperature, each.top_k, each.top_p].append(row)
    tokens = torch.empty(len(logprobs), dtype=torch.int64, device=logprobs.device)
    for (temperature, top_k, top_p), rows in alike.items():
        scores = logprobs if len(alike) == 1 else logprobs[rows]
        if temperature == 0 or top_k == 1:
            tokens[rows] = scores.argmax(1)
        else:
            tokens[rows] = _race(_truncate(_heat(scores, temperature), top_k, top_p), [streams[row] for row in rows])
    return tokens


def draw_many(logprobs: Tensor, count: int, temperature: float, streams: Sequence[np.random.Generator]) -> Tensor:
    """[rows, count] tokens, drawn with replacement."""
    if temperature == 0:
        return logprobs.argmax(1, keepdim=True).expand(-1, count)
    cumulative = _heat(logprobs, temperature).cumsum(1, dtype=torch.float64)
    points = torch.from_numpy(np.stack([1 - stream.random(count) for stream in streams])).to(logprobs.device)
    return torch.searchsorted(cumulative, points * cumulative[:, -1:]).clamp_(max=logprobs.shape[1] - 1)


def _heat(logprobs: Tensor, temperature: float) -> Tensor:
    return logprobs.exp() if temperature == 1 else (logprobs / max(temperature, _COLDEST)).softmax(1)


def _truncate(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes what top-k and top-p leave out. A token that ties with the last one kept is kept too."""
    vocabulary = probabilities.shape[1]
    if 0 < top_k < vocabulary:
        best = probabilities.topk(top_k).values
        mass = best.sum(1, keepdim=True)
    elif top_p < 1:
        # The nucleus is usually small, and sorting the whole vocabulary can cost more than the model's step.
        mass = probabilities.sum(1, keepdim=True)
        for count in (256, 4096, vocabulary):
            best = probabilities.topk(min(count, vocabulary)).values
            if (best.sum(1, keepdim=True) >= top_p * mass).all():
                break
    else:
        return probabilities
    floor = best[:, -1:]
    if top_p < 1:
        floor = best.gather(1, (best.cumsum(1) < top_p * mass).sum(1, keepdim=True).clamp_(max=best.shape[1] - 1))
    return probabilities.masked_fill_(probabilities < floor, 0)


def _race(weights: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """An exponential race, first between blocks of the vocabulary and then within the winning block.

    Rounding differs with a row's neighbours. It can change a race only when the first two nearly tie, whereas it would
    shift every boundary of a cumulative sum. Two levels need a few hundred random numbers, not one for each token.
    """
    if padding := -weights.shape[1] % _BLOCK:
        weights = functional.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    noise = np.stack([stream.standard_exponential(_BLOCK + blocks.shape[1]) for stream in streams])
    times = torch.from_numpy(noise).to(weights.device).clamp_(min=1e-300)
    block: Tensor = (blocks.sum(2) / times[:, _BLOCK:]).argmax(1)
    within: Tensor = (blocks[torch.arange(len(block), device=block.device), block] / times[:, :_BLOCK]).argmax(1)
    return block * _BLOCK + within
