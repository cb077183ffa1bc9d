"""Encodes the response to a request as one JSON object, or as server-sent events."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

from tinsmith.chat.openai.schemas import OpenAIRequest
from tinsmith.core.sampling import Sample, SampledToken, ScoredTokens

Json: TypeAlias = dict[str, Any]


class ChoiceBuilder(Protocol):
    """Builds one entry of a response's `choices` from a sample's tokens.

    A builder gets the same tokens whether or not the response is streamed, so both say the same.
    """

    def add(self, sampled: SampledToken, /) -> None:
        """Adds the sample's next token."""

    def take(self, *, streaming: bool) -> Json | None:
        """Returns what was added since the last choice, or None if there is nothing to show yet."""


class ResponseEncoder:
    """Encodes one response.

    Call either `full_response`, or `stream_start`, then `stream_events` as tokens arrive, and then
    `stream_end`.
    """

    def __init__(self, request: OpenAIRequest, choices: Sequence[ChoiceBuilder]) -> None:
        self._choices = choices
        self._streams_usage = request.stream and request.stream_options.include_usage
        self._common_fields: Json = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
            "object": request.chunk_object if request.stream else request.response_object,
        }
        if self._streams_usage:
            self._common_fields["usage"] = None

    def full_response(self, samples: Sequence[Sample], usage: Json) -> str:
        """Returns the JSON body of an unstreamed response, given a sample for each choice."""
        for index, sampled in replay_tokens(samples):
            self._choices[index].add(sampled)
        choices = []
        for index, builder in enumerate(self._choices):
            choice = builder.take(streaming=False) or {}
            choices.append({"index": index, **choice})
        return json.dumps(self._common_fields | {"choices": choices, "usage": usage})

    def stream_start(self) -> str:
        """Returns the first event of each choice.

        These events have no tokens, because the official client counts the log-probabilities in a
        chat's first chunk twice.
        """
        return self._choice_events(range(len(self._choices)))

    def stream_events(self, tokens: Sequence[tuple[int, SampledToken]]) -> str:
        """Returns the events for new tokens, each of which comes with the index of its choice."""
        for index, sampled in tokens:
            self._choices[index].add(sampled)
        return self._choice_events(sorted({index for index, _ in tokens}))

    def stream_end(self, usage: Json) -> str:
        """Returns the usage event, if the request asked for it, and the final `[DONE]`."""
        usage_event = self._event({"choices": [], "usage": usage}) if self._streams_usage else ""
        return usage_event + "data: [DONE]\n\n"

    def _choice_events(self, indices: Iterable[int]) -> str:
        events = []
        for index in indices:
            choice = self._choices[index].take(streaming=True)
            if choice:
                events.append(self._event({"choices": [{"index": index, **choice}]}))
        return "".join(events)

    def _event(self, fields: Json) -> str:
        return f"data: {json.dumps(self._common_fields | fields)}\n\n"


def replay_tokens(samples: Sequence[Sample]) -> Iterator[tuple[int, SampledToken]]:
    """Yields the tokens of finished samples as if streamed, each with its sample's index."""
    for index, sample in enumerate(samples):
        last_position = len(sample.tokens) - 1
        tokens_and_logprobs = zip(sample.tokens.tolist(), sample.logprobs.tolist(), strict=True)
        for position, (token, logprob) in enumerate(tokens_and_logprobs):
            top = None
            if sample.top:
                top = ScoredTokens(sample.top.tokens[position], sample.top.logprobs[position])
            stop_reason = sample.stop_reason if position == last_position else None
            yield index, SampledToken(0, token, logprob, top, stop_reason)


def token_usage(prompt_tokens: int, samples: Sequence[Sample]) -> Json:
    """Returns a response's `usage` object."""
    completion_tokens = sum(len(sample.tokens) for sample in samples)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def model_card(name: str, created: int, context_length: int) -> Json:
    """Returns a model's entry in `/v1/models`. `created` is a Unix time."""
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "tinsmith",
        "max_model_len": context_length,
    }
