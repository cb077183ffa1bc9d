"""Draws one sample from vLLM, across changes of weights and of servers."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np

from tinsmith.backends.vllm.client import Interrupted, Unreachable
from tinsmith.backends.vllm.lease import Lease, Token
from tinsmith.backends.vllm.replica_pool import Fleet, Route
from tinsmith.backends.vllm.weight_sync import Parcels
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

_GREEDY, _COLDEST, _HOTTEST = (
    1e-5,
    0.01,
    2,
)  # vLLM would quietly raise a temperature between the first two
_TOKENS_BETWEEN_STOP_CHECKS = 8


def vllm_temperature(temperature: float) -> float:
    if temperature <= _GREEDY:
        return 0
    if not _COLDEST <= temperature <= _HOTTEST:
        raise UserError(
            f"temperature: vLLM takes 0, or from {_COLDEST} to {_HOTTEST}, but not {temperature}"
        )
    return temperature


def vllm_seed(request: SampleRequest, *key: int) -> int:
    return int(request.rng(*key).integers(2**63))


def likeliest(scored: Mapping[int, float], count: int) -> ScoredTokens:
    tokens = sorted(scored, key=scored.__getitem__, reverse=True)[:count]
    return ScoredTokens(
        np.array(tokens, np.int64), np.array([scored[token] for token in tokens], np.float32)
    )


def current(policy: Policy) -> Weights | None:
    return policy.latest if isinstance(policy, InFlightWeights) else policy


class Drawing:
    """Each sample is a request of its own with its own seed, so that it can stop, move and be retried alone."""

    def __init__(
        self,
        request: SampleRequest,
        index: int,
        policy: Policy,
        stop: StopRule,
        vocab_size: int,
        on_token: Callable[[SampledToken], Awaitable[None]] | None,
    ) -> None:
        assert request.params.max_tokens is not None, "validation fills in max_tokens"
        self.cached_tokens: int | None = None
        self._request, self._index, self._policy, self._stop, self._watch = (
            request,
            index,
            policy,
            stop,
            on_token,
        )
        self._vocab_size, self._max_tokens = vocab_size, request.params.max_tokens
        self._weights = current(policy)
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._top: list[ScoredTokens] = []
        self._reason: StopReason | None = None

    async def run(self, fleet: Fleet, parcels: Parcels, route: Route) -> Sample:
        while self._reason is None:
            await fleet.run(route, await parcels.of(self._weights), self._continue)
            self._weights = current(self._policy)
        top = None
        if rows := self._top:
            top = ScoredTokens(
                np.stack([row.tokens for row in rows]), np.stack([row.logprobs for row in rows])
            )
        tokens, logprobs = np.array(self._ids, np.int64), np.array(self._logprobs, np.float32)
        return Sample(tokens, logprobs, self._reason, np.array(self._versions), top)

    async def _continue(self, lease: Lease) -> None:
        """Draws until the sample ends or its weights move on."""
        start = len(self._ids)
        if (
            self._reason is not None
        ):  # its server died between its last token and the end of the reply
            return
        try:
            await self._draw(lease)
        except (
            Interrupted,
            asyncio.CancelledError,
        ):  # the second is how a replica interrupts its work
            if not self._watch:
                # Nobody has seen these, and the same seed will give the same ones.
                del (
                    self._ids[start:],
                    self._logprobs[start:],
                    self._versions[start:],
                    self._top[start:],
                )
                self._reason = None
            elif lease.is_mixed and len(self._ids) > start:
                raise UserError(
                    "another client changed vLLM's weights in the middle of this sample"
                ) from None
            raise
        if self.cached_tokens is None:
            self.cached_tokens = lease.cached_tokens

    async def _draw(self, lease: Lease) -> None:
        start = len(self._ids)
        async with lease.stream(
            [*self._request.prompt.tolist(), *self._ids], self._params()
        ) as tokens:
            async for token in tokens:
                if self._watch:
                    await lease.confirm()
                # One token is always kept, so a sample gets on however often its weights move.
                if len(self._ids) > start and current(self._policy) is not self._weights:
                    break
                drawn = self._add(token)
                if self._watch:
                    await self._watch(drawn)
                if (
                    self._reason
                    and token.id not in self._stop.tokens
                    and len(self._ids) < self._max_tokens
                ):
                    break  # at a stop string, which vLLM knows nothing of
            else:
                if self._reason is None:
                    raise Unreachable("a reply ended before its sample did")
        await lease.confirm()

    def _add(self, token: Token) -> SampledToken:
        self._ids.append(token.id)
        self._logprobs.append(token.logprob)
        self._versions.append(self._weights.version if self._weights else BASE_VERSION)
        top = likeliest(token.scored, count) if (count := self._request.top_logprobs) else None
        if top:
            self._top.append(top)
        self._reason = self._stop.reason(self._ids)
        return SampledToken(self._index, token.id, token.logprob, top, self._reason)

    def _params(self) -> dict[str, Any]:
        request, params, left = (
            self._request,
            self._request.params,
            self._max_tokens - len(self._ids),
        )
        if self._watch or isinstance(self._policy, InFlightWeights):
            interval = 1
        else:
            interval = _TOKENS_BETWEEN_STOP_CHECKS if params.stop_strings else left
        return {
            "max_tokens": left,
            "temperature": vllm_temperature(params.temperature),
            "top_k": params.top_k if params.top_k < self._vocab_size else -1,
            "top_p": params.top_p,
            "seed": vllm_seed(request, SAMPLE_RNG_KEY, self._index, len(self._ids)),
            "stop_token_ids": sorted(
                token for token in self._stop.tokens if token < self._vocab_size
            ),
            "logprobs": top_to_ask(request.top_logprobs, self._vocab_size),
            "stream_interval": interval,
        }


def top_to_ask(count: int, vocab_size: int) -> int:
    """vLLM's list begins with the drawn token, which pushes out the last of the likeliest."""
    return min(count + 1, vocab_size) if count else 0
