"""Gathers what a request asks about its prompt, as the prefill goes by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.sampling import ALTERNATIVES_RNG_KEY, PromptScores, SampleRequest, ScoredTokens
from tinsmith.core.training import Array

SCORED_ROWS = 64  # positions whose logits exist at once


@dataclass(frozen=True, eq=False)
class LogprobQuery:
    """What is wanted of the distributions at some positions, a row for each."""

    tokens: Array  # [rows, any] to score
    top_k: int
    points: Array  # [rows, draws] in (0, 1]: each draws the token at which the cumulative probability reaches it
    temperature: float  # of those draws

    def part(self, rows: Array) -> "LogprobQuery":
        return LogprobQuery(self.tokens[rows], self.top_k, self.points[rows], self.temperature)


@dataclass(frozen=True, eq=False)
class LogprobResult:
    logprobs: Array  # of the query's tokens
    top: ScoredTokens | None
    draws: ScoredTokens | None

    @classmethod
    def joined(cls, parts: Sequence["LogprobResult"]) -> "LogprobResult":
        def whole(rows: list[ScoredTokens]) -> ScoredTokens | None:
            tokens, logprobs = [each.tokens for each in rows], [each.logprobs for each in rows]
            return ScoredTokens(np.concatenate(tokens), np.concatenate(logprobs)) if rows else None

        top, draws = (
            [part.top for part in parts if part.top],
            [part.draws for part in parts if part.draws],
        )
        return cls(np.concatenate([part.logprobs for part in parts]), whole(top), whole(draws))


class PromptScorer:
    def __init__(self, request: SampleRequest) -> None:
        self._request = request
        wanted, length = request.scoring, len(request.prompt)
        self.scores = PromptScores.unscored(request)
        self._first_reported = 0 if wanted.last_n is None else length - 1 - wanted.last_n
        needed = [self._first_reported] if wanted.logprobs or wanted.top_k else []
        needed += [0] if wanted.num_alternatives else []
        if wanted.targets is not None:
            needed += np.flatnonzero((wanted.targets >= 0).any(1))[:1].tolist()
        self._next = min(needed, default=length)

    @property
    def next_position(self) -> int | None:
        """The first position whose output has yet to be read, or None when there is none."""
        return self._next if self._next < len(self._request.prompt) - 1 else None

    def read(
        self, start: int, count: int, compute: Callable[[slice, LogprobQuery], LogprobResult]
    ) -> None:
        """Takes the outputs of `count` positions from `start` on. `compute` is told which of those rows are meant."""
        end = min(start + count, len(self._request.prompt) - 1)
        while self._next < end:
            first, stop = self._next, min(self._next + SCORED_ROWS, end)
            self._record(
                first, stop, compute(slice(first - start, stop - start), self._query(first, stop))
            )
            self._next = stop

    def _query(self, start: int, stop: int) -> LogprobQuery:
        """Its first column of tokens is the prompt's own, and the rest are the targets."""
        request, wanted = self._request, self._request.scoring
        tokens, points = (
            request.prompt[start + 1 : stop + 1, None],
            np.empty((stop - start, wanted.num_alternatives)),
        )
        if wanted.targets is not None:
            tokens = np.concatenate([tokens, np.maximum(wanted.targets[start:stop], 0)], 1)
        for position in range(start, stop) if wanted.num_alternatives else ():
            points[position - start] = 1 - request.rng(ALTERNATIVES_RNG_KEY, position).random(
                wanted.num_alternatives
            )
        return LogprobQuery(tokens, wanted.top_k, points, request.params.temperature)

    def _record(self, start: int, stop: int, result: LogprobResult) -> None:
        scores, targets = self.scores, self._request.scoring.targets
        skipped = max(self._first_reported - start, 0)
        reported, following = slice(skipped, None), slice(start + skipped + 1, stop + 1)
        if scores.logprobs is not None:
            scores.logprobs[following] = result.logprobs[reported, 0]
        if scores.top and result.top:
            scores.top.tokens[following] = result.top.tokens[reported]
            scores.top.logprobs[following] = result.top.logprobs[reported]
        if scores.targets is not None and targets is not None:
            scores.targets[start:stop] = np.where(
                targets[start:stop] >= 0, result.logprobs[:, 1:], 0
            )
        if scores.alternatives and result.draws:
            scores.alternatives.tokens[start:stop] = result.draws.tokens
            scores.alternatives.logprobs[start:stop] = result.draws.logprobs
