"""Draws tokens from logits: temperature, then top-k, then top-p, with each sequence's own random stream."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends.sampling.race import BLOCK, COLDEST, race_times
from tinsmith.backends.torch.device import upload
from tinsmith.core.sampling import SamplingParams
from tinsmith.core.training import Array


def draw(logprobs: Tensor, params: Sequence[SamplingParams], streams: Sequence[np.random.Generator]) -> Tensor:
    """One token for each row."""
    alike: defaultdict[tuple[float, int, float], list[int]] = defaultdict(list)
    for row, each in enumerate(params):
        alike[each.temperature, each.top_k, each.top_p].append(row)
    tokens = torch.empty(len(logprobs), dtype=torch.int64, device=logprobs.device)
    for (temperature, top_k, top_p), rows in alike.items():
        own = upload(np.array(rows), logprobs.device)
        scores = logprobs if len(alike) == 1 else logprobs[own]
        if temperature == 0 or top_k == 1:
            tokens[own] = scores.argmax(1)
        else:
            tokens[own] = _race(_truncate(_heat(scores, temperature), top_k, top_p), [streams[row] for row in rows])
    return tokens


def draw_many(logprobs: Tensor, points: Array, temperature: float) -> Tensor:
    """A token for each of the [rows, draws] points of a `Question`."""
    if temperature == 0:
        return logprobs.argmax(1, keepdim=True).expand(points.shape)
    cumulative = _heat(logprobs, temperature).cumsum(1, dtype=torch.float64)
    levels = torch.from_numpy(points).to(logprobs.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, levels).clamp_(max=logprobs.shape[1] - 1)


def _heat(logprobs: Tensor, temperature: float) -> Tensor:
    return logprobs.exp() if temperature == 1 else (logprobs / max(temperature, COLDEST)).softmax(1)


def _truncate(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes what top-k and top-p leave out. A token that ties with the last one kept is kept too."""
    vocabulary = probabilities.shape[1]
    if 0 < top_k < vocabulary:
        best = probabilities.topk(top_k).values
        mass = best.sum(1, keepdim=True)
    elif top_p < 1:
        # The nucleus is usually small, and on the CPU sorting the whole vocabulary can cost more than the model's step.
        mass = probabilities.sum(1, keepdim=True)
        for count in (256, 4096, vocabulary) if probabilities.is_cpu else (vocabulary,):
            best = probabilities.topk(min(count, vocabulary)).values
            if count >= vocabulary or (best.sum(1, keepdim=True) >= top_p * mass).all():
                break
    else:
        return probabilities
    floor = best[:, -1:]
    if top_p < 1:
        floor = best.gather(1, (best.cumsum(1) < top_p * mass).sum(1, keepdim=True).clamp_(max=best.shape[1] - 1))
    return probabilities.masked_fill_(probabilities < floor, 0)


def _race(weights: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    times = upload(race_times(streams, weights.shape[1]), weights.device)
    if padding := -weights.shape[1] % BLOCK:
        weights = functional.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, BLOCK))
    block: Tensor = (blocks.sum(2) / times[:, BLOCK:]).argmax(1)
    within: Tensor = (blocks[torch.arange(len(block), device=block.device), block] / times[:, :BLOCK]).argmax(1)
    return block * BLOCK + within
