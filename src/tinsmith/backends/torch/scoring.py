"""Gathers what a request asks about its prompt, as the prefill goes by."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.draw import draw_many
from tinsmith.core.sampling import DRAW_STREAMS, PromptScores, SampleRequest
from tinsmith.core.training import Array

_ROWS = 64  # positions whose logits exist at once


class PromptScorer:
    def __init__(self, request: SampleRequest, prompt: Array) -> None:
        """`prompt` has the ids to score, which are all in the vocabulary."""
        self._prompt = prompt
        self._request = request
        wanted, length = request.scoring, len(request.prompt)
        self.scores = PromptScores.blank(request)
        self._first_reported = 0 if wanted.last_n is None else length - 1 - wanted.last_n
        needed = [self._first_reported] if wanted.logprobs or wanted.top_k else []
        needed += [0] if wanted.draws else []
        if wanted.targets is not None:
            needed += np.flatnonzero((wanted.targets >= 0).any(1))[:1].tolist()
        self._next = min(needed, default=length)

    @property
    def next_position(self) -> int | None:
        """The first position whose output has yet to be read, or None when there is none."""
        return self._next if self._next < len(self._request.prompt) - 1 else None

    def read(self, start: int, hidden: Tensor, logprobs_of: Callable[[Tensor], Tensor]) -> None:
        """Takes the hidden states of the positions from `start` on."""
        end = min(start + len(hidden), len(self._request.prompt) - 1)
        while self._next < end:
            stop = min(self._next + _ROWS, end)
            self._record(self._next, stop, logprobs_of(hidden[self._next - start : stop - start]))
            self._next = stop

    def _record(self, start: int, stop: int, logprobs: Tensor) -> None:
        request, scores, device = self._request, self.scores, logprobs.device
        reported = logprobs[max(self._first_reported - start, 0) :]
        following = slice(stop + 1 - len(reported), stop + 1)
        if scores.logprobs is not None:
            tokens = torch.tensor(self._prompt[following, None], dtype=torch.int64, device=device)
            scores.logprobs[following] = reported.gather(1, tokens)[:, 0].cpu().numpy()
        if scores.top is not None:
            values, tokens = reported.topk(request.scoring.top_k)
            scores.top.logprobs[following], scores.top.tokens[following] = values.cpu().numpy(), tokens.cpu().numpy()
        if scores.targets is not None and request.scoring.targets is not None:
            tokens = torch.tensor(request.scoring.targets[start:stop], dtype=torch.int64, device=device)
            scores.targets[start:stop] = logprobs.gather(1, tokens.clamp(min=0)).where(tokens >= 0, 0).cpu().numpy()
        if scores.draws is not None:
            streams = [request.stream(DRAW_STREAMS, position) for position in range(start, stop)]
            tokens = draw_many(logprobs, request.scoring.draws, request.params.temperature, streams)
            scores.draws.tokens[start:stop] = tokens.cpu().numpy()
            scores.draws.logprobs[start:stop] = logprobs.gather(1, tokens).cpu().numpy()
