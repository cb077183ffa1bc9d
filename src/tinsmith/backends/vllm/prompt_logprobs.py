"""Answers what a request asks about its prompt: in one pass where vLLM can, and else a position at a time."""

import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tinsmith.backends.vllm.generation import likeliest, top_to_ask, vllm_seed, vllm_temperature
from tinsmith.backends.vllm.lease import Lease, Token
from tinsmith.backends.vllm.replica_pool import Fleet, Route
from tinsmith.backends.vllm.storage import Parcel
from tinsmith.core.sampling import ALTERNATIVES_RNG_KEY, PromptScores, SampleRequest
from tinsmith.system.tasks import gather_or_cancel

_AT_ONCE = 16  # positions
_TOP_FOR_TARGETS = 128  # targets are mostly likely tokens, and each one in the list saves a request


class Scoring:
    """Position i is the model's output after the prompt's first i + 1 tokens."""

    def __init__(
        self, request: SampleRequest, parcel: Parcel | None, fleet: Fleet, route: Route, vocab: int
    ) -> None:
        self._request, self._parcel, self._fleet, self._route, self._vocab = (
            request,
            parcel,
            fleet,
            route,
            vocab,
        )
        self._prompt: list[int] = request.prompt.tolist()
        self._scores = PromptScores.unscored(request)
        self._top = (
            wanted.top_k
            if (wanted := request.scoring).targets is None
            else self._top_with_targets()
        )
        self._known: dict[
            int, dict[int, float]
        ] = {}  # for each position, the log-probabilities that we have

    async def run(self) -> PromptScores:
        wanted, last = self._request.scoring, len(self._prompt) - 1
        reported = range(
            last - (wanted.last_n or last) if wanted.logprobs or wanted.top_k else last, last
        )
        targeted = (
            [] if wanted.targets is None else np.flatnonzero((wanted.targets >= 0).any(1)).tolist()
        )
        if (reported or targeted) and self._one_pass_is_right():
            await self._fleet.run(self._route, self._parcel, self._read_whole, scores_prompt=True)
        jobs = self._jobs(reported, set(targeted))

        async def work() -> None:
            for job in jobs:
                await job()

        await gather_or_cancel(work() for _ in range(_AT_ONCE))
        return self._scores

    def _top_with_targets(self) -> int:
        return max(
            self._request.scoring.top_k, min(_TOP_FOR_TARGETS, self._fleet.facts.max_logprobs - 1)
        )

    def _one_pass_is_right(self) -> bool:
        """vLLM applies adapters' heads by the rows of the batch's samples, even when the rows are a prompt's.

        On a GPU that gives wrong numbers, and on a CPU it ends the engine unless the request is alone.
        """
        facts = self._fleet.facts
        return not facts.enable_lora or (
            facts.device != "cpu" and not (self._parcel and self._parcel.adapts_head)
        )

    async def _read_whole(self, lease: Lease) -> None:
        _, rows = await lease.ask(
            self._prompt, {"max_tokens": 1, "temperature": 0, "prompt_logprobs": self._top}
        )
        for position, row in enumerate(rows[1:]):
            self._known[position] = {int(token): entry["logprob"] for token, entry in row.items()}

    def _jobs(self, reported: range, targeted: set[int]) -> Iterator[Callable[[], Awaitable[None]]]:
        """In the prompt's order, so that each finds the prefix of the one before in the cache."""
        for position in range(len(self._prompt) - 1):
            if position in reported:
                yield functools.partial(self._report, position, position in targeted)
            elif position in targeted:
                yield functools.partial(self._score_targets, position)
            for column in range(self._request.scoring.num_alternatives):
                yield functools.partial(self._draw, position, column)

    async def _report(self, position: int, has_targets: bool) -> None:
        scores, row = self._scores, position + 1
        logprob = await self._logprob(position, self._prompt[row])
        if scores.logprobs is not None:
            scores.logprobs[row] = logprob
        if scores.top is not None:
            top = likeliest(self._known[position], self._request.scoring.top_k)
            scores.top.tokens[row], scores.top.logprobs[row] = top.tokens, top.logprobs
        if has_targets:
            await self._score_targets(position)

    async def _score_targets(self, position: int) -> None:
        targets, scores = self._request.scoring.targets, self._scores.targets
        assert targets is not None
        assert scores is not None
        for column, token in enumerate(targets[position].tolist()):
            if token >= 0:
                scores[position, column] = await self._logprob(position, token)

    async def _logprob(self, position: int, token: int) -> float:
        """A token that is the only one allowed is drawn, and comes with its raw log-probability."""
        known = self._known.setdefault(position, {})
        if token not in known:
            top = 0 if known else top_to_ask(self._top, self._vocab)
            known |= (
                await self._step(position, {"allowed_token_ids": [token], "logprobs": top})
            ).scored
        return known[token]

    async def _draw(self, position: int, column: int) -> None:
        request, draws = self._request, self._scores.alternatives
        assert draws is not None
        temperature = vllm_temperature(request.params.temperature)
        seed = vllm_seed(request, ALTERNATIVES_RNG_KEY, position, column)
        token = await self._step(position, {"temperature": temperature, "seed": seed})
        draws.tokens[position, column], draws.logprobs[position, column] = token.id, token.logprob

    async def _step(self, position: int, params: Mapping[str, Any]) -> Token:
        async def ask(lease: Lease) -> Token:
            [token], _ = await lease.ask(
                self._prompt[: position + 1], {"max_tokens": 1, "temperature": 0, **params}
            )
            return token

        return await self._fleet.run(self._route, self._parcel, ask)
