"""The random numbers behind a sampled token, which depend only on the seed, the sample and the position.

Every backend uses them alike, so a seed gives the same tokens on each. Sampling is Gumbel-max, written as the greatest
ratio of a weight to exponential noise: first among blocks of the vocabulary, and then within the winning block.
Rounding differs with a row's neighbours. It can change the winner only when the first two nearly tie, whereas it would
shift every boundary of a cumulative sum. Two levels need a few hundred random numbers, not one for each token.
"""

from typing import Any

import numpy as np

BLOCK = 256
LOWEST_TEMPERATURE = 1e-20  # dividing by less could overflow

# SplitMix64's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)
_COLUMN_BITS = 20
_UNIFORM_BITS = 52


def exponential_noise(keys: Any, positions: Any, vocab_size: int, xp: Any = np) -> Any:
    """Returns [rows, BLOCK + blocks] in float32: a number for each place in a block, then one for each block.

    `keys` and `positions` are [rows] in int64. `xp` is their library, numpy or torch. No number is zero.
    """
    on_device = {} if xp is np else {"device": keys.device}
    columns = xp.arange(BLOCK + -(-vocab_size // BLOCK), **on_device)
    state = keys[:, None] + ((positions[:, None] << _COLUMN_BITS) + columns) * _INCREMENT
    for shift, multiplier in _ROUNDS:
        shifted = (state >> shift) & (2 ** (64 - shift) - 1)  # the mask undoes the sign's extension
        state = (state ^ shifted) * multiplier
    uniform = (
        xp.asarray(state & (2**_UNIFORM_BITS - 1), dtype=xp.float64) + 0.5
    ) / 2**_UNIFORM_BITS
    return xp.asarray(-xp.log(uniform), dtype=xp.float32)
