"""A `Source` on a sampling client of the SDK."""

import numpy as np
import tinker

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import Sample, SamplingParams
from tinsmith.core.training import Array
from tinsmith.remote.session import RefusedError, translate_sdk_errors


class RemoteSamplingClient:
    """A sample's `versions` all have the one at which it was asked for, as a server does not tell of later ones."""

    def __init__(
        self, url: str, client: tinker.SamplingClient, tokenizer: Tokenizer, version: int = 0
    ) -> None:
        self.client = client
        self.version = version
        self._url = url
        self._tokenizer = tokenizer
        self._takes_last_n = True

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample:
        version = self.version
        asked = tinker.SamplingParams(
            max_tokens=params.max_tokens,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            seed=params.seed,
            stop=self._stops(params),
        )
        with translate_sdk_errors(self._url):
            (drawn,) = (
                await self.client.sample(tinker.ModelInput.from_ints(prompt.tolist()), 1, asked)
            ).sequences
        if drawn.logprobs is None:
            raise UserError(f"{self._url} gives no log-probabilities with its samples")
        tokens, logprobs = np.array(drawn.tokens, np.int64), np.array(drawn.logprobs, np.float32)
        stops = np.flatnonzero(np.isin(tokens, params.stop_tokens))
        end, reason = (stops[0] + 1, "stop") if len(stops) else (len(tokens), drawn.stop_reason)
        return Sample(
            tokens[:end],
            logprobs[:end],
            "stop" if reason == "stop" else "length",
            np.full(end, version),
        )

    async def score(self, tokens: Array, last_n: int) -> Array:
        prompt = tinker.ModelInput.from_ints(tokens.tolist())

        async def ask(only: int | None) -> Array:
            with translate_sdk_errors(self._url):
                logprobs = await self.client.compute_logprobs(prompt, only)
            if len(logprobs or ()) != len(tokens) or None in logprobs[-last_n:]:
                raise RefusedError(
                    f"{self._url} did not give the log-probabilities of {last_n} tokens of a prompt"
                )
            return np.array(logprobs[-last_n:], np.float32)

        if not self._takes_last_n:
            return await ask(None)
        try:
            return await ask(last_n)
        except (
            RefusedError,
            RuntimeError,
        ):  # the second is the SDK's, when a server has ignored the limit
            scores = await ask(None)
            self._takes_last_n = False
            return scores

    def _stops(self, params: SamplingParams) -> list[str] | list[int] | None:
        """The API takes strings or tokens. Given both, markers go as their text, and `sample` cuts at the others."""
        if not params.stop_at_eos:
            if params.stop_strings or params.stop_tokens:
                raise UserError(
                    "a Tinker server cannot be asked to pass EOS and yet stop elsewhere"
                )
            return []
        if not params.stop_strings:
            return list(params.stop_tokens) or None
        markers = filter(self._tokenizer.is_added_token, params.stop_tokens)
        return [
            *params.stop_strings,
            *(self._tokenizer.decode([marker], special=True) for marker in markers),
        ]
