"""Implements our `SamplingClient` on the SDK's `tinker.SamplingClient`."""

import numpy as np
import tinker

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import Sample, SamplingParams
from tinsmith.core.training import Array
from tinsmith.remote.session import RefusedError, translate_sdk_errors


class RemoteSamplingClient:
    """Samples from weights on a server.

    Every token of a sample is given the weight `version` at which the sample was asked for, since
    a server does not report later ones.
    """

    def __init__(
        self, url: str, sdk_client: tinker.SamplingClient, tokenizer: Tokenizer, version: int = 0
    ) -> None:
        self._url = url
        self._sdk_client = sdk_client
        self._tokenizer = tokenizer
        self._version = version
        self._supports_last_n = True  # Until the server shows that it does not.

    def switch_to(self, other: "RemoteSamplingClient") -> None:
        """Makes later requests use the other client's weights."""
        self._sdk_client = other._sdk_client
        self._version = other._version

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample:
        version = self._version
        sdk_params = tinker.SamplingParams(
            max_tokens=params.max_tokens,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            seed=params.seed,
            stop=self._sdk_stops(params),
        )
        with translate_sdk_errors(self._url):
            sdk_prompt = tinker.ModelInput.from_ints(prompt.tolist())
            response = await self._sdk_client.sample(sdk_prompt, 1, sdk_params)
            (sequence,) = response.sequences
        if sequence.logprobs is None:
            raise UserError(f"{self._url} gives no log-probabilities with its samples")
        tokens = np.array(sequence.tokens, np.int64)
        logprobs = np.array(sequence.logprobs, np.float32)
        stop_indices = np.flatnonzero(np.isin(tokens, params.stop_tokens))
        end = stop_indices[0] + 1 if len(stop_indices) else len(tokens)
        has_stopped = len(stop_indices) > 0 or sequence.stop_reason == "stop"
        return Sample(
            tokens[:end], logprobs[:end], "stop" if has_stopped else "length", np.full(end, version)
        )

    async def score(self, tokens: Array, last_n: int) -> Array:
        prompt = tinker.ModelInput.from_ints(tokens.tolist())

        async def request(limit: int | None) -> Array:
            with translate_sdk_errors(self._url):
                logprobs = await self._sdk_client.compute_logprobs(prompt, limit)
            if len(logprobs or ()) != len(tokens) or None in logprobs[-last_n:]:
                raise RefusedError(
                    f"{self._url} did not give the log-probabilities of {last_n} tokens of a prompt"
                )
            return np.array(logprobs[-last_n:], np.float32)

        if not self._supports_last_n:
            return await request(None)
        try:
            return await request(last_n)
        except (RefusedError, RuntimeError):  # The SDK raises the second if the limit is ignored.
            logprobs = await request(None)
            self._supports_last_n = False
            return logprobs

    def _sdk_stops(self, params: SamplingParams) -> list[str] | list[int] | None:
        """Returns the API's `stop`, which takes either strings or tokens.

        Given both, added tokens are sent as their text, and `sample` itself cuts at the others.
        """
        if not params.stop_at_eos:
            if params.stop_strings or params.stop_tokens:
                raise UserError(
                    "a Tinker server cannot be asked to pass EOS and yet stop elsewhere"
                )
            return []
        if not params.stop_strings:
            return list(params.stop_tokens) or None
        added_tokens = filter(self._tokenizer.is_added_token, params.stop_tokens)
        token_texts = [self._tokenizer.decode([token], special=True) for token in added_tokens]
        return [*params.stop_strings, *token_texts]
