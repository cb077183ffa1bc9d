"""Writes the choices of a request as one JSON object, or as server-sent events."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

from tinsmith.chat.openai.schemas import OpenAIRequest
from tinsmith.core.sampling import Sample, SampledToken, ScoredTokens

Json: TypeAlias = dict[str, Any]


class ChoiceBuilder(Protocol):
    """One sample on its way to the client. Streamed or not, it is given the same tokens, so it says the same."""

    def add(self, drawn: SampledToken) -> None: ...

    def take(self, *, streaming: bool) -> Json | None:
        """What has been added since it was last taken, or None if that shows nothing yet."""


class ResponseEncoder:
    """Call `whole`, or else `opening`, `events` as tokens arrive, and `ending`."""

    def __init__(self, body: OpenAIRequest, choices: Sequence[ChoiceBuilder]) -> None:
        self._choices = choices
        self._with_usage = body.stream and body.stream_options.include_usage
        self._head: Json = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }
        self._head["object"] = body.chunk_kind if body.stream else body.kind
        if self._with_usage:
            self._head["usage"] = None

    def full_response(self, samples: Sequence[Sample], usage: Json) -> str:
        for index, drawn in replay(samples):
            self._choices[index].add(drawn)
        taken = (choice.take(streaming=False) or {} for choice in self._choices)
        choices = [{"index": index, **choice} for index, choice in enumerate(taken)]
        return json.dumps(self._head | {"choices": choices, "usage": usage})

    def stream_start(self) -> str:
        """It has no tokens, since the official client counts twice any log-probabilities in a chat's first chunk."""
        return self._take(range(len(self._choices)))

    def stream_events(self, batch: Sequence[tuple[int, SampledToken]]) -> str:
        """Each token comes with the index of its choice."""
        for index, drawn in batch:
            self._choices[index].add(drawn)
        return self._take(sorted({index for index, _ in batch}))

    def stream_end(self, usage: Json) -> str:
        return (
            self._event({"choices": [], "usage": usage}) if self._with_usage else ""
        ) + "data: [DONE]\n\n"

    def _take(self, indices: Iterable[int]) -> str:
        taken = ((index, self._choices[index].take(streaming=True)) for index in indices)
        return "".join(
            self._event({"choices": [{"index": index, **choice}]})
            for index, choice in taken
            if choice
        )

    def _event(self, event: Json) -> str:
        return f"data: {json.dumps(self._head | event)}\n\n"


def replay(samples: Sequence[Sample]) -> Iterator[tuple[int, SampledToken]]:
    for index, sample in enumerate(samples):
        for at, (token, logprob) in enumerate(
            zip(sample.tokens.tolist(), sample.logprobs.tolist(), strict=True)
        ):
            top = sample.top and ScoredTokens(sample.top.tokens[at], sample.top.logprobs[at])
            yield (
                index,
                SampledToken(
                    0,
                    token,
                    logprob,
                    top,
                    sample.stop_reason if at == len(sample.tokens) - 1 else None,
                ),
            )


def token_usage(prompt_tokens: int, samples: Sequence[Sample]) -> Json:
    drawn = sum(len(sample.tokens) for sample in samples)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": drawn,
        "total_tokens": prompt_tokens + drawn,
    }


def model_card(name: str, created: int, context_length: int) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "tinsmith",
        "max_model_len": context_length,
    }
