"""`completions`: the samples that a request asks for, and the text that each makes."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tinsmith.chat.detokenize import IncrementalDetokenizer
from tinsmith.chat.length_check import overflowing_prefix_length
from tinsmith.chat.openai.encoder import Json
from tinsmith.chat.openai.errors import context_exceeded
from tinsmith.chat.openai.logprobs import completion_logprobs
from tinsmith.chat.openai.schemas import CompletionRequest
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import (
    PromptScores,
    PromptScoring,
    SampledToken,
    SampleRequest,
    SamplingParams,
    ScoredTokens,
)
from tinsmith.server.openai.response import Plan
from tinsmith.server.openai.served_model import Served
from tinsmith.server.openai.token_stream import sample_all

_MAX_ECHOED = 2**23  # an echo costs no sampling, so nothing else slows a request for an absurd one


@dataclass(frozen=True)
class _Prompt:
    """`scored` and `offsets` are empty unless its log-probabilities are to be echoed."""

    tokens: list[int]
    text: str
    scored: Sequence[SampledToken]
    offsets: Sequence[int]


async def plan_completion(body: CompletionRequest, model: Served) -> Plan:
    tokenizer, params, top = (
        model.tokenizer,
        body.sampling_params(body.max_tokens),
        body.logprobs or 0,
    )
    tokens = await asyncio.to_thread(
        lambda: [_encode(each, model, body.max_tokens) for each in body.prompt]
    )
    if body.echo and sum(map(len, tokens)) * body.n * (top + 1) > _MAX_ECHOED:
        raise UserError(f"echo: the prompts' tokens * n * (logprobs + 1) exceeds {_MAX_ECHOED}")
    arrays = [np.array(each, np.int64) for each in tokens]
    scorings = []
    # Prompts are scored first, so that a stream can open with them. Their samples then find them in the cache.
    if body.echo and (body.logprobs is not None or not body.max_tokens):
        scoring = PromptScoring(logprobs=body.logprobs is not None, top_k=top)
        requests = [
            SampleRequest(array, body.sampling_params(1), scoring=scoring) for array in arrays
        ]
        scorings = await sample_all(model.sample, requests)
    scores = [result.prompt for result in scorings] or [PromptScores()] * len(tokens)
    prompts = await asyncio.to_thread(
        lambda: [
            _prompt(tokenizer, *each) for each in zip(body.prompt, tokens, scores, strict=True)
        ]
    )
    requests = (
        [SampleRequest(array, params, body.n, top) for array in arrays] if body.max_tokens else []
    )
    choices = [
        _TextChoice(body, tokenizer, prompt, params) for prompt in prompts for _ in range(body.n)
    ]
    return Plan(requests, choices, sum(map(len, tokens)), scorings)


def _encode(given: str | list[int], model: Served, reply_tokens: int) -> list[int]:
    """Returns the ids of a prompt that leaves room for its reply."""
    if isinstance(given, str):
        if overflowing_prefix_length(model.tokenizer, given, model.context_length) is not None:
            raise context_exceeded(model.context_length, None, reply_tokens)
        given = model.tokenizer.encode(given, add_special_tokens=True)
    model.check_context_length(len(given), reply_tokens)
    return given


def _prompt(
    tokenizer: Tokenizer, given: str | list[int], tokens: list[int], scores: PromptScores
) -> _Prompt:
    stream = IncrementalDetokenizer(tokenizer, SamplingParams())
    pieces = [
        stream.push(token, "length" if count == len(tokens) else None)
        for count, token in enumerate(tokens, 1)
    ]
    text = given if isinstance(given, str) else "".join(pieces)
    if scores.logprobs is None:
        return _Prompt(tokens, text, [], [])
    *starts, end = itertools.accumulate(map(len, pieces), initial=0)
    added = end - len(text)  # by the tokenizer, before the text: BOS, or a space
    tops = [
        scores.top and ScoredTokens(scores.top.tokens[row], scores.top.logprobs[row])
        for row in range(len(tokens))
    ]
    scored = [
        SampledToken(0, *each, None)
        for each in zip(tokens, scores.logprobs.tolist(), tops, strict=True)
    ]
    return _Prompt(tokens, text, scored, [max(start - added, 0) for start in starts])


class _TextChoice:
    def __init__(
        self, body: CompletionRequest, tokenizer: Tokenizer, prompt: _Prompt, params: SamplingParams
    ) -> None:
        self._body, self._tokenizer, self._prompt = body, tokenizer, prompt
        self._text = IncrementalDetokenizer(tokenizer, params)
        self._uncut = IncrementalDetokenizer(
            tokenizer, SamplingParams()
        )  # holds nothing back for a stop, so it gives the offsets
        self._offset = len(prompt.text)
        self._tokens: list[SampledToken] = []
        self._offsets: list[int] = []
        self._pieces = [prompt.text] if body.echo else []
        self._first = True

    def add(self, drawn: SampledToken) -> None:
        self._tokens.append(drawn)
        self._offsets.append(self._offset)
        self._offset += len(self._uncut.push(drawn.token))
        if text := self._text.push(drawn.token, drawn.stop_reason):
            self._pieces.append(text)

    def take(self, *, streaming: bool) -> Json | None:
        finish = (
            self._tokens[-1].stop_reason
            if self._tokens
            else None
            if self._body.max_tokens
            else "length"
        )
        if not (self._pieces or finish):
            return None
        choice: Json = {"text": "".join(self._pieces), "finish_reason": finish, "logprobs": None}
        if self._body.logprobs is not None:
            scored, offsets = (
                (self._prompt.scored, self._prompt.offsets) if self._first else ([], [])
            )
            choice["logprobs"] = completion_logprobs(
                self._tokenizer,
                [*scored, *self._tokens],
                [*offsets, *self._offsets],
                starts_prompt=bool(scored),
            )
        if self._body.return_token_ids:
            choice["token_ids"] = [each.token for each in self._tokens]
            if self._first:
                choice["prompt_token_ids"] = self._prompt.tokens
        self._tokens, self._offsets, self._pieces, self._first = [], [], [], False
        return choice
