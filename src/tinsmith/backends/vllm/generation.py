"""Generates one sample on vLLM, across changes of weights and of servers."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tinsmith.backends.vllm.client import VllmInterruptedError, VllmUnreachableError
from tinsmith.backends.vllm.lease import ReplicaLease, VllmToken
from tinsmith.backends.vllm.replica_pool import ReplicaPool, RequestAffinity
from tinsmith.backends.vllm.weight_sync import WeightSync
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import (
    SAMPLE_RNG_KEY,
    Sample,
    SampledToken,
    SampleRequest,
    ScoredTokens,
    StopReason,
)
from tinsmith.core.weights import BASE_VERSION, InFlightWeights, Policy, Weights
from tinsmith.inference.stop_rules import StopRule

AsyncTokenCallback: TypeAlias = Callable[[SampledToken], Awaitable[None]]

_GREEDY_TEMPERATURE = 1e-5
_MIN_TEMPERATURE = 0.01  # vLLM would silently raise a lower temperature to this one.
_MAX_TEMPERATURE = 2
_TOKENS_BETWEEN_STOP_CHECKS = 8


def vllm_temperature(temperature: float) -> float:
    """Returns the temperature to send. Raises `UserError` for one that vLLM would not honour."""
    if temperature <= _GREEDY_TEMPERATURE:
        return 0
    if not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
        raise UserError(
            f"temperature: vLLM takes 0, or from {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE}, "
            f"but not {temperature}"
        )
    return temperature


def vllm_seed(request: SampleRequest, *key: int) -> int:
    """Returns a seed for one vLLM request, which depends only on the request's seed and `key`."""
    return int(request.rng(*key).integers(2**63))


def vllm_num_logprobs(top_k: int, vocab_size: int) -> int:
    """Returns the `logprobs` to ask for, so as to get the `top_k` likeliest tokens.

    vLLM's list begins with the sampled token, which pushes out the last of the likeliest.
    """
    return min(top_k + 1, vocab_size) if top_k else 0


def top_k_tokens(logprobs: Mapping[int, float], top_k: int) -> ScoredTokens:
    """Returns the likeliest of these tokens, in descending order."""
    tokens = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:top_k]
    top_logprobs = [logprobs[token] for token in tokens]
    return ScoredTokens(np.array(tokens, np.int64), np.array(top_logprobs, np.float32))


def current_weights(policy: Policy) -> Weights | None:
    """Returns the weights that a policy stands for at this moment, or None for the base model."""
    return policy.latest if isinstance(policy, InFlightWeights) else policy


