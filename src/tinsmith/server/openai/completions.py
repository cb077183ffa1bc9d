"""Plans a `completions` request: encodes its prompts, and turns each sample into a text choice."""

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
    SampleResult,
    SamplingParams,
    ScoredTokens,
    StopReason,
)
from tinsmith.core.training import Array
from tinsmith.server.openai.response import SamplingPlan
from tinsmith.server.openai.served_model import ServedModel
from tinsmith.server.openai.token_stream import sample_all

# An echo costs no sampling, so without this nothing would slow a request for an absurdly large one.
_MAX_ECHOED_ENTRIES = 2**23


@dataclass(frozen=True)
class _Prompt:
    """One prompt, with what an echo shows of it."""

    tokens: list[int]
    text: str
    # These two are empty unless the prompt's log-probabilities are echoed.
    scored_tokens: Sequence[SampledToken] = ()
    text_offsets: Sequence[int] = ()


async def plan_completion(body: CompletionRequest, model: ServedModel) -> SamplingPlan:
    """Returns the plan for a batch of prompts, each of which is a text or a list of token ids."""
    tokenizer = model.tokenizer
    params = body.sampling_params(body.max_tokens)
    top_k = body.logprobs or 0
    token_lists = await asyncio.to_thread(
        lambda: [_encode_prompt(prompt, model, body.max_tokens) for prompt in body.prompt]
    )
    prompt_tokens = sum(map(len, token_lists))
    if body.echo and prompt_tokens * body.n * (top_k + 1) > _MAX_ECHOED_ENTRIES:
        raise UserError(
            f"echo: the prompts' tokens * n * (logprobs + 1) exceeds {_MAX_ECHOED_ENTRIES}"
        )
    token_arrays = [np.array(tokens, np.int64) for tokens in token_lists]

    prompt_results = await _score_echoed_prompts(body, model, token_arrays)
    scores = [result.prompt for result in prompt_results] or [PromptScores()] * len(token_lists)

    def describe_prompts() -> list[_Prompt]:
        rows = zip(body.prompt, token_lists, scores, strict=True)
        return [_describe_prompt(tokenizer, *row) for row in rows]

    choices = []
    for prompt in await asyncio.to_thread(describe_prompts):
        choices += [_TextChoiceBuilder(body, tokenizer, prompt, params) for _ in range(body.n)]
    requests = []
    if body.max_tokens:  # Zero asks for only the echo.
        requests = [SampleRequest(tokens, params, body.n, top_k) for tokens in token_arrays]
    return SamplingPlan(requests, choices, prompt_tokens, prompt_results)


def _encode_prompt(prompt: str | list[int], model: ServedModel, reply_tokens: int) -> list[int]:
    """Returns a prompt's token ids. Raises an `HttpError` unless its reply fits after them."""
    if isinstance(prompt, str):
        # A huge text is rejected from its beginning, without being tokenized whole.
        if overflowing_prefix_length(model.tokenizer, prompt, model.context_length) is not None:
            raise context_exceeded(model.context_length, None, reply_tokens)
        prompt = model.tokenizer.encode(prompt, add_special_tokens=True)
    model.check_context_length(len(prompt), reply_tokens)
    return prompt


async def _score_echoed_prompts(
    body: CompletionRequest, model: ServedModel, prompts: Sequence[Array]
) -> list[SampleResult]:
    """Runs the prompts before their samples, so that a stream can open with their scores.

    The samples then find them in the prefix cache. If nothing is to be sampled, this is also what
    validates them.
    """
    wants_logprobs = body.logprobs is not None
    if not body.echo or (body.max_tokens and not wants_logprobs):
        return []
    scoring = PromptScoring(logprobs=wants_logprobs, top_k=body.logprobs or 0)
    params = body.sampling_params(1)
    requests = [SampleRequest(prompt, params, scoring=scoring) for prompt in prompts]
    return await sample_all(model.sample, requests)


def _describe_prompt(
    tokenizer: Tokenizer, prompt: str | list[int], tokens: list[int], scores: PromptScores
) -> _Prompt:
    detokenizer = IncrementalDetokenizer(tokenizer, SamplingParams())
    pieces = []
    for count, token in enumerate(tokens, 1):
        # A stop reason with the last token flushes any unfinished character.
        pieces.append(detokenizer.push(token, "length" if count == len(tokens) else None))
    text = prompt if isinstance(prompt, str) else "".join(pieces)
    if scores.logprobs is None:
        return _Prompt(tokens, text)

    *piece_starts, decoded_length = itertools.accumulate(map(len, pieces), initial=0)
    prefix_length = decoded_length - len(text)  # The tokenizer may have added BOS, or a space.
    text_offsets = [max(start - prefix_length, 0) for start in piece_starts]
    scored_tokens = []
    for row, (token, logprob) in enumerate(zip(tokens, scores.logprobs.tolist(), strict=True)):
        top = scores.top and ScoredTokens(scores.top.tokens[row], scores.top.logprobs[row])
        scored_tokens.append(SampledToken(0, token, logprob, top, stop_reason=None))
    return _Prompt(tokens, text, scored_tokens, text_offsets)


class _TextChoiceBuilder:
    """The `ChoiceBuilder` of one completion, which may begin with an echo of its prompt."""

    def __init__(
        self, body: CompletionRequest, tokenizer: Tokenizer, prompt: _Prompt, params: SamplingParams
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._detokenizer = IncrementalDetokenizer(tokenizer, params)
        # This one has no stop strings, so it holds no text back and gives each token's offset.
        self._offset_detokenizer = IncrementalDetokenizer(tokenizer, SamplingParams())
        self._next_offset = len(prompt.text)
        self._is_first_chunk = True
        # What has been added since the last `take`.
        self._tokens: list[SampledToken] = []
        self._text_offsets: list[int] = []
        self._text_pieces = [prompt.text] if body.echo else []

    def add(self, sampled: SampledToken) -> None:
        self._tokens.append(sampled)
        self._text_offsets.append(self._next_offset)
        self._next_offset += len(self._offset_detokenizer.push(sampled.token))
        text = self._detokenizer.push(sampled.token, sampled.stop_reason)
        if text:
            self._text_pieces.append(text)

    def take(self, *, streaming: bool) -> Json | None:
        """Returns the choice for what has been added since the last call, if it has any news."""
        finish_reason = self._finish_reason()
        if not (self._text_pieces or finish_reason):
            return None
        choice: Json = {
            "text": "".join(self._text_pieces),
            "finish_reason": finish_reason,
            "logprobs": None if self._body.logprobs is None else self._logprobs(),
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [sampled.token for sampled in self._tokens]
            if self._is_first_chunk:
                choice["prompt_token_ids"] = self._prompt.tokens
        self._tokens = []
        self._text_offsets = []
        self._text_pieces = []
        self._is_first_chunk = False
        return choice

    def _finish_reason(self) -> StopReason | None:
        if self._tokens:
            return self._tokens[-1].stop_reason
        return None if self._body.max_tokens else "length"

    def _logprobs(self) -> Json:
        tokens = self._tokens
        text_offsets = self._text_offsets
        starts_prompt = self._is_first_chunk and bool(self._prompt.scored_tokens)
        if starts_prompt:
            tokens = [*self._prompt.scored_tokens, *tokens]
            text_offsets = [*self._prompt.text_offsets, *text_offsets]
        return completion_logprobs(
            self._tokenizer, tokens, text_offsets, starts_prompt=starts_prompt
        )
