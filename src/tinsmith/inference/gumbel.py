"""The random numbers behind a sampled token, which depend only on the seed, sample and position.

Every backend uses them alike, so a seed gives the same tokens on each. Sampling is Gumbel-max,
written as `argmax(probability / exponential noise)`. It has two levels, first among blocks of the
vocabulary and then within the winning block, so a row needs a few hundred random numbers and not
one for each token.

Rounding differs with a row's neighbours in the batch. That can change the winner only when the
best two nearly tie, whereas it would shift every boundary of a cumulative sum.
"""

from typing import Any

import numpy as np

BLOCK = 256  # the tokens in a block of the vocabulary
LOWEST_TEMPERATURE = 1e-20  # dividing by less could overflow

# SplitMix64's constants, as signed integers. Each round is a shift and a multiplier.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)
_COLUMN_BITS = 20  # a counter has the column in these low bits, and the position above them
_UNIFORM_BITS = 52  # float64's mantissa


def exponential_noise(keys: Any, positions: Any, vocab_size: int, xp: Any = np) -> Any:
    """Returns [rows, BLOCK + blocks] in fp32: a number for each offset in a block, then each block.

    `keys` and `positions` are [rows] in int64, and `xp` is their library, numpy or torch. No number
    is zero.
    """
    on_device = {} if xp is np else {"device": keys.device}
    num_blocks = -(-vocab_size // BLOCK)
    columns = xp.arange(BLOCK + num_blocks, **on_device)
    counters = (positions[:, None] << _COLUMN_BITS) + columns
    state = keys[:, None] + counters * _INCREMENT
    for shift, multiplier in _ROUNDS:
        shifted = (state >> shift) & (2 ** (64 - shift) - 1)  # the mask undoes the sign's extension
        state = (state ^ shifted) * multiplier
    random_bits = xp.asarray(state & (2**_UNIFORM_BITS - 1), dtype=xp.float64)
    uniform = (random_bits + 0.5) / 2**_UNIFORM_BITS
    return xp.asarray(-xp.log(uniform), dtype=xp.float32)
