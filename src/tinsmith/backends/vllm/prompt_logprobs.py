"""Scores a prompt on vLLM: in one request where that is safe, or else a position at a time."""

import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tinsmith.backends.vllm.generation import (
    top_k_tokens,
    vllm_num_logprobs,
    vllm_seed,
    vllm_temperature,
)
from tinsmith.backends.vllm.lease import ReplicaLease, VllmToken
from tinsmith.backends.vllm.replica_pool import ReplicaPool, RequestAffinity
from tinsmith.backends.vllm.storage import StoredWeights
from tinsmith.core.sampling import ALTERNATIVES_RNG_KEY, PromptScores, SampleRequest
from tinsmith.system.tasks import gather_or_cancel

_MAX_CONCURRENT_JOBS = 16
# Targets are mostly likely tokens, and each one that is in the top-k list saves a request.
_TOP_K_FOR_TARGETS = 128


class VllmPromptScorer:
    """Fills in the `PromptScores` of one request.

    Position i is the model's output after the prompt's first i + 1 tokens.
    """

    def __init__(
        self,
        request: SampleRequest,
        weights: StoredWeights | None,
        pool: ReplicaPool,
        affinity: RequestAffinity,
        vocab_size: int,
    ) -> None:
        self._request = request
        self._weights = weights
        self._pool = pool
        self._affinity = affinity
        self._vocab_size = vocab_size
        self._prompt: list[int] = request.prompt.tolist()
        self._scores = PromptScores.unscored(request)
        self._top_k = request.scoring.top_k
        if request.scoring.targets is not None:
            largest_allowed = pool.server_info.max_logprobs - 1
            self._top_k = max(self._top_k, min(_TOP_K_FOR_TARGETS, largest_allowed))
        self._known_logprobs: dict[int, dict[int, float]] = {}  # by position, and then by token

    async def run(self) -> PromptScores:
        """Makes the requests that the scores need, which are none if nothing was asked for."""
        prompt_positions = self._prompt_positions()
        target_positions = self._target_positions()
        if (prompt_positions or target_positions) and self._can_score_in_one_request():
            await self._pool.run(
                self._affinity, self._weights, self._fetch_prompt_logprobs, scores_prompt=True
            )
        jobs = self._jobs(prompt_positions, target_positions)

        async def run_jobs() -> None:
            for job in jobs:  # All the tasks take from this one iterator.
                await job()

        await gather_or_cancel(run_jobs() for _ in range(_MAX_CONCURRENT_JOBS))
        return self._scores

    def _prompt_positions(self) -> range:
        """Returns the positions at which the prompt's own next token, or the top-k, is wanted."""
        scoring = self._request.scoring
        if not (scoring.logprobs or scoring.top_k):
            return range(0)
        end = len(self._prompt) - 1
        return range(end - (scoring.last_n or end), end)

    def _target_positions(self) -> set[int]:
        """Returns the positions at which the request names tokens to be scored."""
        targets = self._request.scoring.targets
        if targets is None:
            return set()
        has_target = (targets >= 0).any(1)
        return set(np.flatnonzero(has_target).tolist())

    def _can_score_in_one_request(self) -> bool:
        """Says whether vLLM's own `prompt_logprobs` would be right.

        vLLM applies adapters' output heads by the rows of the batch's samples, even when the rows
        are a prompt's. On a GPU that gives wrong numbers. On a CPU it kills the engine, unless the
        request is alone.
        """
        server_info = self._pool.server_info
        if not server_info.enable_lora:
            return True
        adapts_head = self._weights is not None and self._weights.adapts_head
        return server_info.device != "cpu" and not adapts_head

    async def _fetch_prompt_logprobs(self, lease: ReplicaLease) -> None:
        params = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": self._top_k}
        _, rows = await lease.generate(self._prompt, params)
        for position, row in enumerate(rows[1:]):  # The first token has no log-probability.
            logprobs = {int(token): entry["logprob"] for token, entry in row.items()}
            self._known_logprobs[position] = logprobs

    def _jobs(
        self, prompt_positions: range, target_positions: set[int]
    ) -> Iterator[Callable[[], Awaitable[None]]]:
        """Yields the work in the prompt's order, so that each request finds its prefix cached."""
        for position in range(len(self._prompt) - 1):
            has_targets = position in target_positions
            if position in prompt_positions:
                yield functools.partial(self._score_prompt_token, position, has_targets)
            elif has_targets:
                yield functools.partial(self._score_targets, position)
            for column in range(self._request.scoring.num_alternatives):
                yield functools.partial(self._sample_alternative, position, column)

    async def _score_prompt_token(self, position: int, has_targets: bool) -> None:
        scores = self._scores
        token_index = position + 1
        logprob = await self._logprob(position, self._prompt[token_index])
        if scores.logprobs is not None:
            scores.logprobs[token_index] = logprob
        if scores.top is not None:
            top = top_k_tokens(self._known_logprobs[position], self._request.scoring.top_k)
            scores.top.tokens[token_index] = top.tokens
            scores.top.logprobs[token_index] = top.logprobs
        if has_targets:
            await self._score_targets(position)

    async def _score_targets(self, position: int) -> None:
        targets = self._request.scoring.targets
        target_logprobs = self._scores.targets
        assert targets is not None
        assert target_logprobs is not None
        for column, token in enumerate(targets[position].tolist()):
            if token >= 0:
                target_logprobs[position, column] = await self._logprob(position, token)

    async def _logprob(self, position: int, token: int) -> float:
        """Returns a token's log-probability at a position, and asks for it if it is not known."""
        known = self._known_logprobs.setdefault(position, {})
        if token not in known:
            # The only allowed token is the one sampled, and comes with its raw log-probability.
            num_logprobs = 0 if known else vllm_num_logprobs(self._top_k, self._vocab_size)
            params = {"allowed_token_ids": [token], "logprobs": num_logprobs}
            forced = await self._generate_one_token(position, params)
            known.update(forced.top_logprobs)
        return known[token]

    async def _sample_alternative(self, position: int, column: int) -> None:
        alternatives = self._scores.alternatives
        assert alternatives is not None
        params = {
            "temperature": vllm_temperature(self._request.params.temperature),
            "seed": vllm_seed(self._request, ALTERNATIVES_RNG_KEY, position, column),
        }
        token = await self._generate_one_token(position, params)
        alternatives.tokens[position, column] = token.id
        alternatives.logprobs[position, column] = token.logprob

    async def _generate_one_token(self, position: int, params: Mapping[str, Any]) -> VllmToken:
        async def generate(lease: ReplicaLease) -> VllmToken:
            prefix = self._prompt[: position + 1]
            [token], _ = await lease.generate(prefix, {"max_tokens": 1, "temperature": 0, **params})
            return token

        return await self._pool.run(self._affinity, self._weights, generate)