class SampleGeneration:
    """One sample of a request, while it is generated.

    Each sample is a vLLM request of its own with its own seed, so it can stop, move to another
    server and be retried without the others.
    """

    def __init__(
        self,
        request: SampleRequest,
        sample_index: int,
        policy: Policy,
        stop_rule: StopRule,
        vocab_size: int,
        on_token: AsyncTokenCallback | None,
    ) -> None:
        assert request.params.max_tokens is not None, "validation fills in max_tokens"
        self.cached_tokens: int | None = None  # of the prompt, in the first completed request
        self._request = request
        self._sample_index = sample_index
        self._policy = policy
        self._stop_rule = stop_rule
        self._vocab_size = vocab_size
        self._on_token = on_token
        self._max_tokens = request.params.max_tokens
        self._weights = current_weights(policy)
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._top_rows: list[ScoredTokens] = []
        self._stop_reason: StopReason | None = None

    async def run(
        self, pool: ReplicaPool, weight_sync: WeightSync, affinity: RequestAffinity
    ) -> Sample:
        """Generates to the end, with a new vLLM request each time the policy's weights change."""
        while self._stop_reason is None:
            stored = await weight_sync.ensure_stored(self._weights)
            await pool.run(affinity, stored, self._generate_segment)
            self._weights = current_weights(self._policy)
        top = None
        if self._top_rows:
            top_tokens = np.stack([row.tokens for row in self._top_rows])
            top_logprobs = np.stack([row.logprobs for row in self._top_rows])
            top = ScoredTokens(top_tokens, top_logprobs)
        tokens = np.array(self._token_ids, np.int64)
        logprobs = np.array(self._logprobs, np.float32)
        return Sample(tokens, logprobs, self._stop_reason, np.array(self._versions), top)

    async def _generate_segment(self, lease: ReplicaLease) -> None:
        """Generates until the sample ends or its weights change. An interruption can be retried."""
        if self._stop_reason is not None:
            return  # The server died between the last token and the end of its reply.
        start = len(self._token_ids)
        try:
            await self._stream_tokens(lease)
        # A replica interrupts its work by cancelling it.
        except (VllmInterruptedError, asyncio.CancelledError):
            if not self._on_token:
                # Nobody has seen these tokens, and the same seed will give them again.
                self._truncate(start)
            elif lease.saw_mixed_weights and len(self._token_ids) > start:
                raise UserError(
                    "another client changed vLLM's weights in the middle of this sample"
                ) from None
            raise
        if self.cached_tokens is None:
            self.cached_tokens = lease.cached_tokens

    async def _stream_tokens(self, lease: ReplicaLease) -> None:
        """Makes one vLLM request, which continues the sample, and appends its tokens."""
        start = len(self._token_ids)
        prompt = [*self._request.prompt.tolist(), *self._token_ids]
        async with lease.stream(prompt, self._sampling_params()) as tokens:
            async for token in tokens:
                if self._on_token:
                    await lease.verify_weights()
                # The first token is always kept, so a sample advances however often its weights
                # change.
                has_advanced = len(self._token_ids) > start
                if has_advanced and current_weights(self._policy) is not self._weights:
                    break
                sampled = self._append(token)
                if self._on_token:
                    await self._on_token(sampled)
                if self._stop_reason and not self._vllm_stops_at(token):
                    break  # at a stop string, which vLLM knows nothing of
            else:  # vLLM ended the stream.
                if self._stop_reason is None:
                    raise VllmUnreachableError("a reply ended before its sample did")
        await lease.verify_weights()

    def _vllm_stops_at(self, token: VllmToken) -> bool:
        return token.id in self._stop_rule.tokens or len(self._token_ids) >= self._max_tokens

    def _append(self, token: VllmToken) -> SampledToken:
        self._token_ids.append(token.id)
        self._logprobs.append(token.logprob)
        self._versions.append(self._weights.version if self._weights else BASE_VERSION)
        top = None
        if self._request.top_logprobs:
            top = top_k_tokens(token.top_logprobs, self._request.top_logprobs)
            self._top_rows.append(top)
        self._stop_reason = self._stop_rule.reason(self._token_ids)
        return SampledToken(self._sample_index, token.id, token.logprob, top, self._stop_reason)

    def _truncate(self, length: int) -> None:
        del self._token_ids[length:]
        del self._logprobs[length:]
        del self._versions[length:]
        del self._top_rows[length:]
        self._stop_reason = None

    def _sampling_params(self) -> dict[str, Any]:
        """Returns vLLM's parameters for the rest of the sample."""
        request = self._request
        params = request.params
        num_generated = len(self._token_ids)
        num_remaining = self._max_tokens - num_generated
        # Fewer, larger events cost less, where nothing needs to see each token as it comes.
        if self._on_token or isinstance(self._policy, InFlightWeights):
            stream_interval = 1
        elif params.stop_strings:
            stream_interval = _TOKENS_BETWEEN_STOP_CHECKS
        else:
            stream_interval = num_remaining
        stop_token_ids = [token for token in self._stop_rule.tokens if token < self._vocab_size]
        return {
            "max_tokens": num_remaining,
            "temperature": vllm_temperature(params.temperature),
            "top_k": params.top_k if params.top_k < self._vocab_size else -1,
            "top_p": params.top_p,
            "seed": vllm_seed(request, SAMPLE_RNG_KEY, self._sample_index, num_generated),
            "stop_token_ids": sorted(stop_token_ids),
            "logprobs": vllm_num_logprobs(request.top_logprobs, self._vocab_size),
            "stream_interval": stream_interval,
        }
