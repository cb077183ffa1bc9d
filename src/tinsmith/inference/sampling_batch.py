"""The sampling settings of a step's rows, as arrays."""

from collections import abc
from typing import Any, NamedTuple

import numpy as np

from tinsmith.core.sampling import SamplingParams
from tinsmith.core.training import Array
from tinsmith.inference.gumbel import LOWEST_TEMPERATURE
from tinsmith.inference.request import SequenceOutput
from tinsmith.inference.sequence import Chunk

_LOWEST_TOP_P = 1e-30  # which is not zero in fp32


class SamplingBatch(NamedTuple):
    """The settings of each sequence that samples in a step. Each array has shape [sequences].

    Temperature applies first, then top-k, then top-p. A token that ties with the last one that is
    kept is kept too.
    """

    noise_keys: Array  # the `keys` of `exponential_noise`
    positions: Array  # of the tokens to be sampled
    temperature: Array  # 0 is greedy
    top_k: Array  # 0 keeps every token
    top_p: Array

    @classmethod
    def from_chunks(
        cls, chunks: abc.Sequence[Chunk[SequenceOutput[Any]]], vocab_size: int
    ) -> "SamplingBatch":
        """Returns a row for each sequence that samples, in the order of the chunks."""
        outputs = [sequence.output for chunk in chunks for sequence in chunk.sampling]
        positions = [chunk.stop for chunk in chunks for _ in chunk.sampling]
        params = [output.state.request.params for output in outputs]
        noise_keys = [output.noise_key for output in outputs]
        return cls.from_params(params, noise_keys, positions, vocab_size)

    @classmethod
    def from_params(
        cls,
        params: abc.Sequence[SamplingParams],
        noise_keys: abc.Sequence[int],
        positions: abc.Sequence[int],
        vocab_size: int,
    ) -> "SamplingBatch":
        """Returns a row for each of `params`. A `top_k` of 1 becomes a temperature of 0."""
        temperature = np.array([each.temperature for each in params], np.float64)
        top_k = np.array(
            [each.top_k if 0 < each.top_k < vocab_size else 0 for each in params], np.int64
        )
        top_p = np.array([each.top_p for each in params], np.float64)
        is_greedy = (temperature == 0) | (top_k == 1)
        return cls(
            noise_keys=np.array(noise_keys, np.int64),
            positions=np.array(positions, np.int64),
            temperature=np.where(is_greedy, 0, temperature.clip(LOWEST_TEMPERATURE)),
            top_k=np.where(is_greedy, 0, top_k),
            top_p=top_p.clip(_LOWEST_TOP_P),
        )
