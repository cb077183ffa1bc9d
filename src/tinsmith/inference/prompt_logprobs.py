"""Gathers the log-probabilities that a request wants for its prompt, as the prefill goes by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.core.sampling import ALTERNATIVES_RNG_KEY, PromptScores, SampleRequest, ScoredTokens
from tinsmith.core.training import Array

_MAX_QUERY_ROWS = 64  # the positions whose logits exist at once


@dataclass(frozen=True, eq=False)
class LogprobQuery:
    """What is wanted of the next-token distributions at some positions, with a row for each."""

    tokens: Array  # [rows, any number] to get the log-probabilities of
    top_k: int  # how many of the likeliest tokens to return
    # An *alternative* is a token that is sampled at a position, in place of the prompt's next. Each
    # is the token at which the cumulative probability reaches its quantile.
    quantiles: Array  # [rows, alternatives], in (0, 1]
    temperature: float  # of those alternatives

    def select(self, rows: Array) -> "LogprobQuery":
        return LogprobQuery(self.tokens[rows], self.top_k, self.quantiles[rows], self.temperature)


@dataclass(frozen=True, eq=False)
class LogprobResult:
    """A backend's answer to a `LogprobQuery`."""

    logprobs: Array  # of the query's tokens
    top: ScoredTokens | None
    alternatives: ScoredTokens | None

    @classmethod
    def concatenate(cls, parts: Sequence["LogprobResult"]) -> "LogprobResult":
        logprobs = np.concatenate([part.logprobs for part in parts])
        top = _concatenate([part.top for part in parts if part.top])
        alternatives = _concatenate([part.alternatives for part in parts if part.alternatives])
        return cls(logprobs, top, alternatives)


def _concatenate(parts: list[ScoredTokens]) -> ScoredTokens | None:
    if not parts:
        return None
    tokens = np.concatenate([part.tokens for part in parts])
    return ScoredTokens(tokens, np.concatenate([part.logprobs for part in parts]))


class PromptScorer:
    """Fills in one request's `PromptScores`. The logits at position i score token i + 1."""

    def __init__(self, request: SampleRequest) -> None:
        self._request = request
        self.scores = PromptScores.unscored(request)
        scoring = request.scoring
        length = len(request.prompt)
        # `last_n` limits the prompt's own and the top tokens' scores to the positions from here on.
        self._first_reported = 0 if scoring.last_n is None else length - 1 - scoring.last_n
        first_positions = []  # that each kind of score needs
        if scoring.logprobs or scoring.top_k:
            first_positions.append(self._first_reported)
        if scoring.num_alternatives:
            first_positions.append(0)
        if scoring.targets is not None:
            has_target = (scoring.targets >= 0).any(1)
            first_positions += np.flatnonzero(has_target)[:1].tolist()
        self._next_position = min(first_positions, default=length)

    @property
    def next_position(self) -> int | None:
        """The first position whose logits are still needed, or None once there is none."""
        return self._next_position if self._next_position < len(self._request.prompt) - 1 else None

    def read(
        self, start: int, count: int, compute: Callable[[slice, LogprobQuery], LogprobResult]
    ) -> None:
        """Scores the positions that are still wanted, in a chunk of `count` that begins at `start`.

        `compute` answers a query about some rows of that chunk.
        """
        end = min(start + count, len(self._request.prompt) - 1)
        while self._next_position < end:
            first = self._next_position
            stop = min(first + _MAX_QUERY_ROWS, end)
            result = compute(slice(first - start, stop - start), self._query(first, stop))
            self._record(first, stop, result)
            self._next_position = stop

    def _query(self, start: int, stop: int) -> LogprobQuery:
        """Builds a query whose first column of tokens is the prompt's own, before any targets."""
        request = self._request
        scoring = request.scoring
        tokens = request.prompt[start + 1 : stop + 1, None]
        if scoring.targets is not None:
            tokens = np.concatenate([tokens, np.maximum(scoring.targets[start:stop], 0)], 1)
        quantiles = np.empty((stop - start, scoring.num_alternatives))
        if scoring.num_alternatives:
            for position in range(start, stop):
                rng = request.rng(ALTERNATIVES_RNG_KEY, position)
                quantiles[position - start] = 1 - rng.random(scoring.num_alternatives)
        return LogprobQuery(tokens, scoring.top_k, quantiles, request.params.temperature)

    def _record(self, start: int, stop: int, result: LogprobResult) -> None:
        scores = self.scores
        num_skipped = max(self._first_reported - start, 0)
        reported_rows = slice(num_skipped, None)
        scored_tokens = slice(start + num_skipped + 1, stop + 1)
        if scores.logprobs is not None:
            scores.logprobs[scored_tokens] = result.logprobs[reported_rows, 0]
        if scores.top and result.top:
            scores.top.tokens[scored_tokens] = result.top.tokens[reported_rows]
            scores.top.logprobs[scored_tokens] = result.top.logprobs[reported_rows]
        targets = self._request.scoring.targets
        if scores.targets is not None and targets is not None:
            is_target = targets[start:stop] >= 0
            scores.targets[start:stop] = np.where(is_target, result.logprobs[:, 1:], 0)
        if scores.alternatives and result.alternatives:
            scores.alternatives.tokens[start:stop] = result.alternatives.tokens
            scores.alternatives.logprobs[start:stop] = result.alternatives.logprobs
