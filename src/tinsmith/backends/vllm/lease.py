"""Generation requests to a replica, each checked to have been answered by the right weights."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tinsmith.backends.vllm.client import (
    GENERATE_PATH,
    VllmInterruptedError,
    VllmRejectedError,
    VllmUnreachableError,
)
from tinsmith.backends.vllm.replica import Replica
from tinsmith.backends.vllm.server_info import MIN_LOGPROB
from tinsmith.backends.vllm.storage import StoredWeights
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import DIVERGED_MESSAGE

# The EOS ids are all that vLLM's generate route takes from the model's generation_config.
# `ignore_eos` turns those off, since each request lists its own `stop_token_ids`.
_FIXED_PARAMS = {"detokenize": False, "ignore_eos": True, "watermarking": False}


class VllmToken(NamedTuple):
    """One token of a reply."""

    id: int
    logprob: float
    top_logprobs: dict[int, float]  # of this token, and of the likeliest that were asked for


class ReplicaLease:
    """The right to use a replica while it has certain weights. `ReplicaPool.run` gives one out."""

    def __init__(
        self, replica: Replica, label: str, adapter: StoredWeights | None, cache_salt: str
    ) -> None:
        self.cached_tokens = 0  # the latest request's prompt tokens that vLLM found in its cache
        self.saw_mixed_weights = False  # The weights changed in the middle of a request.
        self._replica = replica
        self._label = label
        self._adapter = adapter
        self._cache_salt = cache_salt
        self._epoch = replica.epoch
        self._weights_verified = False

    async def generate(
        self, prompt: Sequence[int], params: Mapping[str, Any]
    ) -> tuple[list[VllmToken], Any]:
        """Returns the generated tokens, and vLLM's `prompt_logprobs` if those were asked for."""
        with self._classify_rejections():
            reply = await self._replica.client.post(GENERATE_PATH, self._body(prompt, params))
        return self._parse(reply), reply["prompt_logprobs"]

    @contextlib.asynccontextmanager
    async def stream(
        self, prompt: Sequence[int], params: Mapping[str, Any]
    ) -> AsyncIterator[AsyncIterator[VllmToken]]:
        """Yields an iterator over the generated tokens.

        Only a stream's last event says which weights made it, so call `verify_weights` before
        using any token.
        """
        body = self._body(prompt, params)
        body["stream"] = True
        body["stream_options"] = {"include_usage": True}
        with self._classify_rejections():
            async with self._replica.client.stream_events(GENERATE_PATH, body) as events:
                yield (token async for event in events for token in self._parse(event))

    async def verify_weights(self) -> None:
        """Raises `VllmInterruptedError` unless the server has the leased weights."""
        if not self._weights_verified:
            actual_label = await self._replica.fetch_label()
            self._replica.check_label(self._label, self._epoch, {actual_label})
            self._weights_verified = True

    def _body(self, prompt: Sequence[int], params: Mapping[str, Any]) -> dict[str, Any]:
        # To vLLM, a `logprobs` of 0 asks for the sampled token's log-probability and no others.
        return {
            "model": self._replica.model_name_for(self._adapter),
            "token_ids": prompt,
            "sampling_params": {"logprobs": 0, **params, **_FIXED_PARAMS},
            "cache_salt": self._cache_salt,
        }

    def _parse(self, reply: Mapping[str, Any]) -> list[VllmToken]:
        """Returns the tokens of a whole reply, or of one event of a stream."""
        usage = reply.get("usage") or {}
        prompt_details = usage.get("prompt_tokens_details")
        if prompt_details:
            self.cached_tokens = prompt_details["cached_tokens"] or 0
        if not reply["choices"]:
            return []
        [choice] = reply["choices"]
        if choice["finish_reason"] is not None:
            self._check_finish(choice)
        if not choice["token_ids"]:
            return []
        return [_parse_token(entry) for entry in choice["logprobs"]["content"]]

    def _check_finish(self, choice: Mapping[str, Any]) -> None:
        """Checks why a request ended, and which weights answered it."""
        reason = choice["finish_reason"]
        url = self._replica.client.url
        labels = {span["version"] for span in choice["weight_versions"] or ()}
        self.saw_mixed_weights = len(labels) > 1
        # A request that was aborted before its first token names no weights.
        if labels or reason != "abort":
            self._replica.check_label(self._label, self._epoch, labels)
        if reason == "abort":
            raise VllmInterruptedError(f"{url} aborted the request")
        if reason not in ("stop", "length"):
            raise UserError(
                f"vLLM at {url} ended a sample for the reason {reason!r}, which nothing asked for"
            )
        self._weights_verified = True

    @contextlib.contextmanager
    def _classify_rejections(self) -> Iterator[None]:
        """Makes a rejection retryable if the server, and not the request, is at fault."""
        try:
            yield
        except VllmRejectedError as error:
            if error.status == 404 and self._adapter:
                self._replica.forget_adapter(self._adapter)
                url = self._replica.client.url
                raise VllmInterruptedError(f"{url} no longer had the adapter") from None
            if "Out of range float" in error.reason:  # a NaN among the prompt's log-probabilities
                raise UserError(DIVERGED_MESSAGE) from None
            if error.status == 404 or error.status >= 500:
                raise VllmUnreachableError(str(error)) from None
            raise


def _parse_token(entry: Mapping[str, Any]) -> VllmToken:
    # vLLM writes `MIN_LOGPROB` for both a NaN and minus infinity, but only the second has a rank.
    is_nan = entry["logprob"] <= MIN_LOGPROB and entry.get("rank") is None
    if is_nan:
        raise UserError(DIVERGED_MESSAGE)
    top_logprobs = {top["token_id"]: top["logprob"] for top in entry["top_logprobs"]}
    return VllmToken(entry["token_id"], entry["logprob"], top_logprobs)
