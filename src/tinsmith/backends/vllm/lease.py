"""A place on a server that holds the right weights, and the requests that are made from it."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tinsmith.backends.vllm.client import GENERATE, Interrupted, Rejected, Unreachable
from tinsmith.backends.vllm.replica import Replica
from tinsmith.backends.vllm.server_info import FLOOR
from tinsmith.backends.vllm.storage import Parcel
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import DIVERGED_MESSAGE

# This route takes nothing from the model's generation_config but its EOS ids, and we give our own.
_ALWAYS = {"detokenize": False, "ignore_eos": True, "watermarking": False}


class Token(NamedTuple):
    id: int
    logprob: float
    scored: dict[int, float]  # itself, and the likeliest that were asked for


class Lease:
    def __init__(self, replica: Replica, label: str, adapter: Parcel | None, salt: str) -> None:
        self.cached_tokens = 0
        self.is_mixed = False  # the weights changed under a request
        self._replica, self._label, self._adapter, self._salt = replica, label, adapter, salt
        self._era = replica.era
        self._confirmed = False

    async def ask(
        self, prompt: Sequence[int], params: Mapping[str, Any]
    ) -> tuple[list[Token], Any]:
        """The tokens, and the log-probabilities of the prompt if those were asked for."""
        with self._sorting_failures():
            reply = await self._replica.server.post(GENERATE, self._body(prompt, params))
        return self._read(reply), reply["prompt_logprobs"]

    @contextlib.asynccontextmanager
    async def stream(
        self, prompt: Sequence[int], params: Mapping[str, Any]
    ) -> AsyncIterator[AsyncIterator[Token]]:
        """Only the end of a stream says which weights made it, so `confirm` before any token is used."""
        body = self._body(prompt, params) | {
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with self._sorting_failures():
            async with self._replica.server.events(GENERATE, body) as events:
                yield (token async for event in events for token in self._read(event))

    async def confirm(self) -> None:
        if not self._confirmed:
            self._replica.expect(self._label, self._era, {await self._replica.label()})
            self._confirmed = True

    def _body(self, prompt: Sequence[int], params: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model": self._adapter.name if self._adapter else self._replica.facts.name,
            "token_ids": prompt,
            "sampling_params": {"logprobs": 0, **params, **_ALWAYS},
            "cache_salt": self._salt,
        }

    def _read(self, reply: Mapping[str, Any]) -> list[Token]:
        if details := (reply.get("usage") or {}).get("prompt_tokens_details"):
            self.cached_tokens = details["cached_tokens"] or 0
        if not reply["choices"]:
            return []
        [choice], url = reply["choices"], self._replica.server.url
        if (reason := choice["finish_reason"]) is not None:
            labels = {span["version"] for span in choice["weight_versions"] or ()}
            self.is_mixed = len(labels) > 1
            if labels or reason != "abort":
                self._replica.expect(self._label, self._era, labels)
            if reason == "abort":
                raise Interrupted(f"{url} aborted the request")
            if reason not in ("stop", "length"):
                raise UserError(
                    f"vLLM at {url} ended a sample for the reason {reason!r}, "
                    "which nothing asked for"
                )
            self._confirmed = True
        return (
            [_token(entry) for entry in choice["logprobs"]["content"]]
            if choice["token_ids"]
            else []
        )

    @contextlib.contextmanager
    def _sorting_failures(self) -> Iterator[None]:
        try:
            yield
        except Rejected as error:
            if error.status == 404 and self._adapter:
                self._replica.forget(self._adapter)
                raise Interrupted(f"{self._replica.server.url} no longer had the adapter") from None
            if "Out of range float" in error.reason:  # a NaN among the prompt's log-probabilities
                raise UserError(DIVERGED_MESSAGE) from None
            if error.status == 404 or error.status >= 500:
                raise Unreachable(str(error)) from None
            raise


def _token(entry: Mapping[str, Any]) -> Token:
    if entry["logprob"] <= FLOOR and entry.get("rank") is None:
        raise UserError(DIVERGED_MESSAGE)
    scored = {each["token_id"]: each["logprob"] for each in entry["top_logprobs"]}
    return Token(entry["token_id"], entry["logprob"], scored)
